"""Sample replies to many prompts at once. This file has the loop, and three ideas make it fast.

A prefix is stored and read once: rows share the keys and values of their common start (cache.py, attention.py).
A turn computes only what is new: within a `session`, a prompt goes on from its longest cached start (prefill.py).
A token is one replay: a step has fixed shapes, so a GPU runs it as a CUDA graph (step.py).

Each reply draws its random numbers from its own seed, so they do not depend on the other replies.
"""

import bisect
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

import grad
import pack
from puretune import hf
from grad import Params, Transport
from layers.pictures import Pictures
from puretune.decoding import prefill, step
from puretune.decoding.cache import Cache, budget, on_device
from puretune.decoding.network import Agree, Network, our_blocks
from puretune.decoding.requests import Ids, Reply, Request, SampleConfig, Seed
from puretune.decoding.sessions import Session, session
from safeio import require

__all__ = ["Reply", "SampleConfig", "sample", "session", "stream"]


class _Call(NamedTuple):
    """What stays the same throughout one call of `sample` or `stream`."""

    session: Session
    network: Network
    stops: Collection[int]
    config: SampleConfig


def _ending(call: _Call, request: Request) -> Literal["token", "text"] | None:
    """The kind of stop that the newest token completes, if any."""
    if request.drawn[-1][0] in call.stops:
        return "token"
    for text in call.config.stop:
        # The text spans at most a token for each byte, and a token's own text may depend on the token before it.
        last = [token for token, _, _ in request.drawn[-len(text.encode()) - 1 :]]
        if call.session.to_text and text in call.session.to_text(last):
            return "text"
    return None


def _record(call: _Call, requests: Sequence[Request], drawn: Sequence[Sequence[Sequence[float]]]) -> None:
    """Add each request's new tokens. The device goes on past a stop text, and those tokens are in the cache too."""
    left_before = sum(request.left for request in requests)
    for request, tokens in zip(requests, drawn, strict=True):
        for token, entropy, logprob in tokens[: request.left]:
            request.drawn.append((int(token), entropy, logprob))
            if request.length is None:
                request.ending = _ending(call, request)
                request.length = len(request.drawn) if request.ending or not request.left else None
            if int(token) in call.stops:
                break
    if call.session.on_progress:
        call.session.on_progress(left_before - sum(request.left for request in requests))


def _draw_next(call: _Call, requests: Sequence[Request], logits_SV: torch.Tensor) -> None:
    uniforms_S = on_device(np.array([request.uniforms[len(request.drawn)] for request in requests]), logits_SV.device)
    _record(call, requests, step.draw(logits_SV, uniforms_S, call.config)[1][:, None].tolist())


def _how_many_fit(call: _Call, cache: Cache, live: list[Request], waiting: list[Request]) -> int:
    """How many waiting requests can start now. Those with the same prompt start together, if they can.

    This goes by the cache's budget and not by free memory, since the size of a batch decides its rounding.
    """

    def is_too_many(count: int) -> bool:
        if len(live) + count > (call.network.stages[-1].chunk or np.inf):  # the head's limit on rows of logits
            return True
        return cache.bytes_for(cache.lay_out(live + waiting[:count])) > budget(cache.device, call.config.cache_gb)

    if not is_too_many(len(waiting)):
        return len(waiting)
    count = whole = bisect.bisect_left(range(1, len(waiting)), True, key=is_too_many)
    while whole and np.array_equal(waiting[whole - 1].prompt_keys, waiting[whole].prompt_keys):
        whole -= 1
    return whole if whole or live else max(count, 1)


def _admit(call: _Call, cache: Cache, live: list[Request], new: list[Request]) -> None:
    """Lay the cache out for these rows, compute what it lacks of the new prompts, and draw their first tokens."""
    sources = cache.sources(new)
    cache.rearrange(live, new, sources, budget(cache.device, call.config.cache_gb) if call.session.lasts else 0)
    pairs = enumerate(zip(new, sources, strict=True), len(live))
    works = [prefill.Work(row, request, source.length, len(request.prompt)) for row, (request, source) in pairs]
    for some in prefill.passes(works):
        logits_SV = prefill.compute(call.network, cache, some, call.session.firsts)
        _draw_next(call, [work.request for work in some], logits_SV)


