"""Sample replies to many prompts at once.

A reply that is under way has a slot: one row of every tensor in `_Slots`. Equal prompts are computed once, and copied
to their slots. A finished reply's slot goes to a waiting one, and there are as many slots as the cache's budget allows.
A reply's randomness is one number for each token, drawn from its own seed, so it does not depend on its neighbours.

Shapes: S slots, R the longest reply, V vocabulary.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

import grad
import hf
import pack
from _internal.memory import free_bytes
from _internal.picture import Pictures, lead, placed
from grad import Batch, Params, Stage, Transport
from model import BlockFunction
from safeio.errors import require

_PROMPT_TOKENS = 2048  # computed in one pass
_BURST = {"cuda": 16}  # tokens between two looks at which replies have ended; each look waits for the device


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

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, "--sample.max-new-tokens must be at least 1")
        require(0 <= self.temperature < float("inf"), "--sample.temperature must be 0 or more")
        require(0 < self.top_p <= 1, "--sample.top-p must be above 0 and at most 1")
        require(self.top_k >= 0, "--sample.top-k cannot be negative")
        require(self.cache_gb is None or self.cache_gb > 0, "--sample.cache-gb must be above 0")


class Reply(NamedTuple):
    ids: list[int]  # up to, and with, the stop token
    entropies: list[float]  # of the distribution at each token, before top-k and top-p
    stopped: bool  # rather than cut off

    @property
    def words(self) -> list[int]:
        """The ids without the stop token."""
        return self.ids[:-1] if self.stopped else self.ids


class _Prompt(NamedTuple):
    ids: tuple[int, ...]
    pictures: Pictures


class _Request(NamedTuple):
    prompt: _Prompt
    number: int  # its place among the caller's prompts
    seed: Sequence[int]
    limit: int  # on its reply's length


class _Network(NamedTuple):
    stages: list[Stage]
    weights: Callable[[], Iterator[Params]]  # each stage's, for one pass
    dtype: torch.dtype
    device: torch.device
    reach: pack.Reach | None = None


class _Slots(NamedTuple):
    states: list[Any]  # for each stage, its mixer's state; none for a stage without one
    prompt_lengths_S: Tensor
    leads_S: Tensor  # how far a token's place is ahead of its coordinates: 0, but after a picture that is a grid
    made_S: Tensor  # how many tokens each has drawn
    uniforms_SR: Tensor
    ids_SR: Tensor
    entropies_SR: Tensor


def _choose(logits_SV: Tensor, uniforms_S: Tensor, config: SampleConfig) -> tuple[Tensor, Tensor]:
    """A token for each row, where its number in (0, 1] falls in the cumulative distribution; and the entropy."""
    if not config.temperature:
        return logits_SV.argmax(-1), torch.zeros_like(uniforms_S)
    logprobs = (logits_SV / config.temperature).log_softmax(-1)
    probabilities, ids = logprobs.exp(), None
    entropies = -(probabilities * logprobs).nansum(-1)
    if config.top_k or config.top_p < 1:
        size = logits_SV.shape[1]
        probabilities, ids = probabilities.topk(min(config.top_k or size, size))
    cumulative = probabilities.cumsum(-1)
    if config.top_p < 1:
        is_kept = cumulative - probabilities < config.top_p * cumulative[:, -1:]
        cumulative = (probabilities * is_kept).cumsum(-1)
    places = torch.searchsorted(cumulative, uniforms_S[:, None] * cumulative[:, -1:])
    places = places.clamp(max=cumulative.shape[1] - 1)
    return (places if ids is None else ids.gather(1, places))[:, 0], entropies


def _uniforms(requests: Sequence[_Request], length: int) -> Tensor:
    # NumPy keeps RandomState's stream fixed for good, and it is the same on every device.
    rows = [1 - np.random.RandomState(request.seed).random_sample(length) for request in requests]
    return torch.tensor(np.stack(rows), dtype=torch.float32)


def _draw(slots: _Slots, logits_SV: Tensor, config: SampleConfig) -> None:
    """Append a token to each slot's reply, in place."""
    column_S1 = slots.made_S[:, None]
    ids_S, entropies_S = _choose(logits_SV, slots.uniforms_SR.gather(1, column_S1)[:, 0], config)
    slots.ids_SR.scatter_(1, column_S1, ids_S[:, None])
    slots.entropies_SR.scatter_(1, column_S1, entropies_S[:, None])
    slots.made_S.add_(1)


