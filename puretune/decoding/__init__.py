"""Sample replies to many prompts at once. Three ideas make it fast, and this folder has a file for each part.

A prefix is stored and read once. Attention's keys lie in a pool, where rows share what their prompts share.
A turn computes only what is new. Within a `session`, a prompt goes on from the longest start of it that is cached.
A token is one replay. A step has fixed shapes and keeps its lengths on the device, so a GPU runs it as a graph.

A reply's randomness is one number for each token, drawn from its own seed, so it does not depend on its neighbours.
"""

import bisect
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import grad
import pack
from puretune import hf
from grad import Params, Transport
from layers.fast import packed_products
from layers.pictures import Pictures
from model import BlockStage, edits
from pack import sort_key
from puretune.decoding import bursts, prefill, step
from puretune.decoding.cache import Cache, budget
from puretune.decoding.network import Network, opened
from puretune.decoding.pool import on_device
from puretune.decoding.requests import Request, request
from puretune.decoding.sessions import Session
from puretune.memory import device_bytes
from safeio import require


@dataclass(frozen=True)
class SampleConfig:
    """How replies are sampled."""

    max_new_tokens: int = 256
    """The longest reply."""
    temperature: float = 1.0
    """Divides the logits; 0 always takes the likeliest token."""
    top_p: float = 1.0
    """Draw only from the likeliest tokens that together have this probability."""
    top_k: int = 0
    """Draw only from this many of the likeliest tokens; 0 for all."""
    cache_gb: float | None = None
    """Memory for the replies that are under way at once. None: 2 on a CPU, and a fifth of a GPU's."""
    stop: tuple[str, ...] = ()
    """A reply also ends with the token that completes one of these texts."""

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, "--sample.max-new-tokens must be at least 1")
        require(0 <= self.temperature < float("inf"), "--sample.temperature must be 0 or more")
        require(0 < self.top_p <= 1, "--sample.top-p must be above 0 and at most 1")
        require(self.top_k >= 0, "--sample.top-k cannot be negative")
        require(self.cache_gb is None or self.cache_gb > 0, "--sample.cache-gb must be above 0")
        require(all(self.stop), "--sample.stop cannot be empty text")


class Reply(NamedTuple):
    ids: list[int]  # up to, and with, the stop token
    entropies: list[float]  # of the distribution at each token, before top-k and top-p
    stopped: bool  # rather than cut off

    @property
    def words(self) -> list[int]:
        """The ids without the stop token."""
        return self.ids[:-1] if self.stopped else self.ids

    @property
    def logprobs(self) -> list[float]:
        """Each id's, at the temperature, before top-k and top-p. A reply that was made by hand has none."""
        return []


class _Sampled(Reply):
    """Released code unpacks a Reply, so what more the sampler knows of one is no field."""

    drawn: list[float] = []  # noqa: RUF012
    ends_on_text = False

    @property
    def words(self) -> list[int]:
        return self.ids if self.ends_on_text else super().words

    @property
    def logprobs(self) -> list[float]:
        return self.drawn


def _reply(asked: Request) -> Reply:
    ids, entropies, logprobs = map(list, zip(*asked.drawn[: asked.length], strict=True))
    reply = _Sampled(ids, entropies, stopped=asked.ending is not None)
    reply.drawn, reply.ends_on_text = logprobs, asked.ending == "text"
    return reply


@contextmanager
def session(
    net: hf.Model,
    to_text: Callable[[list[int]], str] | None = None,
    has_turns: bool = False,
    on_progress: Callable[[int], object] = int,
) -> Iterator[hf.Model]:
    """The model, for calls of `sample` between which the weights do not change. They share the cache.

    `to_text` decodes ids, for `SampleConfig.stop`. `has_turns` says that later prompts will go on from earlier ones.
    `on_progress` is told how many more of the tokens that the replies may have are drawn, or no longer needed.
    """
    kept: Session = net.session or Session()
    if kept.is_open:
        yield net
        return
    kept.is_open, kept.to_text, kept.has_turns, kept.on_progress = True, to_text, has_turns, on_progress
    try:
        yield net._replace(session=kept)
    finally:
        kept.is_open = False
        kept.forget(memory_too=not kept.lasts)


# The loop


