"""One checkpoint, written by all ranks together."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor

import ckpt
import parallel
from _internal.plan.values import Archive
from parallel import World
from safeio.atomic import aside, atomic_folder, crc32
from safeio.errors import NotFiniteError
from safeio.terminal import warn

State = Any  # a `states.TrainState`. That file offers these functions to users, so it cannot be imported here.
Parts = dict[str, tuple[Tensor, int]]  # as `ckpt.write` takes them: some rows of each tensor, and the first's index


def named(state: State) -> dict[str, Tensor]:
    weights = {f"params/{name}": tensor for name, tensor in state.params.items()}
    return weights | {f"opt_state/{name}": tensor for name, tensor in state.opt_state.items()}


def own_parts(world: World, state: State) -> Parts:
    """What this rank writes: its rows of the first copy of a sharded tensor, and on rank 0 all the others."""
    parts = {}
    for name, tensor in named(state).items():
        rows = parallel.to_rows(world, tensor)
        if world.rank < (world.shards if rows else 1):
            parts[name] = rows or (tensor, 0)
    return parts


def not_finite(parts: Parts) -> list[str]:
    return [name for name, (part, _) in parts.items() if part.is_floating_point() and not ckpt.is_finite(part)]


def complete(archive: Archive, step: int, metrics: dict[str, float], draft: Path, checksums: dict[str, int]) -> None:
    """Add the model's small files and info.json to a folder in which all ranks have written their tensors."""
    schedule, files = archive.schedule, archive.manifest.model_files()
    for name, content in files.items():
        (draft / name).write_bytes(content)
    info = {
        "step": step,
        "epoch": schedule.epoch_of(step),
        "ends_epoch": step % schedule.steps_per_epoch == 0,
        "total_steps": schedule.total_steps,
        "metrics": metrics,
        **archive.manifest.facts(),
        "files": checksums | {name: crc32(draft / name) for name in files},
    }
    ckpt.write_info(draft, info)


def _rank_and_prune(world: World, path: Path, config: ckpt.CkptConfig, metrics: dict[str, float]) -> None:
    split = (config.metric or "").partition(":")[0]
    was_measured = any(name.startswith(f"{split}/") for name in metrics)
    if was_measured and ckpt.score(config, metrics) is None:
        warn(f"{path.name} has no finite {config.metric}, so that checkpoint is unranked")
    parallel.on_leader(world, lambda: ckpt.tidy(path.parent, config))


def write_checkpoint(archive: Archive, step: int, parts: Parts, metrics: dict[str, float]) -> Path:
    """Every rank writes its part aside; rank 0 adds the rest, renames the folder, and only then prunes."""
    world, path = archive.world, archive.folder.checkpoint(step)
    spoiled = parallel.join(world, not_finite(parts))
    if spoiled:
        raise NotFiniteError(
            f"step {step} is not saved: {len(spoiled)} tensor(s) are not finite, such as {spoiled[0]}. "
            f"Check --optim.lr, --optim.eps and your hooks. {ckpt.what_is_safe(path.parent)}"
        )
    with atomic_folder(path) if world.rank == 0 else nullcontext():
        parallel.collect(world, "the draft folder is there")
        checksums = dict(parallel.join(world, ckpt.write(aside(path), world.rank, parts).items()))
        if world.rank == 0:
            complete(archive, step, metrics, aside(path), checksums)
    _rank_and_prune(world, path, archive.config, metrics)
    return path


def rescore(world: World, path: Path, config: ckpt.CkptConfig, metrics: dict[str, float]) -> None:
    """Give a checkpoint the metrics of a validation that came after its save."""
    parallel.on_leader(world, lambda: ckpt.write_info(path, ckpt.read_info(path) | {"metrics": metrics}))
    _rank_and_prune(world, path, config, metrics)
