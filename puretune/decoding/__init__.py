"""Sample replies to many prompts at once. This file has the loop, and three ideas make it fast.

A prefix is stored once: rows share the pages of their common start, and take more as they grow (pages.py, cache.py).
A turn computes only what is new: within a `session`, a prompt goes on from its longest cached start (prefill.py).
A token is one replay: a step has fixed shapes, so a GPU runs it as a CUDA graph (step.py, graphs.py).

Each reply draws its random numbers from its own seed, so they do not depend on the other replies.
"""

import bisect
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch

import grad
import pack
from puretune import hf
from grad import Params, Transport
from layers.pictures import Pictures
from puretune.decoding import drawing, prefill, step
from puretune.decoding.cache import Cache, Source, on_device
from puretune.decoding.network import Agree, our_blocks
from puretune.decoding.requests import Ids, Reply, Request, SampleConfig, Seed
from puretune.decoding.sessions import session
from safeio import require

__all__ = ["Reply", "Request", "SampleConfig", "Sampler", "sample", "session", "stream"]

_LEAST_ROOM = 256  # tokens

Token = tuple[Request, int, float]  # with its id and its log-probability


class Sampler:
    """Make one within a `session`. Requests may be added and cancelled between any two calls of `advance`.

    Most replies end early, so one starts if there is room for a part of its limit. If the cache then runs out, the last
    to have started wait again, and are computed again later. All this follows from the budget, and never from timing.
    """

    @torch.no_grad()
    def __init__(
        self,
        net: hf.Model,
        params: Params,
        stops: Collection[int],
        config: SampleConfig,
        transport: Transport = grad.ONE_PROCESS,
        agree: Agree = lambda answer: answer,
        rows: int = 32,
    ) -> None:
        """`config` sets the cache's budget. With the usual number of `rows`, it decides if weights are packed."""
        assert net.arch and net.session and net.session.is_open, "sample model.py's decoder, within a session"
        self._arch, self._session, self._stops = net.arch, net.session, stops
        self.network = self._session.network_for(net, params, config, rows, transport, agree)
        self._budget = self._session.budget(self.network.device, config)
        self._has_cache = len(our_blocks(net.stages)) >= len(net.arch.blocks) and not self.network.edits.spoil_the_cache
        self._queue: list[Request] = []  # those that are under way, and then those that wait
        self._added: list[Request] = []
        self._start_at = np.inf  # more requests start once no more than this many are under way

    def add(self, prompt: Ids, seed: Seed, config: SampleConfig, pictures: Pictures = ()) -> Request:
        has_to_text = self._session.to_text or not config.stop
        require(has_to_text, "to stop at a text, sample within `decoding.session(net, to_text)`")
        reach = self._arch.reach if self._arch.reach(2**31) else None
        self._added.append(Request(prompt, pictures, seed, config, self._arch.context, reach, self._session.firsts))
        return self._added[-1]

    @property
    def is_busy(self) -> bool:
        return any(request.left for request in self._queue + self._added)

    @torch.no_grad()
    def advance(self, most: int = 1) -> list[Token]:
        """Start some requests, or draw up to `most` more tokens for each that is under way. Return the new tokens."""
        self._queue, self._added = ([one for one in some if one.left] for some in (self._queue, self._added))
        if not self._has_cache:
            return [token for request in self._added for token in self._by_a_full_pass(request)]
        try:
            return self._through_the_cache(most) if self.is_busy else []
        except BaseException:
            self._session.cache = None  # it may be half written
            raise

    # Scheduling

    def _through_the_cache(self, most: int) -> list[Token]:
        cache, unfinished = self._session.cache, self._queue + self._added
        seated = set(cache.rows if cache else ())
        live = [request for request in self._queue if request in seated]
        if not live:
            cache = self._session.cache_for(self.network, max(one.size + one.left for one in unfinished))
            cache.share_out(self._budget, unfinished)
        if self._added:
            found = cache.sources(self._added)
            self._queue += sorted(self._added, key=lambda one: (-found[one].length, pack.sort_key(one.keys)))
            self._added = []
        waiting = [request for request in self._queue if request not in seated]
        tokens = self._start(cache, live, waiting) if waiting and len(live) <= self._start_at else []
        return tokens or self._decode(cache, live, min(most, step.longest_burst(cache.device)))

    def _those_that_fit(
        self, cache: Cache, requests: list[Request], sources: Mapping[Request, Source], steps: Mapping[Request, int]
    ) -> list[Request]:
        """The first requests, as many as have room for their steps, and at least one."""

        def is_too_many(count: int) -> bool:
            rows = requests[:count]
            is_too_long = not cache.can_extend and any(one.size + one.left > cache.capacity for one in rows)
            if is_too_long or count > (self.network.stages[-1].chunk or np.inf):  # the head's limit on rows of logits
                return True
            return not cache.fits(count, cache.planned(rows, sources, steps))

        if not is_too_many(len(requests)):
            return requests
        count = 1 + bisect.bisect_left(range(2, len(requests)), True, key=is_too_many)
        self._start_at = 3 * count // 4  # prompts are computed faster in large batches, so wait until a quarter end
        return requests[:count]

    def _start(self, cache: Cache, live: list[Request], waiting: list[Request]) -> list[Token]:
        """Compute what the cache lacks of the requests that fit beside the live ones, and draw a token for each."""
        sources, self._start_at = cache.sources(waiting), np.inf
        steps = {request: min(request.left, max(request.limit // 8, _LEAST_ROOM)) for request in live + waiting}
        new = self._those_that_fit(cache, live + waiting, sources, steps)[len(live) :]
        if not new:
            return []
        sources = {request: sources[request] for request in new}
        cache.seat(live + new, [], sources, cache.planned(live + new, sources, {}))
        tokens, rows = [], [(row, request) for row, request in enumerate(cache.rows) if request in sources]
        works = [prefill.Work(row, request, sources[request].length, request.size) for row, request in rows]
        for some in prefill.passes(works):
            logits_SV = prefill.compute(self.network, cache, some, self._session.firsts)
            tokens += self._draw([work.request for work in some], logits_SV)
        return tokens

    def _decode(self, cache: Cache, live: list[Request], most: int) -> list[Token]:
        """A later turn may go on from a row that has ended, so those stay for as long as there is room."""
        steps = {request: min(request.left, most) for request in live}
        ended = [request for request in cache.rows if request not in steps and cache.has_bookmarks]
        pools = cache.planned(live + ended, {}, steps)
        if not cache.fits(len(live + ended), pools):
            live, ended = self._those_that_fit(cache, live, {}, steps), []
            pools = cache.planned(live, {}, steps)
        cache.seat(live, ended, {}, pools)
        rows, count = cache.rows[: len(live)], max(steps[request] for request in live)
        return self._record(rows, step.burst(self._session, self.network, cache, rows, self._stops, count))

    def _by_a_full_pass(self, request: Request) -> list[Token]:
        """It serves wrapped blocks, and edits that a cache would not follow."""
        row = pack.Row([pack.marked_at_the_end(request.ids)], pictures=request.pictures)
        batch = pack.to_device(pack.pack([row], lag=0, reach=request.reach), self.network.device)
        return self._draw([request], self.network.run(batch, {}))

    # New tokens

    def _draw(self, requests: Sequence[Request], logits_SV: torch.Tensor) -> list[Token]:
        settings_S3, needs = drawing.settings([request.config for request in requests], len(requests))
        uniforms_S1 = np.array([[request.uniforms[len(request.drawn)]] for request in requests])
        sent = partial(on_device, device=logits_SV.device)
        drawn_S3 = drawing.draw(logits_SV, sent(uniforms_S1), sent(settings_S3), needs, bool(self.network.edits.fast))
        return self._record(requests, drawn_S3[:, None].tolist())

    def _ending(self, request: Request) -> Literal["token", "text"] | None:
        """The kind of stop that the newest token completes, if any."""
        if request.drawn[-1][0] in self._stops:
            return "token"
        for text in request.config.stop:
            # The text spans at most a token for each byte, and a token's own text may depend on the token before it.
            last = [token for token, _, _ in request.drawn[-len(text.encode()) - 1 :]]
            if text in self._session.to_text(last):
                return "text"
        return None

    def _record(self, requests: Sequence[Request], drawn: Sequence[Sequence[Sequence[float]]]) -> list[Token]:
        """Add each request's new tokens. The device goes on past a stop text, and those tokens are in the cache too."""
        left_before, new = sum(request.left for request in requests), []
        for request, tokens in zip(requests, drawn, strict=True):
            for token, entropy, logprob in tokens[: request.left]:
                request.append(int(token), entropy, logprob)
                if request.length is None:
                    new.append((request, int(token), logprob))
                    request.ending = self._ending(request)
                    request.length = len(request.drawn) if request.ending or not request.left else None
                if int(token) in self._stops:
                    break
        if self._session.on_progress:
            self._session.on_progress(left_before - sum(request.left for request in requests))
        return new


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
        asked = zip(prompts, seeds, configs, pictures or [()] * len(prompts), strict=True)
        requests = [sampler.add(*one) for one in asked]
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
