"""The memory that a job needs on each device: its state, and a real step's peak on the meta device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import grad
import pack
import parallel
import states
from capacity._counting import LiveBytes
from capacity._room import device_bytes
from grad import Batch, Params, Stage
from job import Job
from optim import Optimizer

_META = torch.device("meta")
_COMPILED = 1.25  # the count is of the rules; the compiler keeps a third tensor of each MLP's width


class Need(NamedTuple):
    """In bytes, on each device."""

    weights: int
    optimizer: int
    step: int  # gradients, activations and casts, at their peak

    @property
    def total(self) -> int:
        return sum(self)


def _casts_once(job: Job, micro_batches: int) -> bool:
    """Without --remat or --shard, a micro-batch holds all its casts at once anyway. With them, only few are kept."""
    config = job.config
    if not config.remat and not config.shard:
        return micro_batches > 1
    cast_bytes = job.dtype.itemsize * job.size(job.trained) / (job.world.size if config.shard else 1)
    return cast_bytes < 0.03 * device_bytes(job.world.device, config.memory_gb)


def cast_once(job: Job, params: Params, micro_batches: int) -> Params:
    """The trained weights in the compute type, if memory allows. Otherwise each stage casts its own, each time."""
    if not _casts_once(job, micro_batches):
        return params
    exact = grad.exact_names(job.net.stages)
    return {name: weight if name in exact else weight.to(job.dtype) for name, weight in params.items()}


def _pretended_transport(dtype: torch.dtype, shards: int, counter: LiveBytes) -> grad.Transport:
    """What parallel.py's transport allocates, with no other process."""

    def gather(dtype: torch.dtype, weights: Params) -> Callable[[], Params]:
        counter.look_again()
        copied = {name for name, weight in weights.items() if shards > 1 and isinstance(weight, Tensor)}
        whole = {name: w.to(dtype, copy=True) if name in copied else w.to(dtype) for name, w in weights.items()}
        return lambda: whole

    def scatter(grads: Params) -> Callable[[], Params]:
        sizes = {name: whole.numel() for name, whole in grads.items()}
        bucket = torch.empty(sum(sizes.values()), device=_META)  # it is held until the wait
        return lambda: {name: bucket.new_empty(size // shards) for name, size in sizes.items()}

    alone = grad.Transport(partial(gather, dtype), gather_exact=partial(gather, torch.float32))
    return alone._replace(reduce=scatter, sharded=True) if shards > 1 else alone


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
    """Take the gradient of meta weights, whole ones also for `shards`, under a counter that the caller has entered."""

    def any_loss(values: Tensor, batch: Batch) -> tuple[Tensor, int, dict[str, Any]]:
        return values.log_softmax(-1).square().sum(-1) if needs == "logits" else -values, len(values), {}

    objective = grad.Objective("counted", any_loss, needs, is_sum=True)
    plain = [stage._replace(compiled=None) for stage in stages]
    transport = _pretended_transport(dtype, shards, counter)
    return grad.value_and_grad(plain, weights, trained, batches, objective, remat=remat, transport=transport)[2]


def _hardest_batches(job: Job) -> list[Batch]:
    """A micro-batch as full as any can be, with nothing shared. If a step has more, the longest rows' largest too."""
    config, dataset = job.config, job.sets["train"]
    budget = config.micro_tokens or parallel.usual_micro_tokens(job.world.device, job.dtype)
    longest = np.argsort(-dataset.column("tokens"), kind="stable")[: -(-config.batch_size // job.world.size)]
    rows = [pack.Row(data.row(dataset, i).sequences) for i in longest]
    lengths = [len(sequence.ids) for row in rows for sequence in row.sequences]
    length, in_a_step = max(lengths), sum(lengths)
    if hasattr(config, "sample"):  # the rows are prompts, and each will get replies
        length, in_a_step = length + config.sample.max_new_tokens, 2 * budget

    whole_rows, rest = divmod(max(length, min(budget, in_a_step)), length)
    sizes = [length] * whole_rows + [rest] * bool(rest)
    batches = [
        pack.pack([pack.Row([pack.Tokens(np.full(n + 1, i), np.ones(n + 1, bool)) for i, n in enumerate(sizes)])])
    ]
    if in_a_step > budget:
        alone = job._replace(
            world=parallel.World(0, 1, torch.device("cpu")), config=replace(config, micro_tokens=budget)
        )
        dealt = batches if hasattr(config, "sample") else alone.deal(rows)
        batches.append(max(dealt, key=lambda batch: (len(batch["tokens"]), len(batch["run_keys"]))))
    return batches


def need(job: Job, optimizer: Optimizer, batches: list[Batch] | None = None) -> Need:
    """For a step of these micro-batches, or for the hardest that the job can have."""
    config, net, shards = job.config, job.net, job.world.size if job.config.shard else 1
    params = states._placeholders(net, job.trained, torch.float32)
    frozen = states._placeholders(net, net.shapes.keys() - params.keys(), job.dtype)
    batches = [pack.to_device(batch, _META) for batch in batches or _hardest_batches(job)]
    needs = grad.as_objective(job.loss).needs
    casts = cast_once(job, params, len(batches))
    with LiveBytes() as counter:
        options: dict[str, Any] = {"dtype": job.dtype, "needs": needs, "remat": config.remat, "shards": shards}
        count(net.stages, frozen | casts, job.trained, batches, counter, **options)

    def share(tensors: Params) -> int:
        return sum(tensor.nbytes for tensor in tensors.values()) // shards

    peak = int(counter.peak * (_COMPILED if config.compile and not config.remat else 1))
    cast_bytes = share({name: cast for name, cast in casts.items() if cast is not params[name]})
    return Need(share(params) + states._frozen_bytes(job), share(optimizer.init(params)), peak + cast_bytes)
