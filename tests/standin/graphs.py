"""CUDA graphs, streams and events."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from standin.device import counting, current, note, quietly

_capturing = []


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Graph(TorchDispatchMode):
    """A replay runs the captured operators on the captured memory. Python's numbers stay as they were.

    A real capture runs nothing. So what this one has written to is put back afterwards, and what it has made is spoilt.
    """

    def __init__(self, *options):
        super().__init__()
        self.steps, self.overwritten, self.scope = [], [], contextlib.ExitStack()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, schema = options or {}, operator._schema.arguments
        given = dict(zip((argument.name for argument in schema), arguments, strict=False)) | options
        written = _tensors([given.get(one.name) for one in schema if one.alias_info and one.alias_info.is_write])
        with quietly():
            self.overwritten += [(x.detach(), x.clone()) for x in written if x.is_cuda]
        result = operator(*arguments, **options)
        if self.counts.waits:
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({operator})")
        inputs, outputs = _tensors(given), _tensors(result)
        known = {x.untyped_storage()._cdata for x in inputs}
        made = {i: x.detach() for i, x in enumerate(outputs) if x.untyped_storage()._cdata not in known}
        only_allocates = torch.Tag.inplace_view in operator.tags or "empty" in operator.__name__
        if any(x.is_cuda for x in outputs + inputs) and (made or written) and not only_allocates:
            kept = tree_map_only(
                torch.Tensor, lambda x: x.detach() if x.ndim or x.is_cuda else x.clone(), (arguments, options)
            )
            self.steps.append((operator, *kept, made))
        return result

    def capture_begin(self, *pool, **options):
        self.counts = self.scope.enter_context(counting())
        self.scope.enter_context(self)
        _capturing.append(self)

    def capture_end(self):
        _capturing.pop()
        self.scope.close()
        if outer := current():  # the host takes as long for a capture as for the launches
            outer.launches.update(self.counts.launches)
            outer.faults.update(self.counts.faults)
        with quietly(), torch.inference_mode():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
            for tensor in (tensor for *_, made in self.steps for tensor in made.values()):
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        self.overwritten = []

    def replay(self):
        with quietly(), torch.inference_mode():
            for operator, arguments, options, made in self.steps:
                outputs = _tensors(operator(*arguments, **options))
                for i, tensor in made.items():
                    tensor.copy_(outputs[i])
        note("replay")
        if counts := current():
            counts.replayed.update(self.counts.launches)

    def pool(self):
        return 0, 0

    def reset(self):
        self.steps = []


@contextlib.contextmanager
def _capture(graph, *pool, **options):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


class _Stream(contextlib.nullcontext):
    """All work is done at once, so there is nothing to wait for."""

    def __init__(self, *arguments, **options):
        super().__init__()

    def query(self, *arguments):
        return True

    wait_stream = wait_event = synchronize = record = wait = query


torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.graph_pool_handle = Graph, _capture, lambda: (0, 0)
torch.cuda.Stream = torch.cuda.stream = torch.cuda.current_stream = torch.cuda.Event = _Stream
torch.cuda.is_current_stream_capturing = lambda: bool(_capturing)
