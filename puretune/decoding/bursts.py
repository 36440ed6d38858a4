"""Draw a few tokens for each row without waiting for the device, by a graph where one can be had."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from layers.traits import traits_of
from puretune.decoding import step
from puretune.decoding.cache import Cache
from puretune.decoding.network import Network
from puretune.decoding.pool import on_device
from puretune.decoding.sessions import Session
from puretune.decoding.step import Drawing, Inputs

LONGEST = {"cuda": 16}  # tokens between two looks at which replies have ended; each look waits for the device


class Bursts:
    """For the cache's first `count` rows, for as long as they stay where they are."""

    def __init__(
        self, session: Session, network: Network, cache: Cache, count: int, is_stop_V: np.ndarray, how: Drawing
    ) -> None:
        self.session, self.network, self.cache, self.how = session, network, cache, how
        self.requests, self.size = cache.rows[:count], cache.batch_size(count)
        self.longest = LONGEST.get(network.device.type, 1)
        tables, self.plans = step.planned(network, cache, count, self.size)
        drawn_SB3 = np.zeros((self.size, self.longest, 3), np.float32)
        arrays: Any = (*step.of_requests(self.requests, self.size, self.longest), drawn_SB3, is_stop_V, tables)
        self.inputs = tree_map(partial(on_device, device=network.device), Inputs(*arrays))
        # A function of the user's own may do something else each time.
        are_ours = cache.can_extend and all(traits_of(stage.fn).runs_on_meta for stage in network.stages)
        are_ours = are_ours and bool(network.fast)  # under --plain, none
        may_capture = network.device.type == "cuda" and not network.in_lockstep and "graphs" not in session.warned_of
        self.graph = self._graph() if are_ours and may_capture else None

    def _step(self, tokens_so_far: int = 0) -> torch.Tensor:
        longest = max(len(request.prompt) + len(request.drawn) for request in self.requests) + tokens_so_far
        return step.step(self.network, self.cache, self.inputs, self.plans, self.how, longest)

    def _graph(self) -> Any:
        """One that the session has is given our inputs. Otherwise it is captured now."""
        session, stores = self.session, tree_leaves([store.tensors for store in self.cache.stores.values()])
        read = [*self.network.addresses, *(number for store in stores for number in (store.data_ptr(), len(store)))]
        if read != session.graphs_read or not session.graphs:
            session.graphs, session.graphs_read, session.graph_pool = {}, read, torch.cuda.graph_pool_handle()
        key = self.how, tuple(self.plans.items()), tuple(tensor.shape for tensor in tree_leaves(self.inputs))
        if key not in session.graphs:
            try:
                graph = step.captured(self._step, self.cache, self.inputs, session.graph_pool)
            except RuntimeError as error:
                session.warn_once("graphs", f"sampling goes on without CUDA graphs, and so more slowly: {error}", True)
                return None
            session.graphs[key] = self.inputs, graph
        inputs, graph = session.graphs[key]
        step.write_back(inputs, self.inputs)
        self.inputs = inputs
        return graph

    def draw(self, most: int) -> list[list[list[float]]]:
        """For each request, the (id, entropy, log-probability) of each token. Those after its end mean nothing."""
        count = min(most, self.longest, max(request.left for request in self.requests))
        arrays = step.of_requests(self.requests, self.size, self.longest)
        step.write_back(list(self.inputs[:2]), [on_device(array, self.network.device) for array in arrays])
        for i in range(count):
            self.graph.replay() if self.graph else self._step(i)
        return self.inputs.drawn_SB3.cpu()[: len(self.requests), :count].tolist()