class _Call(NamedTuple):
    session: Session
    network: Network
    stops: Collection[int]
    config: SampleConfig

    @property
    def drawing(self) -> step.Drawing:
        return step.Drawing(self.config.temperature, self.config.top_p, self.config.top_k)

    def _ending(self, asked: Request) -> str | None:
        if asked.drawn[-1][0] in self.stops:
            return "token"
        for text in self.config.stop:  # each token has at least a byte of it, and its text may depend on the one before
            last = [token for token, _, _ in asked.drawn[-len(text.encode()) - 1 :]]
            if self.session.to_text and text in self.session.to_text(last):
                return "text"
        return None

    def record(self, requests: Sequence[Request], drawn: Sequence[Sequence[Sequence[float]]]) -> None:
        """Add each one's new tokens, as far as the device went on with it. That knows nothing of stop texts."""
        left_before = sum(asked.left for asked in requests)
        for asked, tokens in zip(requests, drawn, strict=True):
            for token, entropy, logprob in tokens[: asked.left]:
                asked.drawn.append((int(token), entropy, logprob))
                if asked.length is None:
                    asked.ending = self._ending(asked)
                    asked.length = len(asked.drawn) if asked.ending or not asked.left else None
                if int(token) in self.stops:
                    break
        self.session.on_progress(left_before - sum(asked.left for asked in requests))

    def draw_next(self, requests: Sequence[Request], logits_SV: torch.Tensor) -> None:
        uniforms_S = on_device(np.array([asked.uniforms[len(asked.drawn)] for asked in requests]), logits_SV.device)
        self.record(requests, step.draw(logits_SV, uniforms_S, self.drawing)[1][:, None].tolist())


def _how_many_fit(call: _Call, cache: Cache, live: list[Request], waiting: list[Request]) -> int:
    """Whole groups, if any fits. Free memory plays no part, since the size of a batch decides its rounding."""

    def is_too_many(count: int) -> bool:
        if len(live) + count > (call.network.stages[-1].chunk or np.inf):  # of the logits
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
    works = [prefill.Work(row, asked, source.length, len(asked.prompt)) for row, (asked, source) in pairs]
    for some in prefill.passes(works):
        logits_SV = prefill.compute(call.network, cache, some, call.session.firsts)
        call.draw_next([work.request for work in some], logits_SV)


def _with_a_cache(call: _Call, requests: list[Request], vocab: int, burst: int) -> Iterator[None]:
    """Finish the requests. It yields whenever some have new tokens."""
    cache = call.session.cache_for(call.network, max(len(asked.prompt) + asked.limit for asked in requests))
    cached = {asked: source.length for asked, source in zip(requests, cache.sources(requests), strict=True)}
    waiting = sorted(requests, key=lambda asked: (-cached[asked], sort_key(asked.prompt_keys)))
    is_stop_V, under_way, admit_at = np.isin(np.arange(vocab), list(call.stops)), None, 0
    while (live := [asked for asked in cache.rows if asked.length is None]) or waiting:
        if waiting and len(live) <= admit_at:
            count = _how_many_fit(call, cache, live, waiting)
            admit_at = 3 * (len(live) + count) // 4  # each admission moves the cache, so they are not too many
            if count:
                _admit(call, cache, live, waiting[:count])
                waiting, under_way = waiting[count:], None
        else:
            if not under_way or cache.batch_size(len(live)) < under_way.size:
                cache.bring_forward()
                under_way = bursts.Bursts(call.session, call.network, cache, len(live), is_stop_V, call.drawing)
            call.record(under_way.requests, under_way.draw(burst))
        yield


def _without_a_cache(call: _Call, requests: list[Request]) -> Iterator[None]:
    """The same for a chain whose blocks cannot decode, as when a user has wrapped one: all is computed again."""
    for asked in requests:
        while asked.length is None:
            ids = [*asked.prompt, *(token for token, _, _ in asked.drawn)]
            row = pack.Row([pack.marked_at_the_end(ids)], pictures=asked.pictures)
            batch = pack.to_device(pack.pack([row], lag=0, reach=asked.reach), call.network.device)
            carry: Any = None
            for stage, weights in zip(call.network.stages, call.network.weights(), strict=True):
                carry = stage.fn(weights, carry, batch)
            call.draw_next([asked], carry)
            yield


def _spare_bytes(kept: Session, params: Params, config: SampleConfig, device: torch.device) -> float:
    """If no run has said, a cautious share. Whoever keeps weights in four bits wants them small."""
    if kept.spare_bytes is not None:
        return kept.spare_bytes
    if not all(isinstance(weight, torch.Tensor) for weight in params.values()):
        return 0
    held = sum(weight.numel() * weight.itemsize for weight in params.values())
    memory = device_bytes(device, None)
    return min(memory / 8, 0.6 * memory - held - budget(device, config.cache_gb))