def _as_batch(prompts: Sequence[_Prompt], network: _Network) -> Batch:
    """A packed batch that asks for the output at each prompt's last token."""
    rows = []
    for ids, pictures in prompts:
        rows.append(pack.Row([pack.marked_at_the_end(ids)], pictures=pictures))
    return pack.to_device(pack.pack(rows, lag=0, reach=network.reach), network.device)


def _rows(slots: _Slots, rows: slice) -> _Slots:
    """A view of some slots."""
    return tree_map(lambda tensor: tensor[rows], slots)


def _empty_slots(network: _Network, count: int, capacity: int, longest_reply: int) -> _Slots:
    zeros = partial(torch.zeros, device=network.device)
    states = []
    for stage in network.stages:
        if isinstance(stage.fn, BlockFunction):
            states.append(stage.fn.mixer.empty_state(count, capacity, network.dtype, network.device))
        else:
            states.append(())
    return _Slots(
        states=states,
        prompt_lengths_S=zeros(count, dtype=torch.int64),
        leads_S=zeros(count, dtype=torch.int64),
        made_S=zeros(count, dtype=torch.int64),
        uniforms_SR=zeros(count, longest_reply),
        ids_SR=zeros(count, longest_reply, dtype=torch.int64),
        entropies_SR=zeros(count, longest_reply),
    )


def _slot_count(network: _Network, capacity: int, config: SampleConfig) -> int:
    """This depends on no passing state of the machine, since the size of a batch decides how its sums are rounded."""
    one = _empty_slots(network._replace(device=torch.device("meta")), 1, capacity, config.max_new_tokens)
    slot_bytes = sum(tensor.nbytes for tensor in tree_leaves(one))
    on_gpu = network.device.type == "cuda"
    default_budget = torch.cuda.get_device_properties(network.device).total_memory / 5 if on_gpu else 2e9
    count = int((1e9 * config.cache_gb if config.cache_gb else default_budget) // slot_bytes)
    return max(min(count, network.stages[-1].chunk or count), 1)


def _prefill(network: _Network, slots: _Slots, requests: list[_Request], capacity: int, config: SampleConfig) -> None:
    """Fill the slots for these requests, and draw their first tokens."""
    distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))}
    prompt_of_S = torch.tensor([distinct[request.prompt] for request in requests], device=network.device)
    batch = _as_batch(list(distinct), network)
    carry: Any = None
    for stage, weights, room in zip(network.stages, network.weights(), slots.states, strict=True):
        if isinstance(stage.fn, BlockFunction):
            carry, state = stage.fn.prefill(weights, carry, batch, capacity)
            for to_slots, of_prompts in zip(tree_leaves(room), tree_leaves(state), strict=True):
                to_slots.copy_(of_prompts[prompt_of_S])
        else:
            carry = stage.fn(weights, carry, batch)
    slots.prompt_lengths_S.copy_(torch.tensor([len(request.prompt.ids) for request in requests]))
    slots.leads_S.copy_(torch.tensor([lead(*prompt) for prompt in distinct], device=network.device)[prompt_of_S])
    slots.made_S.zero_()
    slots.uniforms_SR.copy_(_uniforms(requests, config.max_new_tokens))
    _draw(slots, carry[prompt_of_S], config)


