"""The run folder: claim it, refuse one that holds another run, begin in it, and say what is in it."""

import os
import shutil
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
from job import Job
from report import _exporting, _revalidating, _summary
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
    """What makes another run. Validation data does not, since no weight depends on it."""
    then = {"objective": now["objective"]} | then  # format version 1 names none
    if then.get("model") != now["model"]:  # it may be of version 1's kind, and a dry run has none yet
        now = now | {"model": hf.fingerprint_like(then.get("model", ""), source) if source.shapes else then["model"]}
    held_out = {f"data ({name})" for name in ckpt._validation_sets(then | now)}
    changed = [key for key in then | now if then.get(key) != now.get(key) and key not in held_out]
    return {key: f"was {then.get(key)}, now {now.get(key)}" for key in changed}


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


def _check_source(config: hf.ModelConfig) -> None:
    """A checkpoint is merged before a run starts from it, and rounding that would undo most of its adapters."""
    identity = ckpt.read_info(Path(config.source).expanduser()).get("identity", {})
    require(
        not (config.quantize and identity.get("--model.quantize")),
        f"{config.source} was trained over 4-bit weights. To go on in 4 bits, give its adapter to --lora.adapter: "
        "the run's adapter/ folder, or the one that export.py writes for this checkpoint.",
    )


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
    _exporting.check(job.config.ckpt)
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
    say(f"Model: {learning:,} of {total:,} weights are trained")
    say(prepare.describe(statistics))
    say(f"Steps: {job.total_steps:,}, at {job.steps_per_epoch:,} an epoch, on {job.world.device.type}, in {job.out}")


def _is_saved(job: Job, step: int) -> bool:
    config, val = job.config.ckpt, job.config.val
    is_candidate = config.export == "best" and job.is_due(step, val.every_steps, val.every_epochs)
    return is_candidate or job.is_due(step, config.every_steps, config.every_epochs)


def _check_disk(job: Job) -> None:
    config = job.config.ckpt
    counted = min(job.total_steps, 100_000)  # the rest of a longer run is taken to go on alike
    saves = max(sum(_is_saved(job, step + 1) for step in range(counted)) * job.total_steps // counted, 1)
    most = saves if config.keep_top_k in (None, -1) else min(saves, (config.keep_top_k or 0) + 2)
    to_come = max(most - len(ckpt.find(job.out / "checkpoints")), 1)
    needed = (to_come * job.checkpoint_bytes + 4 * job.size(job.net.shapes)) / 1e9
    free = shutil.disk_usage(job.out).free / 1e9
    if needed > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(job: Job, statistics: dict[str, Any], validation_change: dict[str, Any] | None = None) -> None:
    _check_disk(job)
    record = launch.record(job.world.size, job.world.device)
    if validation_change:
        record["validation_change"] = validation_change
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
    """The step at which the run wrote its export, if that is whole; otherwise 0."""
    for folder in (out / name for name in _EXPORTS):
        problem = export.damage(folder) if (folder / export.STAMP).exists() else None
        if problem:
            warn(f"{folder} is damaged: {problem}. It will be written again from a checkpoint.")
            return 0
    return _exporting.run_step(export.read_stamp(out / "export"))


def _say_changes(path: Path, config: str) -> None:
    before = path.read_text().splitlines() if path.exists() else []
    changed = [line.strip() for line in config.splitlines() if line not in before]
    if before and changed:
        say(f"Changed since the last launch: {'; '.join(changed)}")


def _finish_again(job: Job, step: int, saved: dict[str, Any]) -> None:
    """A finished run trains nothing, but it exports again if the options ask for another export."""
    say(f"{job.out} has already finished, at step {step}. Raise --epochs or --max-steps to go on.")
    if saved and _revalidating.change(saved, job.identity):
        say("The validation sets have changed. To score the model on them without training, use evaluate.py.")
    if parallel.on_leader(job.world, lambda: _exporting.is_outdated(job, step, has_checkpoint=bool(saved))):
        say("The export options have changed, so it is exported again.")
        export_model(job, step)
        parallel.on_leader(job.world, lambda: records._note_export(job.out, job.config.ckpt))
    parallel.on_leader(job.world, lambda: _summary.say_export(job, step))


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and tidy what a kill may have left. False if there is nothing left to do."""
    out, last = job.out, job.total_steps
    saved = ckpt.read_info(resume) if resume else {}
    exported = parallel.on_leader(job.world, lambda: _exported_step(out))
    if exported >= last and saved.get("step", exported) == exported:
        _finish_again(job, exported, saved)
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
    change = _revalidating.change(saved, job.identity) if resume else None
    parallel.on_leader(job.world, lambda: _write_records(job, statistics, change))
    if resume and change:
        parallel.on_leader(job.world, lambda: _revalidating.adopt(resume, job.config.ckpt, change))
    parallel.on_leader(job.world, lambda: ckpt.tidy(out / "checkpoints", job.config.ckpt))
    return True


def export_model(job: Job, step: int) -> Path:
    """Write the export of a run that has come to `step`."""
    return _exporting.write(job, step)


def summarize(job: Job, step: int) -> None:
    parallel.on_leader(job.world, lambda: _summary.say_all(job, step))
