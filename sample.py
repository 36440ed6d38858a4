"""Ask a model for a reply.

python sample.py --model runs/demo/export --prompt "Why is the sky blue?"
"""

from collections.abc import Callable, Collection, Sequence
from datetime import date
from typing import Literal

import tyro

import decoding
import grad
import hf
import parallel
from model import LoraConfig
from model import logits as logits
from safeio.errors import exit_on_user_error, require
from safeio.terminal import say
from template import decode, encode
from vision._picture import Pictures
from vision._reading import prompt_with_pictures
from vision._tower import with_tower


def logit_stages(net: hf.Model) -> list[grad.Stage]:
    """The decoder's chain, ending in logits rather than in the targets' log-probabilities."""
    return [*net.stages[:-1], hf.logit_stage(net)]


def generate(
    net: hf.Model,
    params: grad.Params,
    prompts: Sequence[Sequence[int]],
    stops: Collection[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    seed: int = 0,
    transport: grad.Transport = grad.ONE_PROCESS,
    agree: Callable[[bool], bool] = bool,
) -> list[list[int]]:
    """Continue each prompt up to, and with, a stop token. `agree` makes ranks that share weights end together."""
    config, seeds = decoding.SampleConfig(max_new_tokens, temperature), _seeds(seed, len(prompts))
    replies = decoding.sample(net, params, prompts, seeds, stops, config, transport, agree)
    return [reply.ids for reply in replies]


def _seeds(seed: int, count: int) -> list[list[int]]:
    return [[seed % 2**32, i] for i in range(count)]


def main(
    model: str,
    prompt: str,
    system: str | None = None,
    raw: bool = False,
    max_new_tokens: int = 200,
    temperature: float = 0.0,
    seed: int = 0,
    top_p: float = 1.0,
    top_k: int = 0,
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    image: tuple[str, ...] = (),
) -> None:
    """Generate a reply.

    Args:
        model: An export, a checkpoint, any Hugging Face folder, or a hub id.
        prompt: The user's turn.
        system: A system prompt.
        raw: Continue the prompt as plain text, with no chat template. A model that has none always does.
        max_new_tokens: Stop after this many tokens.
        temperature: 0 always takes the likeliest token.
        seed: Seed for sampling.
        top_p: Draw only from the likeliest tokens that together have this probability.
        top_k: Draw only from this many of the likeliest tokens; 0 for all.
        dtype: The type to compute in. auto: bfloat16 on a GPU.
        image: Files with pictures. Each takes the place of an <image> in the prompt; with none there, they come first.
    """
    require(temperature >= 0 and max_new_tokens > 0, "--temperature must be 0 or more, and --max-new-tokens above 0")
    require(0 < top_p <= 1 and top_k >= 0, "--top-p must be above 0 and at most 1, and --top-k 0 or more")
    source = hf.open_source(hf.ModelConfig(model))
    net, device = hf.decoder(source, LoraConfig()), parallel.find_world().device
    tokenizer = hf.open_chat(source, source.template, {}, date.today())
    turns = [{"role": "system", "content": system}] if system else []
    turns += [{"role": "user", "content": prompt}]
    pictures: Pictures = ()
    if image:
        require(not raw, "--image needs the chat template, so it does not go with --raw")
        ids, pictures = prompt_with_pictures(source, tokenizer, turns, list(image))
        net = with_tower(net, source, tokenizer)
    elif raw or not source.template:
        ids = tokenizer.bos + encode(tokenizer, prompt)
    else:
        ids = encode(tokenizer, tokenizer.render(turns, None, True))
    require(net.arch and 0 < len(ids) < net.arch.context, "--prompt is empty, or longer than the model's context")
    compute_dtype = parallel.compute_dtype(dtype, device)
    params = {name: net.read(name, slice(None)).to(device, compute_dtype) for name in net.shapes}
    config = decoding.SampleConfig(max_new_tokens, temperature, top_p, top_k)
    [reply] = decoding.sample(net, params, [ids], _seeds(seed, 1), tokenizer.stops, config, pictures=[pictures])
    say(decode(tokenizer, reply.words))


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
