"""The run folder: claim it, refuse one that holds another run, begin in it, and say what is in it."""

import os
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
import hf
import launch
import parallel
import prepare
import records
import settings
import states
from job import Job
from safeio.atomic import lock, recover, write_json
from safeio.errors import UserError, require
from safeio.terminal import say, warn

_EXPORTS = ("export", "adapter")
_NEW_DATA = (
    "\nIf the files are unchanged, this version of puretune may read some of their rows differently than the one that "
    "began the run. --ckpt.accept-new-data goes on with the rows as they are now."
)


def _has_begun(out: Path) -> bool:
    return bool(ckpt.find(out / "checkpoints")) or (out / "export" / export.STAMP).exists()


def _holds_run(out: Path) -> bool:
    return _has_begun(out) or (out / "metrics.jsonl").exists()


def _differences(then: dict[str, Any], now: dict[str, Any], source: hf.Source) -> dict[str, str]:
    then = {"objective": now["objective"]} | then  # format version 1 names none
    if then.get("model") != now["model"]:  # it may be of version 1's kind, and a dry run has none yet
        now = now | {"model": hf.fingerprint_like(then.get("model", ""), source) if source.shapes else then["model"]}
    return {key: f"was {then.get(key)}, now {now.get(key)}" for key in then | now if then.get(key) != now.get(key)}


def _check_folder(out: Path, identity: dict[str, Any], source: hf.Source, accept_new_data: bool) -> None:
    """Refuse a folder that holds another run, or a file that we would write over. Nothing is touched."""
    records.check(out)
    for name in _EXPORTS:
        export.check_replaceable(out / name)
    for path in ckpt.find(out / "checkpoints").values():
        is_ours = ckpt.is_checkpoint(path) or (out / "launch.json").exists()
        require(is_ours, f"{path} is in the way, and puretune did not write it; choose another --out")

    stamps = [export.read_stamp(out / "export"), *ckpt.infos(out / "checkpoints").values()]
    differences = _differences(stamps[-1]["identity"], identity, source) if stamps[-1] else {}
    is_only_data = all(key.startswith("data (") for key in differences)
    lines = "".join(f"\n  {key}: {change}" for key, change in differences.items())
    if differences and is_only_data and accept_new_data:
        say(f"Going on with new data:{lines}")
    elif differences:
        advice = _NEW_DATA if is_only_data else ""
        raise UserError(f"{out} holds a different run; choose another --out. What differs:{lines}{advice}")


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock(out / ".lock", f"another run is using {out}"))
        except OSError as error:
            raise UserError(f"--out: cannot write to {out}: {error.strerror}") from error
        yield


def keep_base(source: str, out: Path, may_be_opened_again: bool) -> None:
    """Copy a checkpoint that a run starts from to OUT/base, since its own run may prune it or link `best` elsewhere.

    The copy is a Hugging Face folder, so PEFT can put this run's adapter on it. If the user's own code may open
    `source` too, as for a reference, that has to be the same model still.
    """
    named, base = Path(os.path.abspath(os.path.expanduser(source))), out / "base"
    stamp = export.read_stamp(base)
    uses_the_copy = _has_begun(out) and stamp.get("copy_of") == str(named)
    if uses_the_copy:
        say(f"The run began from step {stamp['step']} of {source}, and uses its copy in {base}.")
    if not ckpt.is_checkpoint(named) or (uses_the_copy and not may_be_opened_again):
        return
    checkpoint = hf.open_source(hf.ModelConfig(source))
    notes = {"copy_of": str(named), "source_dtype": checkpoint.dtype, "fingerprint": hf.fingerprint(checkpoint)}
    if stamp.get("fingerprint") == notes["fingerprint"]:
        with _locked(out):
            write_json(base / export.STAMP, stamp | notes)
    elif uses_the_copy:
        raise UserError(f"{source} is another model by now; resume with --model.source {base}")
    elif not _has_begun(out):
        records.check(out)
        export.check_replaceable(base)
        with _locked(out):
            export.copy_exactly(checkpoint, base, notes)


@contextmanager
def claim(job: Job) -> Iterator[Job]:
    """Agree on rank 0's folder, make it, and keep any second run out of it."""
    world = job.world
    out = parallel.collect(world, job.out.resolve())[0]
    if job.out.resolve() != out:
        job = job._replace(config=replace(job.config, out=str(out)))
    alike = all(identity == job.identity for identity in parallel.collect(world, job.identity))
    require(alike, "the processes differ in their model, data or flags")
    with ExitStack() as stack:

        def take() -> None:
            _check_folder(job.out, job.identity, job.source, job.config.ckpt.accept_new_data)
            stack.enter_context(_locked(job.out))
            for name in _EXPORTS:
                recover(out / name)
            records.set_damaged_aside(job.out)

        parallel.on_leader(world, take)
        require(all(parallel.collect(world, out.is_dir())), f"--out: every machine must see the same folder {out}")
        yield job


