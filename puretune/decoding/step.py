"""The decoding step: one more token for each row.

All that changes from token to token lies on the device, in tensors of fixed shapes. So a GPU captures the step as a
CUDA graph, and replays that for a burst of several tokens before the host looks at them.

Shapes: S rows, V vocabulary, B tokens in a burst.
"""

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
from puretune.decoding import attention
from puretune.decoding.cache import STATE, Cache, Store, on_device, write
from puretune.decoding.network import Network, may_bypass
from puretune.decoding.requests import SampleConfig
from puretune.decoding.sessions import Session

_GPU_BURST = 16  # tokens between two looks at which replies have ended; each look waits for the GPU


def draw(logits_SV: Tensor, uniforms_S: Tensor, config: SampleConfig) -> tuple[Tensor, Tensor]:
    """For each row, the token at which the cumulative distribution reaches the row's random number.

    The second result is (S, 3): the id again, the entropy, and the id's log-probability, both before top-k and top-p.
    """
    if not config.temperature:
        ids_S = logits_SV.argmax(-1)
        return ids_S, torch.nn.functional.pad(ids_S[:, None].float(), (0, 2))
    logprobs = (logits_SV if config.temperature == 1 else logits_SV / config.temperature).log_softmax(-1)
    probabilities, ids = logprobs.exp(), None
    entropies_S1 = -(probabilities * logprobs).nansum(-1, keepdim=True)
    if config.top_k or config.top_p < 1:
        size = logits_SV.shape[1]
        probabilities, ids = probabilities.topk(min(config.top_k or size, size))
    cumulative = probabilities.cumsum(-1)
    if config.top_p < 1:
        is_kept = cumulative - probabilities < config.top_p * cumulative[:, -1:]
        cumulative = (probabilities * is_kept).cumsum(-1)
    places = torch.searchsorted(cumulative, uniforms_S[:, None] * cumulative[:, -1:])
    places = places.clamp(max=cumulative.shape[1] - 1)
    ids_S1 = places if ids is None else ids.gather(1, places)
    return ids_S1[:, 0], torch.cat([ids_S1, entropies_S1, logprobs.gather(1, ids_S1)], 1)


class _Inputs(NamedTuple):
    """The step's tensors. Each step writes into them what the next one needs."""

    rows_5S: Tensor  # each row's newest token, position, lead, tokens left to draw, and column within the burst
    uniforms_SB: Tensor
    drawn_SB3: Tensor
    is_stop_V: Tensor
    tables: dict[Attention, attention.Tables]  # on a GPU. Layers whose mixers are equal share a plan.


def _state(store: Store, rows: int) -> Any:
    return tree_map(lambda tensor: tensor[:rows], store.tensors)


def _overwrite(old_tensors: Any, new_tensors: Any) -> None:
    """A graph reads fixed addresses, so new values go into the old memory."""
    for old, new in zip(tree_leaves(old_tensors), tree_leaves(new_tensors), strict=True):
        if new is not old:
            old.copy_(new)


