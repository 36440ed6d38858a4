"""One more token for each row. All that changes from token to token lies on the device, in tensors of fixed shapes.

So on a GPU the step is captured as a graph, and a token is one replay.

Shapes: S rows, V vocabulary, B tokens in a burst.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from grad import Batch
from layers.attention import Attention
from layers.decoder import Mixer
from layers.weights import Weights
from puretune.decoding import on_cpu, on_gpu, pool
from puretune.decoding.cache import STATE, Cache, Store
from puretune.decoding.network import Network
from puretune.decoding.requests import Request


class Drawing(NamedTuple):
    temperature: float
    top_p: float
    top_k: int


def draw(logits_SV: Tensor, uniforms_S: Tensor, how: Drawing) -> tuple[Tensor, Tensor]:
    """A token for each row, where its number in (0, 1] falls in the cumulative distribution.

    The second result is (S, 3): that id again, and the entropy and its log-probability before top-k and top-p.
    """
    if not how.temperature:
        ids_S = logits_SV.argmax(-1)
        return ids_S, torch.nn.functional.pad(ids_S[:, None].float(), (0, 2))
    logprobs = (logits_SV if how.temperature == 1 else logits_SV / how.temperature).log_softmax(-1)
    probabilities, ids = logprobs.exp(), None
    entropies_S1 = -(probabilities * logprobs).nansum(-1, keepdim=True)
    if how.top_k or how.top_p < 1:
        size = logits_SV.shape[1]
        probabilities, ids = probabilities.topk(min(how.top_k or size, size))
    cumulative = probabilities.cumsum(-1)
    if how.top_p < 1:
        is_kept = cumulative - probabilities < how.top_p * cumulative[:, -1:]
        cumulative = (probabilities * is_kept).cumsum(-1)
    places = torch.searchsorted(cumulative, uniforms_S[:, None] * cumulative[:, -1:])
    places = places.clamp(max=cumulative.shape[1] - 1)
    ids_S1 = places if ids is None else ids.gather(1, places)
    return ids_S1[:, 0], torch.cat([ids_S1, entropies_S1, logprobs.gather(1, ids_S1)], 1)


class Inputs(NamedTuple):
    """The step's tensors. It writes into them what the next one needs."""

    rows_5S: Tensor  # each row's newest token, its position and lead, how many it may still draw, and the column
    uniforms_SB: Tensor
    drawn_SB3: Tensor
    is_stop_V: Tensor
    tables: dict[Any, on_gpu.Tables]  # for each kind of attention


def _kind(mixer: Attention, store: Store) -> tuple[Any, int, int]:
    return store.window, mixer.heads, mixer.kv_heads


def planned(network: Network, cache: Cache, count: int, size: int) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """For the cache's first `count` rows, in a batch of this size: what goes to the device, and what stays here."""
    mixers: dict[Any, set[Attention]] = {}
    for i, store in cache.stores.items():
        if store.window != STATE:
            mixer: Any = network.stages[i].fn.mixer  # type: ignore[attr-defined]
            mixers.setdefault(_kind(mixer, store), set()).add(mixer)
    if network.device.type != "cuda":
        return {}, {kind: on_cpu.plan(cache.layouts[kind[0]], count) for kind in mixers}
    tables, bounds = {}, {}
    for kind, alike in mixers.items():
        tables[kind], bounds[kind] = on_gpu.plan(cache.layouts[kind[0]], count, size, *kind[1:])
        if all(on_gpu.choose(mixer, network.device, network.dtype) == on_gpu.flash for mixer in alike):
            bounds[kind] = on_gpu.Bounds()
    return tables, bounds


def of_requests(requests: Sequence[Request], size: int, burst: int) -> tuple[np.ndarray, np.ndarray]:
    """`Inputs.rows_5S` and `uniforms_SB` for the start of a burst."""
    rows_5S, uniforms_SB = np.zeros((5, size), np.int64), np.ones((size, burst), np.float32)
    for row, request in enumerate(requests):
        made = len(request.drawn)
        rows_5S[:4, row] = request.drawn[-1][0], len(request.prompt) + made - 1, request.lead, request.left
        uniforms = request.uniforms[made : made + burst]
        uniforms_SB[row, : len(uniforms)] = uniforms
    return rows_5S, uniforms_SB


