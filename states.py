"""The training state, and its way to and from a checkpoint, on any number of ranks."""

import math
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import ckpt
import export
import parallel
from grad import Params
from job import Job, has_chats
from optim import Optimizer
from safeio.atomic import aside, atomic_folder, crc32, write_json
from safeio.errors import require
from safeio.terminal import warn


class TrainState(NamedTuple):
    step: int
    params: Params  # the trained ones, in float32; frozen weights stay outside
    opt_state: Params


def _named(state: TrainState) -> Params:
    return {f"{part}/{name}": x for part in ("params", "opt_state") for name, x in getattr(state, part).items()}


def latest(job: Job) -> Path | None:
    """The newest whole checkpoint. Damaged ones that are newer are set aside."""
    world, root = job.world, job.out / "checkpoints"
    for path in reversed(parallel.on_leader(world, lambda: list(ckpt.find(root).values()))):
        if not (
            problem := next(filter(None, parallel.collect(world, ckpt.damage(path, world.rank, world.size))), None)
        ):
            return path
        if world.rank == 0:
            moved = path.replace(tempfile.mkdtemp(prefix=f"damaged_{path.name}_", dir=root))
            warn(f"the checkpoint {path} is damaged: {problem}. It is set aside as {moved.name}.")
    return None


def load(job: Job, optimizer: Optimizer, resume: Path | None) -> tuple[TrainState, Params, dict[str, float]]:
    """The state, the frozen weights, and the last step's metrics. A rank reads only its own rows, and in place."""
    world, trained, params, frozen = job.world, set(job.trained), Params(), Params()
    for name, shape in job.net.shapes.items():
        require(shape or not world.mesh, f"--shard cannot split the scalar weight {name}")
        part = job.net.read(name, parallel.own_rows(world, sum(shape[:1])))
        part = part.to(world.device, torch.float32 if name in trained else job.dtype, copy=not job.net.arch)
        (params if name in trained else frozen)[name] = parallel.from_rows(world, part, shape)
    state = TrainState(0, params, optimizer.init(params))
    if resume is None:
        return state, frozen, {}
    info, stored, tensors = ckpt.read_info(resume), ckpt.tensors(resume), _named(state)
    require(stored.keys() == tensors.keys(), f"{resume} was saved with another optimizer; choose another --out")
    for name, tensor in tensors.items():
        part, first = parallel.to_rows(world, tensor) or (tensor, 0)
        ckpt.read_into(part, stored[name], first)
    metrics = {name: math.nan if value is None else value for name, value in info["metrics"].items()}
    return state._replace(step=info["step"]), frozen, metrics


def _write_the_rest(job: Job, step: int, metrics: dict[str, float], folder: Path, checksums: dict[str, int]) -> None:
    """The config and tokenizer, which make a checkpoint a model of its own, and info.json."""
    # A base model that sees only plain text stays without a template.
    templated = job.source.template or job.config.data.template or job.config.data.train_on == "all" or has_chats(job)
    files = export.small_files(job.source, job.tokenizer.template if templated else None, job.tokenizer.stops)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    info = {
        "format_version": ckpt.FORMAT_VERSION,
        "step": step,
        "epoch": job.epoch_of(step),
        "ends_epoch": step % job.steps_per_epoch == 0,
        "total_steps": job.total_steps,
        "metrics": {name: value if math.isfinite(value) else None for name, value in metrics.items()},
        "identity": job.identity,
        "base": job.source.address if len(job.trained) < len(job.net.shapes) else None,
        "dtype": job.source.dtype,
        "lora_scale": job.config.lora.scale,
        "shapes": job.net.shapes,
        "files": checksums | {name: crc32(folder / name) for name in files},
    }
    write_json(folder / "info.json", info)


def save(job: Job, state: TrainState, metrics: dict[str, float]) -> Path:
    """Every rank writes its part aside; rank 0 adds the rest, renames the folder, and only then prunes."""
    world, config, path = job.world, job.config.ckpt, job.out / "checkpoints" / f"step_{state.step}"
    wholes = {name: (tensor, 0) for name, tensor in _named(state).items() if world.rank == 0}
    parts = wholes | {name: part for name, x in _named(state).items() if (part := parallel.to_rows(world, x))}
    with atomic_folder(path) if world.rank == 0 else nullcontext():
        parallel.collect(world, "the draft folder is there")
        written = parallel.collect(world, ckpt.write(aside(path), world.rank, parts))
        if world.rank == 0:
            _write_the_rest(
                job, state.step, metrics, aside(path), {k: v for files in written for k, v in files.items()}
            )
    was_measured = any(name.startswith(f"{(config.metric or '').partition(':')[0]}/") for name in metrics)
    if was_measured and ckpt.score(config, metrics) is None:
        warn(f"step {state.step} has no finite {config.metric}, so its checkpoint is unranked")
    parallel.on_leader(world, lambda: ckpt.tidy(path.parent, config))
    return path


def write_export(job: Job, step: int) -> Path:
    """Rank 0 streams the export from the checkpoint on disk. Under --shard it holds no more than a rank's share."""
    share = 2 * job.size(job.net.shapes) // job.world.size if job.world.mesh else ckpt.FILE_BYTES
    base = job.source._replace(read=job.net.read)  # frozen weights, under the names that the model gives them
    folders = job.out / "checkpoints" / f"step_{step}", job.out / "export", job.out / "adapter"
    write = partial(export.export, base=base, write=job.net.write, file_bytes=min(share, ckpt.FILE_BYTES))
    parallel.on_leader(job.world, lambda: write(*folders, job.config.ckpt.export_dtype))
    return folders[1]