class Stepper:
    """Takes steps for the cache's first `count` rows. It is valid until the cache's rows move."""

    def __init__(
        self, session: Session, network: Network, cache: Cache, count: int, is_stop_V: np.ndarray, config: SampleConfig
    ) -> None:
        self.network, self.cache, self.config = network, cache, config
        self.requests, self.size = cache.rows[:count], cache.batch_size(count)
        is_gpu = network.device.type == "cuda"
        self.longest_burst = _GPU_BURST if is_gpu else 1
        self.layouts = {one.mixer: cache.layouts[one.window] for one in cache.stores.values() if one.window != STATE}
        tables, self.bounds = {}, {}
        for mixer, layout in self.layouts.items() if is_gpu else ():
            tables[mixer], self.bounds[mixer] = attention.plan(layout, count, self.size, mixer.heads, mixer.kv_heads)
            if attention.choose(mixer, network.device, network.dtype) == attention.flash:
                self.bounds[mixer] = attention.Bounds()  # flash needs no bounds, so one graph serves all lengths
        drawn_SB3 = np.zeros((self.size, self.longest_burst, 3), np.float32)
        arrays: Any = (*self._start_of_burst(), drawn_SB3, is_stop_V, tables)
        self.inputs = tree_map(partial(on_device, device=network.device), _Inputs(*arrays))
        # A stage or a mixer of the user's own may do something else at each call, and --plain allows no fast path.
        is_all_ours = cache.can_extend and all(traits_of(stage.fn).runs_on_meta for stage in network.stages)
        may_capture = is_gpu and is_all_ours and network.edits.fast and not network.in_lockstep
        self.graph = self._graph(session) if may_capture and "graphs" not in session.warned_of else None

    def burst(self, most: int) -> list[list[list[float]]]:
        """Draw up to `most` tokens for each request, as (id, entropy, log-probability). Any past its end are junk."""
        count = min(most, self.longest_burst, max(request.left for request in self.requests))
        _overwrite(list(self.inputs[:2]), [on_device(array, self.network.device) for array in self._start_of_burst()])
        for i in range(count):
            self.graph.replay() if self.graph else self._step(i)
        return self.inputs.drawn_SB3.cpu()[: len(self.requests), :count].tolist()

    def _start_of_burst(self) -> tuple[np.ndarray, np.ndarray]:
        """The first values of `rows_5S` and `uniforms_SB`."""
        rows_5S, uniforms_SB = np.zeros((5, self.size), np.int64), np.ones((self.size, self.longest_burst), np.float32)
        for row, request in enumerate(self.requests):
            made = len(request.drawn)
            rows_5S[:4, row] = request.drawn[-1][0], len(request.prompt) + made - 1, request.lead, request.left
            uniforms = request.uniforms[made : made + self.longest_burst]
            uniforms_SB[row, : len(uniforms)] = uniforms
        return rows_5S, uniforms_SB

    def _step(self, steps_so_far: int = 0) -> Tensor:
        """Run each row's newest token through the model, draw the next token, and return the logits."""
        network, inputs = self.network, self.inputs
        tokens_S, positions_S, leads_S, left_S, column_S = inputs.rows_5S
        alive_S = left_S > 0
        batch: Batch = {"tokens": tokens_S, "positions": positions_S, "alive": alive_S, "decoding": network.edits.fast}
        batch["longest"] = max(len(request.prompt) + len(request.drawn) for request in self.requests) + steps_so_far
        batch["coordinates"] = (positions_S - leads_S)[:, None].expand(-1, 3)
        attends = {
            mixer: attention.on_a_gpu(mixer, inputs.tables[mixer], self.bounds[mixer], positions_S, alive_S)
            if positions_S.is_cuda
            else attention.on_a_cpu(mixer, layout, positions_S)
            for mixer, layout in self.layouts.items()
        }

        def mix(store: Store, w: Weights, projected: list[Tensor]) -> Tensor:
            if store.window != STATE:
                return store.mixer.around(w, projected, partial(attends[store.mixer], store.tensors))
            state = _state(store, self.size)
            mixed, new_state = store.mixer.decode(w, projected, batch, state)
            _overwrite(state, new_state)
            return mixed

        made_once = lru_cache(lambda rope, head_size: rope.made_once(batch, head_size, network.dtype))

        def rotation(store: Store) -> Any:
            """Layers with the same RoPE share the work on its angles. With None, a block computes its own."""
            may_share = store.window != STATE and store.mixer.rope and may_bypass(network.edits, "rope")
            return made_once(store.mixer.rope, store.mixer.head_size) if may_share else None

        arguments = {i: (partial(mix, store), rotation(store)) for i, store in self.cache.stores.items()}
        logits_SV = network.run(batch, arguments)
        ids_S, drawn_S3 = draw(logits_SV, inputs.uniforms_SB.gather(1, column_S[:, None])[:, 0], self.config)
        write([inputs.drawn_SB3.transpose(0, 1)], column_S[:1], [drawn_S3[None]])
        tokens_S.copy_(ids_S)
        positions_S.add_(alive_S)
        left_S.sub_(1).masked_fill_(inputs.is_stop_V.index_select(0, ids_S), 0)
        column_S.add_(1)
        return logits_SV

    def _graph(self, session: Session) -> Any:
        """The session's graph for these shapes, captured now if need be. From here on, its inputs are ours."""
        stores = tree_leaves([store.tensors for store in self.cache.stores.values()])
        read = [*self.network.addresses, *(number for store in stores for number in (store.data_ptr(), len(store)))]
        if read != session.graphs_read or not session.graphs:
            session.graphs, session.graphs_read, session.graph_pool = {}, read, torch.cuda.graph_pool_handle()
        drawing = self.config.temperature, self.config.top_p, self.config.top_k
        key = drawing, tuple(self.bounds.items()), tuple(tensor.shape for tensor in tree_leaves(self.inputs))
        if key not in session.graphs:
            try:
                session.graphs[key] = self.inputs, self._captured(session.graph_pool)
            except RuntimeError as error:
                session.warn_once("graphs", f"sampling goes on without CUDA graphs, and so more slowly: {error}", True)
                return None
        inputs, graph = session.graphs[key]
        _overwrite(inputs, self.inputs)
        self.inputs = inputs
        return graph

    def _captured(self, memory_pool: Any) -> Any:
        """Capture the step. Raise RuntimeError if that fails, or if the graph gives other logits than the step.

        Either way, the inputs and the states are restored. Attention's pool will just get the same keys again.
        """
        states = [_state(store, self.size) for store in self.cache.stores.values() if store.window == STATE]
        changing = tree_leaves([self.inputs.rows_5S, states])
        before = [tensor.clone() for tensor in changing]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):  # libraries set themselves up in the first run, which a capture forbids
                expected = self._step()
                _overwrite(changing, before)
            torch.cuda.current_stream().wait_stream(stream)
            # Other threads, which save and load, may use the device meanwhile.
            with torch.cuda.graph(graph, pool=memory_pool, stream=stream, capture_error_mode="thread_local"):
                logits = self._step()
            graph.replay()
            if not torch.allclose(logits, expected, rtol=0.02, atol=0.02, equal_nan=True):
                raise RuntimeError("its logits differ from those of the plain step")
        finally:
            _overwrite(changing, before)
        return graph
