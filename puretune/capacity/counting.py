"""Count the bytes that a training step holds at once, by taking it on the meta device, where that takes no memory."""

import math
import weakref
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import grad
import pack
import parallel
from puretune import hf
from grad import Batch, Params
from optim import Optimizer
from puretune.job import Job

META = torch.device("meta")
_COMPILED = 1.25  # --compile's factor on the peak: it has no hand-written pullbacks, so each MLP keeps one more tensor
_MULTIPROCESSORS = 132  # an H100's
_ANSWERS: dict[Any, Any] = {}  # an operator and its arguments' shapes -> its result, of which each call gets a copy


def _flash_workspace(arguments: tuple[Any, ...]) -> int:
    """Inside its backward kernel, FlashAttention sums dq in float32, and makes dk and dv for every query head."""
    _, q, k, _, _, _, offsets, *_ = arguments
    (tokens, heads, size), runs = q.shape, len(offsets) - 1
    splits = math.ceil(_MULTIPROCESSORS / (runs * heads)) if torch.are_deterministic_algorithms_enabled() else 1
    for_queries = 4 * splits * (tokens + 128 * runs) * heads * size
    return for_queries + (2 * k.itemsize * len(k) * heads * size if k.shape[1] < heads else 0)


def _tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists and tuples. A sparse tensor gives its values."""
    if isinstance(value, Tensor):
        return [value._values() if value.is_sparse else value]
    return [tensor for item in value for tensor in _tensors_in(item)] if isinstance(value, list | tuple) else []


def _described(value: Any) -> Any:
    """All that a meta kernel can know of an argument."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _cached_call(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator. Meta kernels are slow Python and every block repeats the same calls, so results are cached."""
    if operator.is_view or not args or not (isinstance(args[0], Tensor) and args[0].is_meta) or args[0].is_sparse:
        return operator(*args, **kwargs)
    if operator._schema.arguments[0].is_write and torch.Tag.inplace_view not in operator.tags:
        return args[0]  # it only writes numbers, and there are none
    question = operator, _described(args), _described(tuple(kwargs.items()))
    if question not in _ANSWERS:
        result = operator(*args, **kwargs)
        if not all(_is_new(tensor, args) for tensor in _tensors_in(result)):
            return result
        _ANSWERS[question] = result
    return tree_map_only(Tensor, lambda x: x.new_empty_strided(x.shape, x.stride()), _ANSWERS[question])


def _is_new(result: Tensor, args: Any) -> bool:
    return all(result.untyped_storage() is not tensor.untyped_storage() for tensor in _tensors_in(args))


class LiveBytes(TorchDispatchMode):
    """Within its block, `peak` is the most that was allocated there and not yet freed."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._held: dict[int, tuple[Any, int]] = {}  # by a storage's id: a weak reference to it, and its size

    def _note(self, storage: Any) -> None:
        key = id(storage)
        reference, before = self._held.get(key) or (weakref.ref(storage, lambda _: self._forget(key)), 0)
        self._held[key] = reference, storage.nbytes()
        self.now += storage.nbytes() - before

    def _forget(self, key: int) -> None:
        self.now -= self._held.pop(key)[1]

    def look_again(self) -> None:
        """Measure the storages again. grad.py resizes gathered weights, and no operator shows that."""
        for storage in [reference() for reference, _ in list(self._held.values())]:
            if storage is not None:
                self._note(storage)
        self.peak = max(self.peak, self.now)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _cached_call(operator, args, kwargs or {})
        if operator.is_view or operator._schema.is_mutable:
            return result
        for tensor in _tensors_in(result):
            if _is_new(tensor, args):
                self._note(tensor.untyped_storage())
        is_flash = operator is torch.ops.aten._flash_attention_backward.default
        self.peak = max(self.peak, self.now + (_flash_workspace(args) if is_flash else 0))
        return result


# A training step


class Need(NamedTuple):
    """In bytes, on each device."""

    weights: int
    optimizer: int
    step: int  # gradients, activations and casts, at their peak

    @property
    def total(self) -> int:
        return sum(self)


def placeholders(net: hf.Model, names: Iterable[str], dtype: torch.dtype) -> Params:
    """What `hf.load_weights` gives to a single process, on the meta device. Nothing is read."""
    empty = net._replace(read=lambda name, rows: torch.empty(net.shapes[name], device=META))
    return hf.load_weights(empty, names, parallel.World(0, 1, META), dtype)


def _meta_transport(dtype: torch.dtype, shards: int) -> grad.Transport:
    mesh = SimpleNamespace(shape=(shards,)) if shards > 1 else None
    return parallel.transport(parallel.World(0, shards, META, mesh), dtype)


def forward_bytes(net: hf.Model, batch: Batch, dtype: torch.dtype, shards: int) -> int:
    weights, batch = placeholders(net, net.shapes, dtype), pack.to_device(batch, META)
    with LiveBytes() as counter:
        grad.forward(net.stages, weights, batch, _meta_transport(dtype, shards))
    return counter.peak


def weight_bytes(net: hf.Model, names: set[str], dtype: torch.dtype, shards: int) -> int:
    """The bytes that a rank keeps of these weights, if it does not train them."""
    exact = grad.exact_names(net.stages)
    sizes = {name: math.prod(net.shapes[name]) * (4 if name in exact else dtype.itemsize) for name in names}
    packed = sum(net.packed[name].nbytes for name in names & net.packed.keys())
    return sum(sizes[name] for name in names - net.packed.keys()) // shards + packed


def of_step(job: Job, optimizer: Optimizer, batches: list[Batch]) -> Need:
    """The meta weights are whole, even under --shard."""
    net, shards, needs = job.net, job.shards(), job.objective.needs
    params = placeholders(net, job.trained, torch.float32)
    frozen = placeholders(net, net.shapes.keys() - params.keys(), job.dtype)
    batches = [pack.to_device(batch, META) for batch in batches]
    casts, transport = job.cast(params, len(batches)), _meta_transport(job.dtype, shards)

    def any_loss(values: Tensor, batch: Batch) -> tuple[Tensor, int, dict[str, Any]]:
        return values.log_softmax(-1).square().sum(-1) if needs == "logits" else -values, len(values), {}

    def gather(weights: Params) -> Callable[[], Params]:
        counter.look_again()
        return transport.gather(weights)

    stages = [stage._replace(compiled=None) for stage in net.stages]
    objective, watched = grad.Objective("estimate", any_loss, needs, is_sum=True), transport._replace(gather=gather)
    with LiveBytes() as counter:
        grad.value_and_grad(stages, frozen | casts, params, batches, objective, remat=job.remat(), transport=watched)

    def share(tensors: Params) -> int:
        return sum(tensor.nbytes for tensor in tensors.values()) // shards

    peak = int(counter.peak * (_COMPILED if job.config.compile and not job.config.remat else 1))
    cast_bytes = share({name: cast for name, cast in casts.items() if cast is not params[name]})
    weights = share(params) + weight_bytes(net, set(frozen), job.dtype, shards)
    return Need(weights, share(optimizer.init(params)), peak + cast_bytes)