def _describe(job: Job, statistics: dict[str, Any]) -> None:
    learning, total = job.size(job.trained), job.size(job.net.shapes)
    state_bytes = 16 * learning + job.dtype.itemsize * (total - learning)
    each = state_bytes / 1e9 / (job.world.size if job.config.shard else 1)
    say(f"Model: {learning:,} of {total:,} weights are trained; the training state takes {each:.2f} GB a process")
    say(prepare.describe(statistics))
    say(f"Steps: {job.total_steps:,}, at {job.steps_per_epoch:,} an epoch, on {job.world.device.type}, in {job.out}")


def _check_disk(job: Job) -> None:
    config = job.config.ckpt
    saves = job.total_steps // (config.every_steps or job.steps_per_epoch * (config.every_epochs or 1)) + 1
    most = saves if config.keep_top_k in (None, -1) else min(saves, (config.keep_top_k or 0) + 2)
    to_come = max(most - len(ckpt.find(job.out / "checkpoints")), 1)
    needed = (to_come * job.checkpoint_bytes + 4 * job.size(job.net.shapes)) / 1e9
    free = shutil.disk_usage(job.out).free / 1e9
    if needed > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(job: Job, statistics: dict[str, Any]) -> None:
    _check_disk(job)
    record = launch.record(job.world.size, job.world.device)
    preview = prepare.preview(job.sets["train"], job.config.data.preview)
    records.write(job.out, record, settings.to_toml(job.config), statistics, preview, resumed=_holds_run(job.out))


def dry_run(job: Job) -> None:
    say(settings.to_toml(job.config))
    for entry in prepare.preview(job.sets["train"], job.config.data.preview):
        say(prepare.show(job.tokenizer, entry))
    statistics = prepare.statistics(job.sets)
    _describe(job, statistics)
    if _holds_run(job.out):
        _check_folder(job.out, job.identity, job.source, job.config.ckpt.accept_new_data)
        say(f"{job.out} already holds a run, so the dry run has written nothing.")
    elif job.world.rank == 0:
        had_lock_file = (job.out / ".lock").exists()
        with claim(job._replace(world=job.world._replace(size=1))):
            _write_records(job, statistics)
            if not had_lock_file:
                (job.out / ".lock").unlink()
        say(f"Wrote {records.config_path(job.out)}; pass it to --config to start this run.")


def _exported_step(out: Path) -> int:
    """The step of the export, if that is whole; otherwise 0."""
    for folder in (out / name for name in _EXPORTS):
        problem = export.damage(folder) if (folder / export.STAMP).exists() else None
        if problem:
            warn(f"{folder} is damaged: {problem}. It will be written again from a checkpoint.")
            return 0
    return export.read_stamp(out / "export").get("step", 0)


def _say_changes(path: Path, config: str) -> None:
    before = path.read_text().splitlines() if path.exists() else []
    changed = [line.strip() for line in config.splitlines() if line not in before]
    if before and changed:
        say(f"Changed since the last launch: {'; '.join(changed)}")


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and tidy what a kill may have left. False if there is nothing left to do."""
    out, last = job.out, job.total_steps
    saved = ckpt.read_info(resume) if resume else {}
    exported = parallel.on_leader(job.world, lambda: _exported_step(out))
    if exported >= last and saved.get("step", exported) == exported:
        say(f"{out} has already finished, at step {exported}. Raise --epochs or --max-steps to go on.")
        return False
    has_export = (out / "export" / export.STAMP).exists()
    require(resume or not has_export, f"{out} has an export but no checkpoint to go on from; choose another --out")
    require(saved.get("step", 0) <= last, f"{resume} is already past the last step, {last}")

    statistics = prepare.statistics(job.sets)
    _describe(job, statistics)
    if resume:
        _say_changes(records.config_path(out), settings.to_toml(job.config))
        if saved["total_steps"] != last:
            say(f"The run had {saved['total_steps']} steps; from here the learning rate follows the new schedule.")
    parallel.on_leader(job.world, lambda: _write_records(job, statistics))
    parallel.on_leader(job.world, lambda: ckpt.tidy(out / "checkpoints", job.config.ckpt))
    return True


def export_model(job: Job, step: int) -> Path:
    """Write the export of a run that has come to `step`."""
    return states.write_export(job, step)


def _sample_command(model: Path) -> str:
    here = f"{Path.cwd()}/"
    program = [path.removeprefix(here) for path in (sys.executable, str(Path(__file__).with_name("sample.py")))]
    return shlex.join([*program, "--model", str(model), "--prompt", "Why is the sky blue?"])


def summarize(job: Job, step: int) -> None:
    best, exported, metric = job.out / "checkpoints" / "best", job.out / "export", job.config.ckpt.metric
    ending = "Finished at step {}." if step >= job.total_steps else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {job.total_steps}"))
    info = ckpt.read_info(best)
    if info:
        value = info["metrics"].get(ckpt.metric_name(metric or ""))
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")
    if step and export.read_stamp(exported).get("step") == step:
        say(f"The model is in {exported}")
        if job.net.arch and not job.net.fresh:
            say(f"Try it: {_sample_command(exported)}")