def _network(
    net: hf.Model, params: Params, config: SampleConfig, rows: int, transport: Transport, agree: Callable[[bool], bool]
) -> Network:
    """The session's, if it has these weights already."""
    kept: Session = net.session
    require(kept.to_text or not config.stop, "to stop at a text, sample within `decoding.session(net, to_text)`")
    assert net.arch, "only model.py's decoder can generate"
    stages, edited = [*net.stages[:-1], hf.logit_stage(net)], edits(net.arch)
    if kept.functions != (functions := [edited, net.logits, *(stage.fn for stage in net.stages)]):
        kept.forget(memory_too=True)
    if not kept.network or kept.params is not params:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and here each token has another
        kept.forget(memory_too=False)
        packing_pays = packed_products.is_faster(rows) and (kept.has_turns or config.max_new_tokens >= 16)
        spare = partial(_spare_bytes, kept, params, config)
        kept.network = opened(stages, edited.fast, params, transport, agree, spare, packing_pays, kept.network)
        kept.params, kept.functions = params, functions
    network = kept.network
    if not network.in_lockstep:
        return network
    size = sum(weight.numel() for weight in network.sources.values()) * network.dtype.itemsize
    kept.warn_once(
        "lockstep",
        f"a whole copy of the model does not fit beside the run, so each sampled token gathers {size / 1e9:.3g} GB of "
        "weights from the other ranks, which is many times slower. To make room, use more processes or a larger "
        "--shard-over; or leave --shard out, with --lora.rank 16 and --model.quantize nf4.",
    )

    def in_step_with_the_others() -> Iterator[Params]:
        agree(False)
        return network.fetched()

    return network._replace(fetched=in_step_with_the_others)


def _start(
    net: hf.Model,
    network: Network,
    asked: Sequence[tuple[Sequence[int], Sequence[int], Pictures]],
    stops: Collection[int],
    config: SampleConfig,
    burst: int,
) -> tuple[list[Request], Iterator[None]]:
    """A request for each (prompt, seed, pictures), and the work that finishes them."""
    assert net.arch
    call, requests = _Call(net.session, network, stops, config), []
    reach = net.arch.reach if net.arch.reach(2**31) else None
    for prompt, seed, pictures in asked:
        room = min(config.max_new_tokens, net.arch.context - len(prompt))
        requests.append(request(prompt, pictures, seed, room, reach, net.session.firsts))
    has_our_blocks = sum(isinstance(stage.fn, BlockStage) for stage in net.stages) >= len(net.arch.blocks)
    if requests and has_our_blocks and not edits(net.arch).spoil_the_cache:
        return requests, _with_a_cache(call, requests, net.arch.vocab, burst)
    return requests, _without_a_cache(call, requests)


@torch.no_grad()
def sample(
    net: hf.Model,
    params: Params,
    prompts: Sequence[Sequence[int]],
    seeds: Sequence[Sequence[int]],
    stops: Collection[int],
    config: SampleConfig,
    transport: Transport = grad.ONE_PROCESS,
    agree: Callable[[bool], bool] = bool,
    pictures: Sequence[Pictures] | None = None,
) -> list[Reply]:
    """Continue each prompt, by its own seed of 32-bit numbers, up to a stop token or the end of the context.

    Ranks that share weights must all call this, each with any prompts or none. `agree` tells if all of them say yes.
    `pictures` has those of each prompt's row.
    """
    with session(net) as net:
        network = _network(net, params, config, len(prompts), transport, agree)
        asked = list(zip(prompts, seeds, pictures or [()] * len(prompts), strict=True))
        requests, work = _start(net, network, asked, stops, config, burst=config.max_new_tokens)
        deque(work, maxlen=0)
        while network.in_lockstep and not agree(True):  # the others still need our share of the weights
            deque(net.session.network.weights(), maxlen=0)
    return list(map(_reply, requests))


@torch.no_grad()
def stream(
    net: hf.Model,
    params: Params,
    prompt: Sequence[int],
    seed: Sequence[int],
    stops: Collection[int],
    config: SampleConfig,
    transport: Transport = grad.ONE_PROCESS,
    pictures: Pictures = (),
) -> Iterator[int]:
    """The tokens that `sample` gives for one prompt, each as soon as it is drawn. It is for one process alone."""
    assert not transport.sharded, "streaming needs all the weights at hand"
    with session(net) as net:
        network = _network(net, params, config, 1, transport, bool)
        [asked], work = _start(net, network, [(prompt, seed, pictures)], stops, config, burst=1)
        try:
            for _ in work:
                yield asked.drawn[-1][0]
        finally:
            asked.length = len(asked.drawn)  # the caller may have stopped listening
