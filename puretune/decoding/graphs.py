"""CUDA graphs of the decoding step: one for each shape of its inputs, and all in one pool of memory."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from layers.fast.fusing import agrees, gap
from puretune.decoding.cache import on_device

Step = Callable[[Any], Tensor]  # it reads and writes its inputs, and returns logits


def _upload(inputs: Any, arrays: Any) -> None:
    """A graph reads fixed addresses, so new values go into the old memory."""
    for tensor, array in zip(tree_leaves(inputs), tree_leaves(arrays), strict=True):
        tensor.copy_(torch.as_tensor(array).pin_memory(), non_blocking=True)


class Graphs:
    """They are dropped all together, since destroying one frees the cuBLAS workspace that the others use too."""

    def __init__(self, addresses: list[int]) -> None:
        """`addresses` are those of all that a step reads, beside its inputs."""
        self.addresses, self._kept = addresses, dict[Hashable, tuple[Any, Any]]()
        # Graphs reuse each other's memory only if they also have the same stream.
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def find(self, step: Step, kind: Hashable, arrays: Any) -> tuple[Any, Any] | None:
        """The step's inputs, set to these arrays, and its graph; or None if it cannot be captured.

        `kind` stands for what decides its kernels, beside the shapes. With these arrays, the step must change nothing
        but its inputs, since a capture runs it twice.
        """
        key = kind, *(array.shape for array in tree_leaves(arrays))
        capture = partial(self._capture, key, step, arrays)
        if key not in self._kept and not agrees(capture, "sampling goes on without CUDA graphs, and so more slowly"):
            return None
        _upload(self._kept[key][0], arrays)
        return self._kept[key]

    def _capture(self, key: Hashable, step: Step, arrays: Any) -> float:
        """Keep a graph of the step, and return how far its logits are from those of the plain step."""
        inputs, graph = tree_map(partial(on_device, device=torch.device("cuda")), arrays), torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # a capture that fails would leave its stream as the current one
            expected = step(inputs)  # libraries set themselves up now, which a capture forbids
            _upload(inputs, arrays)
            # Other threads, which save and load, may use the device meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                logits = step(inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph.replay()
        self._kept[key] = inputs, graph
        return gap(expected, logits)
