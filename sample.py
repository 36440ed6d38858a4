"""Batched decoding with a KV cache.

python sample.py --model runs/demo/export --prompt "Why is the sky blue?"
"""

from collections.abc import Callable, Collection, Sequence
from datetime import date
from functools import partial

import torch
import tyro

import grad
import hf
import parallel
from model import LoraConfig, logits
from safeio.errors import exit_on_user_error, require
from safeio.terminal import say
from template import decode


def logit_stages(net: hf.Model) -> list[grad.Stage]:
    """The decoder's chain, ending in logits rather than in the targets' log-probabilities."""
    assert net.arch, "only model.py's decoder can generate"
    return [*net.stages[:-1], grad.Stage(partial(logits, net.arch), net.stages[-1].names)]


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
    stages, context = logit_stages(net), net.arch.context if net.arch else 0
    device, count, longest = next(iter(params.values())).device, len(prompts), max(map(len, prompts))
    generator, each = torch.Generator(device).manual_seed(seed), torch.arange(count, device=device)
    # Short prompts are padded on the right: no query sees a later position, and replies write over the padding.
    tokens = torch.tensor([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    batch: grad.Batch = {"cache": {}, "tokens": tokens.flatten(), "predictors": each * longest + lengths - 1}
    batch["positions"] = torch.arange(longest, device=device).repeat(count)
    replies, active = [list[int]() for _ in prompts], set(range(count))
    for made in range(max_new_tokens):
        batch["cache_shape"] = count, longest + max_new_tokens, longest + made
        scores = grad.forward(stages, params, batch, transport)
        if temperature:  # the Gumbel trick: the largest of the noisy scores is a sample from their softmax
            scores = scores / temperature - torch.empty_like(scores).exponential_(generator=generator).log()
        for i, token in enumerate((tokens := scores.argmax(-1)).tolist()):
            if i in active:
                replies[i].append(token)
            if token in stops or len(prompts[i]) + made + 1 >= context:
                active.discard(i)
        if agree(not active):
            break
        positions = (lengths + made).clamp(max=max(context, longest) - 1)
        batch |= {"tokens": tokens, "positions": positions, "predictors": each}
    return replies


def main(
    model: str,
    prompt: str,
    system: str | None = None,
    raw: bool = False,
    max_new_tokens: int = 200,
    temperature: float = 0.0,
    seed: int = 0,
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
    """
    require(temperature >= 0 and max_new_tokens > 0, "--temperature must be 0 or more, and --max-new-tokens above 0")
    source = hf.open_source(hf.ModelConfig(model))
    net, device = hf.decoder(source, LoraConfig()), parallel.find_world().device
    tokenizer = hf.open_chat(source, source.template, {}, date.today())
    if raw or not source.template:
        ids = tokenizer.bos + tokenizer.tokenizer.encode(prompt).ids
    else:
        turns = [{"role": "system", "content": system}] if system else []
        turns += [{"role": "user", "content": prompt}]
        ids = tokenizer.tokenizer.encode(tokenizer.render(turns, None, True)).ids
    require(net.arch and 0 < len(ids) < net.arch.context, "--prompt is empty, or longer than the model's context")
    dtype = parallel.compute_dtype("auto", device)
    params = {name: net.read(name, slice(None)).to(device, dtype) for name in net.shapes}
    [reply] = generate(net, params, [ids], tokenizer.stops, max_new_tokens, temperature, seed)
    say(decode(tokenizer, [token for token in reply if token not in tokenizer.stops]))


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
