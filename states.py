"""The training state: its first values, and its way to and from a checkpoint. _internal/saving/ does the saving."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ckpt
import hf
import parallel
from _internal.quantized import four_bits
from _internal.saving import exporting, resuming, writing
from _internal.saving.writing import not_finite as not_finite
from _internal.saving.writing import own_parts as own_parts
from _internal.saving.writing import rescore as rescore
from grad import Params, exact_names
from job import Job
from optim import Optimizer
from parallel import World
from safeio.errors import require


class TrainState(NamedTuple):
    step: int
    params: Params  # the trained ones, in float32; frozen weights stay outside
    opt_state: Params


def load_weights(net: hf.Model, names: Iterable[str], world: World, dtype: torch.dtype) -> Params:
    """The first values of some of a model's weights. Under --shard, a rank reads only its own rows.

    One in four bits stays packed, and whole on every rank, until a `Transport` gathers it.
    """
    weights: dict[str, Any] = {}
    exact = exact_names(net.stages)  # a reference must have them as the model that is trained does
    for name in names:
        if name in net.packed:
            weights[name] = four_bits.load(net.packed[name], world.device)
            continue
        shape = net.shapes[name]
        require(shape or not world.mesh, f"--shard cannot split the scalar weight {name}")
        part = net.read(name, parallel.own_rows(world, ckpt.row_count(shape)))
        its_dtype = torch.float32 if name in exact else dtype
        part = part.to(world.device, its_dtype, copy=not net.arch)  # a user's `read` may hand out its own tensor
        weights[name] = parallel.from_rows(world, part, shape)
    return weights


def load(job: Job, optimizer: Optimizer, resume: Path | None) -> tuple[TrainState, Params, dict[str, float]]:
    """The state, the frozen weights, and the last step's metrics. A checkpoint is read in place."""
    params = load_weights(job.net, job.trained, job.world, torch.float32)
    frozen = load_weights(job.net, [name for name in job.net.shapes if name not in params], job.world, job.dtype)
    state = TrainState(0, params, optimizer.init(params))
    if resume is None:
        return state, frozen, {}
    info, stored, tensors = ckpt.read_info(resume), ckpt.tensors(resume), writing.named(state)
    has_the_weights = {name for name in stored if name.startswith("params/")} == {f"params/{n}" for n in params}
    require(has_the_weights, f"{resume} was saved by a model that trains other weights; choose another --out")
    require(stored.keys() == tensors.keys(), f"{resume} was saved with another optimizer; choose another --out")
    for name, tensor in tensors.items():
        part, first = parallel.to_rows(job.world, tensor) or (tensor, 0)
        ckpt.read_into(part, stored[name], first)
    metrics = {name: math.nan if value is None else value for name, value in info["metrics"].items()}
    return state._replace(step=info["step"]), frozen, metrics


def latest(job: Job) -> Path | None:
    """The newest whole checkpoint. Damaged ones that are newer are set aside."""
    return resuming.latest(job.world, job.folder.checkpoints)


def save(job: Job, state: TrainState, metrics: dict[str, float]) -> Path:
    """Write a checkpoint now, and prune the others. All ranks call this together."""
    return writing.write_checkpoint(job.archive, state.step, own_parts(job.world, state), metrics)


def complete(job: Job, step: int, metrics: dict[str, float], draft: Path, checksums: dict[str, int]) -> None:
    """Add the model's small files and info.json to a folder in which all ranks have written their tensors."""
    writing.complete(job.archive, step, metrics, draft, checksums)


def write_export(job: Job, step: int, more_files: Mapping[str, bytes] = {}, notes: Mapping[str, Any] = {}) -> Path:
    """Export the checkpoint of a step. All ranks call this together."""
    return exporting.write_export(job.archive, step, more_files, notes)
