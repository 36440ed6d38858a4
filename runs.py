"""The run folder: claim it, find where to resume, load and save the state across ranks, and export at the end."""

import json
import math
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

import torch

import ckpt
import export
import parallel
import prepare
import settings
from grad import Params
from job import Job
from optim import Optimizer
from parallel import World
from safeio import UserError, aside, atomic_folder, crc32, lock, read_json, require, say, warn, write_json, write_text


class TrainState(NamedTuple):
    step: int
    params: Params  # the trained ones, in float32; frozen weights stay outside
    opt_state: Params


def name_after(data_file: str) -> str:
    return re.sub(r"[^\w-]", "", Path(data_file).name.partition(".")[0]) or "run"


def first_day(out: Path) -> str:
    """The day on which the run in this folder began, so that a template's date cannot change its data."""
    stored = (
        settings.read_toml(str(out / "config.toml"))
        if ckpt.find(out / "checkpoints") and (out / "config.toml").exists()
        else {}
    )
    return str(stored.get("data", {}).get("date") or date.today())


@contextmanager
def claim(job: Job, world: World) -> Iterator[Job]:
    """Agree on rank 0's folder, make it, and keep any second run out of it."""
    out, identity = parallel.collect(world, (job.out.resolve(), job.identity))[0]
    job = job._replace(out=job.out if job.out.resolve() == out else out)
    require(job.identity == identity, f"rank {world.rank} has another model, other data or other flags than rank 0")
    with ExitStack() as stack:

        def take() -> None:
            _check_folder(job)
            try:
                out.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock(out / ".lock", f"another run is using {job.out}"))
            except OSError as error:
                raise UserError(f"--out: cannot write to {job.out}: {error.strerror}") from error

        parallel.on_leader(world, take)
        require(all(parallel.collect(world, out.is_dir())), f"--out: every machine must see the same folder {out}")
        yield job


def dry_run(job: Job, world: World, config: ckpt.CkptConfig, write: Callable[[], None]) -> None:
    if _holds_run(job.out):
        if job.source.shapes:
            _check_folder(job)
        say(f"{job.out} already holds a run, so the dry run has written nothing.")
    elif world.rank == 0:
        with claim(job, world._replace(size=1)):
            _check_disk(job, config)
            write()
            (job.out / ".lock").unlink()
        say(f"Wrote {job.out / 'config.toml'}; pass it to --config to start this run.")


def _holds_run(out: Path) -> bool:
    return bool(ckpt.find(out / "checkpoints")) or any((out / name).exists() for name in ("metrics.jsonl", "export"))


def _exported_step(out: Path) -> int:
    stamp = out / "export" / export.STAMP
    return read_json(stamp)["step"] if stamp.exists() else 0


def _check_folder(job: Job) -> None:
    """Refuse a folder that holds another run. Nothing is touched."""
    for name in ("export", "adapter"):
        export.check_replaceable(job.out / name)
    stamps = [ckpt.read_info(path) for path in ckpt.find(job.out / "checkpoints").values()]
    stamps += [read_json(job.out / "export" / export.STAMP)] if _exported_step(job.out) else []
    now = json.loads(json.dumps(job.identity))
    for then in (stamp["identity"] for stamp in stamps if stamp):
        lines = [
            f"  {key}: was {then.get(key)}, now {now.get(key)}" for key in then | now if then.get(key) != now.get(key)
        ]
        require(not lines, "\n".join([f"{job.out} holds a different run; choose another --out. What differs:", *lines]))


def write_records(job: Job, config_toml: str, launch: dict[str, Any], statistics: dict[str, Any], preview: int) -> None:
    """config.toml, launch.json, data.json and preview.jsonl. An earlier launch's record is kept inside the new one."""
    config, record = job.out / "config.toml", job.out / "launch.json"
    if config.exists() and not record.exists():  # the user's own file
        shutil.copy(config, job.out / "config.original.toml")
    earlier = read_json(record) if record.exists() and _holds_run(job.out) else {}
    write_json(record, launch | ({"earlier": [*earlier.pop("earlier", []), earlier]} if earlier else {}))
    write_text(config, config_toml)
    write_json(job.out / "data.json", statistics)
    entries = prepare.preview(job.sets["train"], preview)
    write_text(job.out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))


