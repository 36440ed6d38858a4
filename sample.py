"""Batched decoding with a KV cache.

python sample.py --model runs/demo/export --prompt "Why is the sky blue?"
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
import tyro

import chat
import grad
import hf
import parallel
from model import LoraConfig, logits
from safeio import exit_on_user_error, require, say


def logit_stages(net: hf.Model) -> list[grad.Stage]:
    """The decoder's chain, ending in logits rather than in the targets' log-probabilities."""
    assert net.arch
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
    """Continue each prompt up to, and including, a stop token. `agree` lets processes that share weights end together."""
    assert net.arch, "only model.py's decoder has a KV cache"
    stages = logit_stages(net)
    device, count, longest = next(iter(params.values())).device, len(prompts), max(map(len, prompts))
    generator, cache = torch.Generator(device).manual_seed(seed), {}  # type: ignore[var-annotated]
    # Short prompts are padded on the right. A query sees no later position, and each padded one is written over in time.
    tokens = torch.tensor([[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts], device=device)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    positions = torch.arange(longest, device=device).repeat(count)
    predictors = torch.arange(count, device=device) * longest + lengths - 1
    replies: list[list[int]] = [[] for _ in prompts]
    active = set(range(count))
    for made in range(max_new_tokens):
        batch = {"tokens": tokens.flatten(), "positions": positions, "predictors": predictors, "cache": cache}
        batch["cache_shape"] = count, longest + max_new_tokens, longest + made
        scores = grad.forward(stages, params, batch, transport)
        tokens = (
            torch.multinomial((scores / temperature).softmax(-1), 1, generator=generator)
            if temperature
            else scores.argmax(-1)
        )
        for i, token in enumerate(tokens.flatten().tolist()):
            if i in active:
                replies[i].append(token)
            if token in stops or len(prompts[i]) + made + 1 >= net.arch.context:
                active.discard(i)
        if agree(not active):
            break
        positions, predictors = (
            (lengths + made).clamp(max=max(net.arch.context, longest) - 1),
            torch.arange(count, device=device),
        )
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
    tokenizer = chat.make_chat(
        source.files["tokenizer.json"], source.template, hf.special_tokens(source), hf.stop_ids(source)
    )
    if raw or not source.template:
        ids = tokenizer.bos + tokenizer.tokenizer.encode(prompt).ids
    else:
        turns = [
            {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
        ]
        ids = tokenizer.tokenizer.encode(tokenizer.render(turns, None, True)).ids
    require(net.arch and 0 < len(ids) < net.arch.context, "--prompt is empty, or longer than the model's context")
    dtype = parallel.compute_dtype("auto", device)
    params = {name: net.read(name, slice(None)).to(device, dtype) for name in net.shapes}
    [reply] = generate(net, params, [ids], tokenizer.stops, max_new_tokens, temperature, seed)
    say(chat.decode(tokenizer, [token for token in reply if token not in tokenizer.stops]))


if __name__ == "__main__":
    with exit_on_user_error():
        tyro.cli(main)
