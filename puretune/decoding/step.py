"""The decoding step: one more token for each row.

All that changes from token to token lies on the device, in tensors of fixed shapes. So a GPU captures the step as a
CUDA graph, and replays that for a burst of several tokens before the host looks at them.

Shapes: S rows, V vocabulary, B tokens in a burst.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from grad import Batch
from layers.attention import Attention
from layers.traits import traits_of
from layers.weights import Weights
from puretune.decoding import attention, drawing
from puretune.decoding.cache import STATE, Cache, Store, on_device, write
from puretune.decoding.graphs import Graphs
from puretune.decoding.network import Network, may_bypass
from puretune.decoding.requests import Request
from puretune.decoding.sessions import Session


def longest_burst(device: torch.device) -> int:
    """The tokens between two looks at which replies have ended. Each look waits for a GPU."""
    return 16 if device.type == "cuda" else 1


class _Inputs(NamedTuple):
    """The step's tensors. Each step writes into them what the next one needs."""

    rows_5S: Any  # each row's newest token, position, lead, tokens left to draw, and column within the burst
    uniforms_SB: Any
    settings_S3: Any
    drawn_BS3: Any
    stops: Any
    plans: dict[Attention, attention.Plan]  # layers whose mixers are equal share one


def _idle_inputs(
    network: Network, cache: Cache, requests: Sequence[Request], stops: Collection[int], settings_S3: np.ndarray
) -> _Inputs:
    """As arrays, and with no tokens left to draw."""
    size, steps = len(settings_S3), longest_burst(network.device)
    rows_5S, uniforms_SB = np.zeros((5, size), np.int64), np.ones((size, steps), np.float32)
    for row, request in enumerate(requests):
        rows_5S[:3, row] = request.drawn[-1][0], request.size - 1, request.lead
        uniforms = request.uniforms[len(request.drawn) :][:steps]
        uniforms_SB[row, : len(uniforms)] = uniforms
    plans = {}
    for mixer in dict.fromkeys(store.mixer for store in cache.stores.values() if store.window != STATE):
        seen = [cache.pools[mixer.window or None].seen(request, steps) for request in requests]
        parts = max(map(len, seen))
        parts = 1 << (parts - 1).bit_length() if network.device.type == "cuda" else parts  # so that few graphs serve
        kernel = attention.choose(mixer, network.device, network.dtype)
        plans[mixer] = attention.plan(mixer, kernel, seen, rows_5S[1], steps, parts)
    drawn_BS3 = np.zeros((steps, size, 3), np.float32)
    return _Inputs(rows_5S, uniforms_SB, settings_S3, drawn_BS3, np.array(sorted(stops), np.int64), plans)


def _step(network: Network, cache: Cache, needs: drawing.Needs, inputs: _Inputs, longest: int) -> Tensor:
    """Run each row's newest token through the model, draw the next, and return the first row's logits."""
    tokens_S, positions_S, leads_S, left_S, column_S = inputs.rows_5S
    alive_S = left_S > 0
    batch: Batch = {"tokens": tokens_S, "positions": positions_S, "alive": alive_S, "decoding": network.edits.fast}
    batch |= {"longest": longest, "coordinates": (positions_S - leads_S)[:, None].expand(-1, 3)}
    attends = {}
    for mixer, plan in inputs.plans.items():
        kernel = attention.choose(mixer, network.device, network.dtype)
        attends[mixer] = attention.for_a_step(mixer, kernel, plan, cache.page_size, positions_S, alive_S)

    def mix(store: Store, w: Weights, projected: list[Tensor]) -> Tensor:
        if store.window != STATE:
            return store.mixer.around(w, projected, partial(attends[store.mixer], store.tensors))
        state = tree_map(lambda tensor: tensor[: len(tokens_S)], store.tensors)
        mixed, new_state = store.mixer.decode(w, projected, batch, state)
        for old, new in zip(tree_leaves(state), tree_leaves(new_state), strict=True):
            if new is not old:
                old.copy_(new)
        return mixed

    made_once = lru_cache(lambda rope: rope.made_once(batch, network.dtype))

    def rotation(store: Store) -> Any:
        """Layers with the same RoPE share the work on its angles. With None, a block computes its own."""
        may_share = store.window != STATE and store.mixer.rope and may_bypass(network.edits, "rope")
        return made_once(store.mixer.rope) if may_share else None

    logits_SV = network.run(batch, {i: (partial(mix, store), rotation(store)) for i, store in cache.stores.items()})
    uniforms_S1 = inputs.uniforms_SB.gather(1, column_S[:, None])
    drawn_S3 = drawing.draw(logits_SV, uniforms_S1, inputs.settings_S3, needs, bool(network.edits.fast))
    write([inputs.drawn_BS3], [column_S[:1]], [drawn_S3[None]])
    tokens_S.copy_(drawn_S3[:, 0])
    positions_S.add_(alive_S)
    left_S.sub_(1).masked_fill_((tokens_S[:, None] == inputs.stops).any(1), 0)
    column_S.add_(1)
    return logits_SV[0]


def _graph(session: Session, network: Network, cache: Cache, step: Any, needs: drawing.Needs, arrays: _Inputs) -> Any:
    """The step's inputs and its graph, or None."""
    if network.device.type != "cuda" or not network.edits.fast or network.in_lockstep or session.graphs_failed:
        return None
    if not (cache.can_extend and all(traits_of(stage.fn).runs_on_meta for stage in network.stages)):
        return None  # a stage or a mixer of the user's own may do something else at each call
    stores = tree_leaves([store.tensors for store in cache.stores.values()])
    addresses = [*network.addresses, *(number for store in stores for number in (store.data_ptr(), len(store)))]
    if not session.graphs or session.graphs.addresses != addresses:
        session.graphs = Graphs(addresses)
    found = session.graphs.find(step, needs, arrays)
    if not found:
        session.graphs, session.graphs_failed = None, True
    return found


def burst(
    session: Session, network: Network, cache: Cache, requests: Sequence[Request], stops: Collection[int], steps: int
) -> list[list[list[float]]]:
    """So many more tokens for the cache's first rows, as (id, entropy, log-probability). Any past an end are junk."""
    settings_S3, needs = drawing.settings([request.config for request in requests], cache.batch_size(len(requests)))
    arrays = _idle_inputs(network, cache, requests, stops, settings_S3)
    longest, sent = max(request.size for request in requests), partial(on_device, device=network.device)
    step = partial(_step, network, cache, needs, longest=longest)
    inputs, graph = _graph(session, network, cache, step, needs, arrays) or (tree_map(sent, arrays), None)
    inputs.rows_5S[3, : len(requests)] = sent([request.left for request in requests])
    with torch.inference_mode():  # each operator then costs the host less
        for i in range(steps):
            graph.replay() if graph else step(inputs, longest=longest + i)
    return inputs.drawn_BS3.cpu()[:steps, : len(requests)].transpose(0, 1).tolist()
