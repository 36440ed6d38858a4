"""The run folder: claim it, refuse one that holds another run, record the launch, and say what is in it."""

import json
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ckpt
import export
import launch
import parallel
import prepare
import settings
from job import Job
from safeio.atomic import lock, write_json, write_text
from safeio.errors import UserError, require
from safeio.terminal import say, warn
from safeio.text import read_json


def _holds_run(out: Path) -> bool:
    return bool(ckpt.find(out / "checkpoints")) or any((out / name).exists() for name in ("metrics.jsonl", "export"))


def _exported(out: Path) -> dict[str, Any]:
    stamp = out / "export" / export.STAMP
    return read_json(stamp) if stamp.exists() else {"step": 0}


def _check_folder(job: Job) -> None:
    """Refuse a folder that holds another run. Nothing is touched."""
    for name in ("export", "adapter"):
        export.check_replaceable(job.out / name)
    for stamp in [*map(ckpt.read_info, ckpt.find(job.out / "checkpoints").values()), _exported(job.out)]:
        now, then = job.identity, stamp.get("identity", job.identity)
        lines = [f"\n  {k}: was {then.get(k)}, now {now.get(k)}" for k in then | now if then.get(k) != now.get(k)]
        require(not lines, f"{job.out} holds a different run; choose another --out. What differs:{''.join(lines)}")


@contextmanager
def claim(job: Job) -> Iterator[Job]:
    """Agree on rank 0's folder, make it, and keep any second run out of it."""
    world = job.world
    out = parallel.collect(world, job.out.resolve())[0]
    job = job if job.out.resolve() == out else job._replace(config=replace(job.config, out=str(out)))
    alike = all(identity == job.identity for identity in parallel.collect(world, job.identity))
    require(alike, "the processes differ in their model, data or flags")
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


def _describe(job: Job) -> dict[str, Any]:
    trained, total, statistics = job.size(job.trained), job.size(job.net.shapes), prepare.statistics(job.sets)
    state = (16 * trained + job.dtype.itemsize * (total - trained)) / (job.world.size if job.config.shard else 1)
    say(f"Model: {trained:,} of {total:,} weights are trained; the training state takes {state / 1e9:.2f} GB a process")
    for name, counts in statistics.items():
        rows = "{kept:,} of {rows:,} rows ({truncated:,} cut), {tokens:,} tokens, {targets:,} targets".format(**counts)
        say(f"Data, {name}: {rows}{', cached' if counts['cached'] else ''}")
    say(f"Steps: {job.total_steps:,}, at {job.steps_per_epoch:,} an epoch, on {job.world.device.type}, in {job.out}")
    return statistics


def _check_disk(job: Job) -> None:
    config, free = job.config.ckpt, shutil.disk_usage(job.out).free / 1e9
    saves = job.total_steps // (config.every_steps or job.steps_per_epoch * (config.every_epochs or 1)) + 1
    most = saves if config.keep_top_k in (None, -1) else min(saves, (config.keep_top_k or 0) + 2)
    to_come = max(most - len(ckpt.find(job.out / "checkpoints")), 1)
    if (needed := (to_come * job.checkpoint_bytes + 4 * job.size(job.net.shapes)) / 1e9) > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(job: Job, statistics: dict[str, Any]) -> None:
    """config.toml, launch.json, data.json and preview.jsonl. Earlier launches' records are kept inside the new one."""
    _check_disk(job)
    config, path = job.out / "config.toml", job.out / "launch.json"
    record = launch.record(job.world.size, job.world.device)
    if config.exists() and not path.exists():  # the user's own file
        shutil.copy(config, job.out / "config.original.toml")
    if path.exists() and _holds_run(job.out):
        earlier = read_json(path)
        record["earlier"] = [*earlier.pop("earlier", []), earlier]
    write_json(path, record)
    write_text(config, settings.to_toml(job.config))
    write_json(job.out / "data.json", statistics)
    entries = prepare.preview(job.sets["train"], job.config.data.preview)
    write_text(job.out / "preview.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries))


def dry_run(job: Job) -> None:
    say(settings.to_toml(job.config))
    for entry in prepare.preview(job.sets["train"], job.config.data.preview):
        say(prepare.show(job.tokenizer, entry))
    statistics = _describe(job)
    if _holds_run(job.out):
        if job.source.shapes:
            _check_folder(job)
        say(f"{job.out} already holds a run, so the dry run has written nothing.")
    elif job.world.rank == 0:
        with claim(job._replace(world=job.world._replace(size=1))):
            _write_records(job, statistics)
            (job.out / ".lock").unlink()
        say(f"Wrote {job.out / 'config.toml'}; pass it to --config to start this run.")


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and tidy what a kill may have left. False if there is nothing left to do."""
    saved, exported = ckpt.read_info(resume) if resume else {}, _exported(job.out)["step"]
    if exported >= job.total_steps and saved.get("step", exported) == exported:
        say(f"{job.out} has already finished, at step {exported}. Raise --epochs or --max-steps to go on.")
        return False
    require(resume or not exported, f"{job.out} has an export but no checkpoint to go on from; choose another --out")
    require(saved.get("step", 0) <= job.total_steps, f"{resume} is already past the last step, {job.total_steps}")
    statistics = _describe(job)
    if resume and (job.out / "config.toml").exists():
        before = (job.out / "config.toml").read_text().splitlines()
        changed = [line.strip() for line in settings.to_toml(job.config).splitlines() if line not in before]
        if changed:
            say(f"Changed since the last launch: {'; '.join(changed)}")
    if resume and saved["total_steps"] != job.total_steps:
        say(f"The run had {saved['total_steps']} steps; from here the learning rate follows the new schedule.")
    parallel.on_leader(job.world, lambda: _write_records(job, statistics))
    if resume:
        parallel.on_leader(job.world, lambda: ckpt.tidy(resume.parent, job.config.ckpt))
    return True


def summarize(job: Job, step: int) -> None:
    best, exported, metric = job.out / "checkpoints" / "best", job.out / "export", job.config.ckpt.metric
    ending = "Finished at step {}." if step >= job.total_steps else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {job.total_steps}"))
    if info := ckpt.read_info(best):
        value = info["metrics"].get(ckpt.metric_name(metric or ""))
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")
    if step and _exported(job.out)["step"] == step:
        say(f"The model is in {exported}")
        script = Path(__file__).with_name("sample.py")
        command = [sys.executable.removeprefix(f"{Path.cwd()}/"), str(script).removeprefix(f"{Path.cwd()}/")]
        if job.net.arch:
            say(f"Try it: {shlex.join([*command, '--model', str(exported), '--prompt', 'Why is the sky blue?'])}")