def _decode(network: _Network, slots: _Slots, longest: int, config: SampleConfig) -> None:
    """Run each slot's newest token through the model, and draw the next. No sequence is longer than `longest`."""
    newest_S = slots.made_S - 1
    positions_S = slots.prompt_lengths_S + newest_S
    batch = {
        "tokens": slots.ids_SR.gather(1, newest_S[:, None])[:, 0],
        "positions": positions_S,
        "coordinates": (positions_S - slots.leads_S)[:, None].expand(-1, 3),
        "longest": longest,
    }
    carry: Any = None
    for stage, weights, room in zip(network.stages, network.weights(), slots.states, strict=True):
        if isinstance(stage.fn, BlockFunction):
            carry, state = stage.fn.decode(weights, carry, batch, room)
            for old, new in zip(tree_leaves(room), tree_leaves(state), strict=True):
                if new is not old:
                    old.copy_(new)
        else:
            carry = stage.fn(weights, carry, batch)
    _draw(slots, carry, config)


def _admit(waiting: deque[list[_Request]], free: int) -> list[_Request]:
    """Take whole groups of equal prompts from the queue, while they fit into the free slots and into one pass."""
    admitted: list[_Request] = []
    tokens = 0
    while waiting and len(admitted) + len(waiting[0]) <= free and tokens < _PROMPT_TOKENS:
        tokens += len(waiting[0][0].prompt.ids)
        admitted += waiting.popleft()
    return admitted


def _retire(slots: _Slots, live: list[_Request], stops: Collection[int], replies: dict[int, Reply]) -> None:
    """Move finished replies to `replies`, and the last live ones into their slots, so that `live` has no gaps."""
    made, ids = slots.made_S[: len(live)].tolist(), slots.ids_SR[: len(live)].cpu().numpy()
    is_stop = np.isin(ids, list(stops))
    for slot in reversed(range(len(live))):
        stop_places = np.flatnonzero(is_stop[slot, : made[slot]])
        if not len(stop_places) and made[slot] < live[slot].limit:
            continue
        length = stop_places[0] + 1 if len(stop_places) else made[slot]
        entropies = slots.entropies_SR[slot, :length].tolist()
        replies[live[slot].number] = Reply(ids[slot, :length].tolist(), entropies, stopped=len(stop_places) > 0)
        last = live.pop()
        if slot < len(live):
            live[slot] = last
            for tensor in tree_leaves(slots):
                tensor[slot] = tensor[len(live)]


def _cached_passes(
    network: _Network, requests: list[_Request], stops: Collection[int], config: SampleConfig, replies: dict[int, Reply]
) -> Iterator[None]:
    """Fill in `replies`. It yields before each pass through the model."""
    capacity = max(len(request.prompt.ids) + request.limit for request in requests)
    count = min(_slot_count(network, capacity, config), len(requests))
    slots = _empty_slots(network, count, capacity, config.max_new_tokens)
    waiting: deque[list[_Request]] = deque()
    for _, alike in groupby(sorted(requests), key=lambda request: request.prompt):
        group = list(alike)
        waiting.extend(group[start : start + count] for start in range(0, len(group), count))

    live: list[_Request] = []  # slot by slot
    while waiting or live:
        admitted = _admit(waiting, count - len(live))
        if admitted:
            yield
            _prefill(network, _rows(slots, slice(len(live), len(live) + len(admitted))), admitted, capacity, config)
            live += admitted
        else:
            in_use = _rows(slots, slice(len(live)))
            progress = list(zip(live, in_use.made_S.tolist(), strict=True))
            longest = max(len(request.prompt.ids) + made for request, made in progress)
            least_room = min(request.limit - made for request, made in progress)
            for i in range(min(least_room, _BURST.get(network.device.type, 1))):
                yield
                _decode(network, in_use, longest + i, config)
        _retire(slots, live, stops, replies)


def _plain_passes(
    network: _Network, requests: list[_Request], stops: Collection[int], config: SampleConfig, replies: dict[int, Reply]
) -> Iterator[None]:
    """The same for a chain whose blocks cannot decode, as when a user has wrapped one: all is computed again."""
    for request in requests:
        uniforms = _uniforms([request], request.limit).to(network.device)
        reply = Reply([], [], stopped=False)
        while len(reply.ids) < request.limit and not reply.stopped:
            yield
            batch = _as_batch([request.prompt._replace(ids=(*request.prompt.ids, *reply.ids))], network)
            carry: Any = None
            for stage, weights in zip(network.stages, network.weights(), strict=True):
                carry = stage.fn(weights, carry, batch)
            token, entropy = _choose(carry, uniforms[:, len(reply.ids)], config)
            reply = Reply([*reply.ids, int(token)], [*reply.entropies, float(entropy)], int(token) in stops)
        replies[request.number] = reply