def _check_disk(job: Job, config: ckpt.CkptConfig) -> None:
    saves = sum(job.total_steps // n for n in (config.every_steps, config.every_epochs * job.steps_per_epoch) if n) + 1
    kept = saves if config.keep_top_k in (None, -1) else min(saves, (config.keep_top_k or 0) + 2)
    more = max(kept - len(ckpt.find(job.out / "checkpoints")), 1)
    needed, free = more * job.checkpoint_bytes + 4 * job.count(job.net.shapes), shutil.disk_usage(job.out).free
    if needed > free:
        warn(
            f"checkpoints and export may need {needed / 1e9:.2f} GB, but {job.out} has {free / 1e9:.2f} GB free on its disk; see --ckpt.keep-top-k"
        )


def resume_point(job: Job, world: World) -> tuple[Path | None, dict[str, Any]]:
    """The newest whole checkpoint and its info, if there is one. Damaged ones that are newer are set aside."""
    root = job.out / "checkpoints"
    for path in reversed(parallel.on_leader(world, lambda: list(ckpt.find(root).values()))):
        problems = [
            problem for problem in parallel.collect(world, ckpt.damage(path, world.rank, world.size)) if problem
        ]
        if not problems:
            info = ckpt.read_info(path) or {}
            return path, info | {"metrics": {name: math.nan if x is None else x for name, x in info["metrics"].items()}}
        if world.rank == 0:
            moved = path.replace(tempfile.mkdtemp(prefix=f"damaged_{path.name}_", dir=root))
            warn(f"the checkpoint {path} is damaged: {problems[0]}. It is set aside as {moved.name}.")
    return None, {}


def begin(job: Job, world: World, config: ckpt.CkptConfig, saved: dict[str, Any]) -> bool:
    """Tidy what a kill may have left, and say what will happen. False if there is nothing left to do."""
    exported = _exported_step(job.out)
    if exported >= job.total_steps and saved.get("step", exported) == exported:
        say(f"The run in {job.out} has already finished, at step {exported}. Raise --epochs or --max-steps to go on.")
        return False
    if saved and saved["total_steps"] != job.total_steps:
        say(
            f"The run goes from {saved['total_steps']} steps to {job.total_steps}; the learning rate follows the new schedule from here."
        )
    if saved:
        parallel.on_leader(world, lambda: ckpt.tidy(job.out / "checkpoints", config))
    _check_disk(job, config)
    return True


def load(
    job: Job, world: World, optimizer: Optimizer, dtype: torch.dtype, resume: Path | None
) -> tuple[TrainState, Params]:
    """The state and the frozen weights. Each rank reads only its own rows, and a checkpoint is read in place."""
    params, frozen, trained = {}, {}, set(job.trained)
    for name, shape in job.net.shapes.items():
        require(shape or not world.mesh, f"--shard cannot split the scalar weight {name}")
        rows = parallel.own_rows(world, sum(shape[:1]))
        part = job.net.read(name, rows).to(world.device, torch.float32 if name in trained else dtype, copy=True)
        (params if name in trained else frozen)[name] = parallel.from_rows(world, part, shape)
    state = TrainState(0, params, optimizer.init(params))
    if resume is None:
        return state, frozen
    stored, tensors = ckpt.tensors(resume), _named(state)
    require(stored.keys() == tensors.keys(), f"{resume} was saved with another optimizer; choose another --out")
    for name, tensor in tensors.items():
        part, first = parallel.to_rows(world, tensor) or (tensor, 0)
        ckpt.read_into(part, stored[name], first)
    return state._replace(step=int(resume.name.removeprefix("step_"))), frozen


def _named(state: TrainState) -> Params:
    return {
        f"{part}/{name}": tensor for part in ("params", "opt_state") for name, tensor in getattr(state, part).items()
    }


def save(
    job: Job,
    world: World,
    config: ckpt.CkptConfig,
    files: dict[str, bytes],
    state: TrainState,
    metrics: dict[str, float],
) -> Path:
    """Every rank writes its part aside; rank 0 adds the rest, renames the folder, and only then prunes."""
    path, leader = job.out / "checkpoints" / f"step_{state.step}", world.rank == 0
    parts = {
        name: parallel.to_rows(world, tensor) or (leader and (tensor, 0)) for name, tensor in _named(state).items()
    }
    with atomic_folder(path) if leader else nullcontext():
        parallel.collect(world, "the draft folder is there")
        written = parallel.collect(
            world, ckpt.write(aside(path), world.rank, {name: part for name, part in parts.items() if part})
        )
        if leader:
            for name, content in files.items():
                (aside(path) / name).write_bytes(content)
            written.append({name: crc32(aside(path) / name) for name in files})
            model = {
                "base": job.source.address,
                "needs_base": len(job.trained) < len(job.net.shapes),
                "dtype": job.source.dtype,
            }
            model |= {
                "fingerprint": job.identity["model"],
                "lora_scale": job.identity["--lora.alpha / rank"],
                "shapes": job.net.shapes,
            }
            info = {
                "format_version": ckpt.FORMAT_VERSION,
                "step": state.step,
                "epoch": job.epoch_of(state.step),
                "ends_epoch": state.step % job.steps_per_epoch == 0,
                "total_steps": job.total_steps,
                "metrics": json.loads(json.dumps(metrics), parse_constant=lambda _: None),
                "identity": job.identity,
                "model": model,
                "files": {name: checksum for checksums in written for name, checksum in checksums.items()},
            }
            write_json(aside(path) / "info.json", info)
    if config.metric and ckpt.score(config, metrics) is None:
        warn(
            f"step {state.step} has no finite {config.metric}, so its checkpoint is unranked; it has {', '.join(metrics)}"
        )
    parallel.on_leader(world, lambda: ckpt.tidy(path.parent, config))
    return path


def write_export(job: Job, world: World, config: ckpt.CkptConfig, step: int) -> Path:
    """Rank 0 streams the export from the checkpoint on disk. Under --shard it holds no more than a rank's share."""
    limit = min(ckpt.FILE_BYTES, 2 * job.count(job.net.shapes) // world.size) if world.mesh else ckpt.FILE_BYTES
    folders = job.out / "checkpoints" / f"step_{step}", job.out / "export", job.out / "adapter"
    parallel.on_leader(world, lambda: export.export(*folders, config.export_dtype, job.source, job.net.write, limit))
    return folders[1]


def summarize(job: Job, config: ckpt.CkptConfig, step: int) -> None:
    best, exported = job.out / "checkpoints" / "best", job.out / "export"
    say(f"{'Finished' if step >= job.total_steps else 'Stopped'} at step {step} of {job.total_steps}.")
    if info := ckpt.read_info(best):
        value = info["metrics"].get(ckpt.metric_name(config.metric or ""))
        say(
            f"Best checkpoint: {best} -> step_{info['step']} ({'the newest' if value is None else f'{config.metric} {value:.4f}'})"
        )
    if step < job.total_steps:
        say("Run the same command again to resume.")
    if step and _exported_step(job.out) == step:
        say(f"The model is in {exported}")
        script = Path(__file__).with_name("sample.py")
        command = ["python", "sample.py"] if script.parent == Path.cwd() else [sys.executable, str(script)]
        if job.net.arch:
            say(f"Try it: {shlex.join([*command, '--model', str(exported), '--prompt', 'Why is the sky blue?'])}")