def _of_rows(store: Store, size: int) -> Any:
    return tree_map(lambda tensor: tensor[:size], store.tensors)


def write_back(old_state: Any, new_state: Any) -> None:
    """Into the same memory, which is what a graph reads."""
    for old, new in zip(tree_leaves(old_state), tree_leaves(new_state), strict=True):
        if new is not old:
            old.copy_(new)


def step(network: Network, cache: Cache, inputs: Inputs, plans: dict[Any, Any], how: Drawing, longest: int) -> Tensor:
    """Run each row's newest token through the model, and draw the next. Returns the logits."""
    tokens_S, positions_S, leads_S, left_S, column_S = inputs.rows_5S
    alive_S, size = left_S > 0, len(left_S)
    batch: Batch = {"tokens": tokens_S, "positions": positions_S, "longest": longest, "alive": alive_S}
    batch["decoding"] = network.fast
    batch["coordinates"] = (positions_S - leads_S)[:, None].expand(-1, 3)
    if positions_S.is_cuda:
        attends = {kind: on_gpu.for_a_token(inputs.tables[kind], plans[kind], positions_S, alive_S) for kind in plans}
    else:
        attends = {kind: on_cpu.for_a_token(plans[kind], positions_S) for kind in plans}
    rotations: dict[Any, Any] = {}

    def mix(mixer: Attention, store: Store, w: Weights, projected: list[Tensor]) -> Tensor:
        return mixer.around(w, projected, partial(attends[_kind(mixer, store)], mixer, store.tensors))

    def decode(mixer: Mixer, store: Store, w: Weights, projected: list[Tensor]) -> Tensor:
        state = _of_rows(store, size)
        mixed, new_state = mixer.decode(w, projected, batch, state)
        write_back(state, new_state)
        return mixed

    carry: Any = None
    for i, (stage, weights) in enumerate(zip(network.stages, network.weights(), strict=True)):
        function: Any = stage.fn
        store = cache.stores.get(i)
        if store is None:
            carry = function(weights, carry, batch)
        elif store.window == STATE:
            carry = function(weights, carry, batch, partial(decode, function.mixer, store))
        else:
            rope, head_size = key = function.mixer.rope, function.mixer.head_size
            if rope and "rope" in network.fast and key not in rotations:
                rotations[key] = rope.made_once(batch, head_size, network.dtype)
            carry = function(weights, carry, batch, partial(mix, function.mixer, store), rotations.get(key))

    ids_S, drawn_S3 = draw(carry, inputs.uniforms_SB.gather(1, column_S[:, None])[:, 0], how)
    pool.write([inputs.drawn_SB3.transpose(0, 1)], column_S[:1], [drawn_S3[None]])
    tokens_S.copy_(ids_S)
    positions_S.add_(alive_S)
    left_S.sub_(1).masked_fill_(inputs.is_stop_V.index_select(0, ids_S), 0)
    column_S.add_(1)
    return carry


def captured(run: Callable[[], Tensor], cache: Cache, inputs: Inputs, pool: Any) -> Any:
    """A graph of the step, which has been held to the step itself. If it differs, or cannot be made, this raises.

    Either way the inputs and the cache are left as they were. Attention only writes the same keys again.
    """
    states = [_of_rows(store, len(inputs.uniforms_SB)) for store in cache.stores.values() if store.window == STATE]
    changing = tree_leaves([inputs.rows_5S, states])
    before = [tensor.clone() for tensor in changing]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):  # libraries set themselves up in the first run, which a capture does not allow
            expected = run()
            write_back(changing, before)
        torch.cuda.current_stream().wait_stream(stream)
        # Other threads, which save and load, may use the device meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            logits = run()
        graph.replay()
        if not torch.allclose(logits, expected, rtol=0.02, atol=0.02, equal_nan=True):
            raise RuntimeError("its logits differ from those of the plain step")
    finally:
        write_back(changing, before)
    return graph
