"""The memory that a training step needs on each device, measured by taking a real step on the meta device."""

import math
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import grad
import pack
import parallel
from puretune import hf
from grad import Batch, Params, Stage
from optim import Optimizer
from puretune.capacity.counting import LiveBytes
from puretune.job import Job

META = torch.device("meta")
_COMPILED = 1.25  # --compile's factor on the peak: it has no hand-written pullbacks, so each MLP keeps one more tensor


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


def meta_transport(dtype: torch.dtype, shards: int) -> grad.Transport:
    mesh = SimpleNamespace(shape=(shards,)) if shards > 1 else None
    return parallel.transport(parallel.World(0, shards, META, mesh), dtype)


def weight_bytes(net: hf.Model, names: set[str], dtype: torch.dtype, shards: int) -> int:
    """The bytes that a rank keeps of these weights, if it does not train them."""
    exact = grad.exact_names(net.stages)
    sizes = {name: math.prod(net.shapes[name]) * (4 if name in exact else dtype.itemsize) for name in names}
    packed = sum(net.packed[name].nbytes for name in names & net.packed.keys())
    return sum(sizes[name] for name in names - net.packed.keys()) // shards + packed


def frozen_bytes(job: Job) -> int:
    return weight_bytes(job.net, job.net.shapes.keys() - job.trained, job.dtype, job.shards())


def count(
    stages: list[Stage],
    weights: Params,
    trained: list[str],
    batches: list[Batch],
    counter: LiveBytes,
    *,
    dtype: torch.dtype,
    needs: Any = "logprobs",
    remat: bool = False,
    shards: int = 1,
) -> Params:
    """Take the gradient under a counter that the caller has entered. The meta weights are whole, even with `shards`."""

    def any_loss(values: Tensor, batch: Batch) -> tuple[Tensor, int, dict[str, Any]]:
        return values.log_softmax(-1).square().sum(-1) if needs == "logits" else -values, len(values), {}

    def gather(weights: Params) -> Callable[[], Params]:
        counter.look_again()
        return transport.gather(weights)

    transport = meta_transport(dtype, shards)
    objective = grad.Objective("estimate", any_loss, needs, is_sum=True)
    plain = [stage._replace(compiled=None) for stage in stages]
    watched = transport._replace(gather=gather)
    return grad.value_and_grad(plain, weights, trained, batches, objective, remat=remat, transport=watched)[2]


def of_step(job: Job, optimizer: Optimizer, batches: list[Batch]) -> Need:
    net, shards = job.net, job.shards()
    params = placeholders(net, job.trained, torch.float32)
    frozen = placeholders(net, net.shapes.keys() - params.keys(), job.dtype)
    batches = [pack.to_device(batch, META) for batch in batches]
    casts = job.cast(params, len(batches))
    with LiveBytes() as counter:
        how: dict[str, Any] = {"dtype": job.dtype, "needs": job.objective.needs, "remat": job.config.remat}
        count(net.stages, frozen | casts, job.trained, batches, counter, shards=shards, **how)

    def share(tensors: Params) -> int:
        return sum(tensor.nbytes for tensor in tensors.values()) // shards

    peak = int(counter.peak * (_COMPILED if job.config.compile and not job.config.remat else 1))
    cast_bytes = share({name: cast for name, cast in casts.items() if cast is not params[name]})
    return Need(share(params) + frozen_bytes(job), share(optimizer.init(params)), peak + cast_bytes)