def _with_a_cache(call: _Call, requests: list[Request], vocab: int, burst: int) -> Iterator[None]:
    """Finish the requests, up to `burst` tokens at a time. Yield whenever some of them have new tokens."""
    cache = call.session.cache_for(call.network, max(len(request.prompt) + request.limit for request in requests))
    cached = {request: source.length for request, source in zip(requests, cache.sources(requests), strict=True)}
    waiting = sorted(requests, key=lambda request: (-cached[request], pack.sort_key(request.prompt_keys)))
    is_stop_V = np.isin(np.arange(vocab), list(call.stops))
    stepper, admit_at = None, 0
    while (live := [request for request in cache.rows if request.length is None]) or waiting:
        if waiting and len(live) <= admit_at:
            count = _how_many_fit(call, cache, live, waiting)
            admit_at = 3 * (len(live) + count) // 4  # admitting rows moves the cache, so wait until a quarter end
            if count:
                _admit(call, cache, live, waiting[:count])
                waiting, stepper = waiting[count:], None
        else:
            if not stepper or cache.batch_size(len(live)) < stepper.size:
                cache.bring_forward()
                stepper = step.Stepper(call.session, call.network, cache, len(live), is_stop_V, call.config)
            _record(call, stepper.requests, stepper.burst(burst))
        yield


def _without_a_cache(call: _Call, requests: list[Request]) -> Iterator[None]:
    """The same, by a full pass for each token. It serves wrapped blocks, and edits that a cache would not follow."""
    for request in requests:
        while request.length is None:
            ids = [*request.prompt, *(token for token, _, _ in request.drawn)]
            row = pack.Row([pack.marked_at_the_end(ids)], pictures=request.pictures)
            batch = pack.to_device(pack.pack([row], lag=0, reach=request.reach), call.network.device)
            _draw_next(call, [request], call.network.run(batch, {}))
            yield


def _start(
    call: _Call, net: hf.Model, asked: Iterable[tuple[Ids, Seed, Pictures]], burst: int
) -> tuple[list[Request], Iterator[None]]:
    """A request for each (prompt, seed, pictures), and a generator that finishes the requests as it is consumed."""
    assert net.arch
    has_to_text = call.session.to_text or not call.config.stop
    require(has_to_text, "to stop at a text, sample within `decoding.session(net, to_text)`")
    requests, reach = [], net.arch.reach if net.arch.reach(2**31) else None
    for prompt, seed, pictures in asked:
        room = min(call.config.max_new_tokens, net.arch.context - len(prompt))
        requests.append(Request(prompt, pictures, seed, room, reach, call.session.firsts))
    if requests and len(our_blocks(net.stages)) >= len(net.arch.blocks) and not call.network.edits.spoil_the_cache:
        return requests, _with_a_cache(call, requests, net.arch.vocab, burst)
    return requests, _without_a_cache(call, requests)


@torch.no_grad()
def sample(
    net: hf.Model,
    params: Params,
    prompts: Sequence[Ids],
    seeds: Sequence[Seed],
    stops: Collection[int],
    config: SampleConfig,
    transport: Transport = grad.ONE_PROCESS,
    agree: Agree = lambda answer: answer,
    pictures: Sequence[Pictures] | None = None,
) -> list[Reply]:
    """Continue each prompt until a stop or a limit. Each prompt has a seed of 32-bit numbers, and may have pictures.

    Ranks that share weights must all call this, even those with no prompts. `agree` tells if all ranks say yes.
    """
    with session(net) as net:
        network = net.session.network_for(net, params, config, len(prompts), transport, agree)
        asked = zip(prompts, seeds, pictures or [()] * len(prompts), strict=True)
        requests, work = _start(_Call(net.session, network, stops, config), net, asked, burst=config.max_new_tokens)
        deque(work, maxlen=0)
        while network.in_lockstep and not agree(True):  # other ranks still sample, and need our shards of the weights
            deque(network.weights(), maxlen=0)
    return [request.reply() for request in requests]


@torch.no_grad()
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
        network = net.session.network_for(net, params, config, 1, transport, lambda answer: answer)
        [request], work = _start(_Call(net.session, network, stops, config), net, [(prompt, seed, pictures)], burst=1)
        try:
            for _ in work:
                yield request.drawn[-1][0]
        finally:
            request.length = len(request.drawn)  # the caller may have stopped listening