def _unpacking(transport: Transport) -> Transport:
    """For weights that have been gathered once and for all, but for the packed ones, which no rank has to send."""

    def gather(weights: Params) -> Callable[[], Params]:
        packed = {name: weight for name, weight in weights.items() if not isinstance(weight, Tensor)}
        wait = transport.gather(packed) if packed else dict
        return lambda: weights | wait()

    return Transport(gather)


def _open(
    stages: list[Stage], params: Params, transport: Transport, agree: Callable[[bool], bool]
) -> tuple[_Network, bool]:
    """The network, and whether each pass gathers from other ranks. Where memory allows, that is done once instead.

    Packed weights stay packed, and each pass unpacks them a stage at a time.
    """
    names = list(dict.fromkeys(name for stage in stages for name in stage.names.values()))
    names = [name for name in names if isinstance(params[name], Tensor)]
    smallest = min(names, key=lambda name: params[name].numel())
    probe = transport.gather({smallest: params[smallest]})()[smallest]  # shows what the stages compute with
    copied = [name for name in names if transport.sharded or params[name].dtype != probe.dtype]
    fits = sum(params[name].numel() for name in copied) * probe.itemsize < free_bytes(probe.device) / 2
    if agree(fits) if transport.sharded else fits:
        params = params | {name: transport.gather({name: params[name]})()[name] for name in copied}
        transport = _unpacking(transport)
    weights = partial(grad.gathered, stages, params, transport)
    return _Network(stages, weights, probe.dtype, probe.device), transport.sharded


def _open_for_logits(
    net: hf.Model, params: Params, transport: Transport, agree: Callable[[bool], bool]
) -> tuple[_Network, bool]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and here each token has another
    network, in_lockstep = _open([*net.stages[:-1], hf.logit_stage(net)], params, transport, agree)
    return network._replace(reach=net.arch.reach if net.arch else None), in_lockstep


def _request(ids: Sequence[int], pictures: Pictures, number: int, seed: Sequence[int], room: int) -> _Request:
    found = placed(np.asarray(ids), pictures) if pictures else []
    shown = tuple(picture for picture, _ in found)  # a row may have more, after its prompt
    return _Request(_Prompt(tuple(ids), shown), number, seed, limit=max(room, 1))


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
    assert net.arch, "only model.py's decoder can generate"
    network, in_lockstep = _open_for_logits(net, params, transport, agree)
    requests = []
    for number, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        room = min(config.max_new_tokens, net.arch.context - len(prompt))
        requests.append(_request(prompt, pictures[number] if pictures else (), number, seed, room))
    can_decode = sum(isinstance(stage.fn, BlockFunction) for stage in net.stages) >= len(net.arch.windows)

    replies: dict[int, Reply] = {}
    if requests:
        for _ in (_cached_passes if can_decode else _plain_passes)(network, requests, stops, config, replies):
            if in_lockstep:
                agree(False)
    while in_lockstep and not agree(True):  # the others still need our share of the weights
        deque(network.weights(), maxlen=0)
    return [replies[number] for number in range(len(requests))]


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
    assert net.arch and not transport.sharded, "only model.py's decoder can stream, with all its weights at hand"
    network, _ = _open_for_logits(net, params, transport, bool)
    request = _request(prompt, pictures, 0, seed, room=min(config.max_new_tokens, net.arch.context - len(prompt)))
    capacity = len(prompt) + request.limit
    slots = _empty_slots(network, 1, capacity, config.max_new_tokens)
    for made in range(request.limit):
        if made:
            _decode(network, slots, len(prompt) + made, config)
        else:
            _prefill(network, slots, [request], capacity, config)
        token = int(slots.ids_SR[0, made])
        yield token
        if token in stops:
            return
