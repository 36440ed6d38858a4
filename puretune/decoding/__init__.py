"""Sample replies to many prompts at once. sampler.py has the loop, and three ideas make it fast.

A prefix is stored once: rows share the pages of their common start, and take more as they grow (pages.py, cache.py).
A turn computes only what is new: within a `session`, a prompt goes on from its longest cached start (prefill.py).
A token is one replay: a step has fixed shapes, so a GPU runs it as a CUDA graph (step.py, graphs.py).
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

import torch

import grad
from puretune import hf
from grad import Params, Transport
from layers.pictures import Pictures
from puretune.decoding.network import Agree
from puretune.decoding.requests import Ids, Reply, Request, SampleConfig, Seed
from puretune.decoding.sampler import Sampler
from puretune.decoding.sessions import session

__all__ = ["Reply", "Request", "SampleConfig", "Sampler", "sample", "session", "stream"]


@torch.no_grad()
def sample(
    net: hf.Model,
    params: Params,
    prompts: Sequence[Ids],
    seeds: Sequence[Seed],
    stops: Collection[int],
    config: SampleConfig | Sequence[SampleConfig],
    transport: Transport = grad.ONE_PROCESS,
    agree: Agree = lambda answer: answer,
    pictures: Sequence[Pictures] | None = None,
) -> list[Reply]:
    """Continue each prompt until a stop or a limit. Each has a seed of 32-bit numbers, and may have its own config.

    Ranks that share weights must all call this, even those with no prompts. `agree` tells if all ranks say yes.
    """
    configs = [config] * len(prompts) if isinstance(config, SampleConfig) else config
    longest = max(configs, key=lambda one: one.max_new_tokens, default=SampleConfig())
    with session(net) as net:
        sampler = Sampler(net, params, stops, longest, transport, agree, len(prompts))
        requests = [
            sampler.add(*asked) for asked in zip(prompts, seeds, configs, pictures or [()] * len(prompts), strict=True)
        ]
        while sampler.is_busy:
            sampler.advance(longest.max_new_tokens)
        while sampler.network.in_lockstep and not agree(True):  # other ranks still sample, and need our shards
            deque(sampler.network.weights(), maxlen=0)
    return [request.reply() for request in requests]


def stream(
    net: hf.Model,
    params: Params,
    prompt: Ids,
    seed: Seed,
    stops: Collection[int],
    config: SampleConfig,
    transport: Transport = grad.ONE_PROCESS,
    pictures: Pictures = (),
) -> Iterator[int]:
    """Yield the tokens that `sample` gives for one prompt, each as soon as it is drawn. It runs in one process."""
    assert not transport.sharded, "streaming needs all the weights at hand"
    with session(net) as net:
        sampler = Sampler(net, params, stops, config, transport, rows=1)
        sampler.add(prompt, seed, config, pictures)
        while sampler.is_busy:
            yield from (token for _, token, _ in sampler.advance())
