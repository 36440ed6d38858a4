"""The run folder: claim it, refuse one that holds another run, begin in it, and say what is in it."""

import os
import shutil
import tomllib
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
from _internal.folder import ownership
from _internal.folder.paths import RunFolder
from _internal.plan.values import Archive
from _internal.report import summary
from _internal.report.card import model_card
from _internal.report.curves import read_curves
from _internal.saving import branching, exporting, resuming
from _internal.scores import SCORING, data_key, data_sets, scoring, validation_sets
from data import Dataset
from hooks import Request
from job import Job
from options import Config
from safeio.atomic import recover, write_json
from safeio.errors import UserError, require
from safeio.terminal import say, warn

_NEW_DATA = (
    "\nIf the files are unchanged, this version of puretune may read some of their rows differently than the one that "
    "began the run. --ckpt.accept-new-data goes on with the rows as they are now."
)


def _differences(then: dict[str, Any], now: dict[str, Any], source: hf.Source) -> dict[str, str]:
    """What makes another run. Validation data does not, since no weight depends on it; nor do the rewards."""
    then = {"objective": now["objective"]} | then  # format version 1 names none
    if then.get("model") != now["model"]:  # it may be of version 1's kind, and a dry run has none yet
        now = now | {"model": hf.fingerprint_like(then.get("model", ""), source) if source.shapes else then["model"]}
    may_change = {SCORING, *map(data_key, validation_sets(then | now))}
    changed = [key for key in then | now if then.get(key) != now.get(key) and key not in may_change]
    return {key: f"was {then.get(key)}, now {now.get(key)}" for key in changed}


def _check_folder(archive: Archive) -> None:
    """Refuse a folder that holds another run, or a file that we would write over. Nothing is touched."""
    folder, manifest = archive.folder, archive.manifest
    records.check(folder.root)
    ownership.check_weights(folder)
    stamps = [export.read_stamp(folder.export), *ckpt.infos(folder.checkpoints).values()]
    differences = _differences(stamps[-1]["identity"], manifest.identity, manifest.source) if stamps[-1] else {}
    is_only_data = len(data_sets(differences)) == len(differences)
    lines = "".join(f"\n  {key}: {change}" for key, change in differences.items())
    if differences and is_only_data and archive.config.accept_new_data:
        say(f"Going on with new data:{lines}")
    elif differences:
        advice = _NEW_DATA if is_only_data else ""
        raise UserError(f"{folder.root} holds a different run; choose another --out. What differs:{lines}{advice}")


def keep_base(source: str, out: Path, may_be_opened_again: bool) -> None:
    """Copy a checkpoint that a run starts from to OUT/base, since its own run may prune it or link `best` elsewhere.

    The copy is a Hugging Face folder, so PEFT can put this run's adapter on it. If the user's own code may open
    `source` too, as for a reference, that has to be the same model still.
    """
    named, folder = Path(os.path.abspath(os.path.expanduser(source))), RunFolder(out)
    base, stamp = folder.base, export.read_stamp(folder.base)
    uses_the_copy = ownership.has_weights(folder) and stamp.get("copy_of") == str(named)
    if uses_the_copy:
        say(f"The run began from step {stamp['step']} of {source}, and uses its copy in {base}.")
    if not ckpt.is_checkpoint(named) or (uses_the_copy and not may_be_opened_again):
        return
    checkpoint = hf.open_source(hf.ModelConfig(source))
    notes = {"copy_of": str(named), "source_dtype": checkpoint.dtype, "fingerprint": hf.fingerprint(checkpoint)}
    if stamp.get("fingerprint") == notes["fingerprint"]:
        with folder.locked():
            write_json(base / export.STAMP, stamp | notes)
    elif uses_the_copy:
        raise UserError(f"{source} is another model by now; resume with --model.source {base}")
    elif not ownership.has_weights(folder):
        records.check(out)
        export.check_replaceable(base)
        with folder.locked():
            export.copy_exactly(checkpoint, base, notes)


def _take(archive: Archive, stack: ExitStack) -> None:
    """Lock the folder for as long as the stack lasts, and mend what a kill may have left in it."""
    _check_folder(archive)
    start = branching.start_of(archive.config, archive.folder)
    if start:
        branching.check(
            start, _differences(ckpt.read_info(start)["identity"], archive.manifest.identity, archive.manifest.source)
        )
    stack.enter_context(archive.folder.locked())
    recover(archive.folder.export)
    recover(archive.folder.adapter)
    records.set_damaged_aside(archive.folder.root)


def _check_export(config: ckpt.CkptConfig) -> None:
    advice = "give --data.val, --data.val-fraction or --ckpt.metric train:loss"
    require(config.export == "last" or config.metric, f"--ckpt.export best has nothing to rank by; {advice}")


@contextmanager
def claim(job: Job) -> Iterator[Job]:
    """Agree on rank 0's folder, make it, and keep any second run out of it."""
    world = job.world
    _check_export(job.config.ckpt)
    out = parallel.collect(world, job.out.resolve())[0]
    if job.out.resolve() != out:
        job = job._replace(config=replace(job.config, out=str(out)))
    alike = all(identity == job.identity for identity in parallel.collect(world, job.identity))
    require(alike, "the processes differ in their model, data or flags")
    with ExitStack() as stack:
        parallel.on_leader(world, lambda: _take(job.archive, stack))
        parallel.on_leader(world, lambda: branching.copy_checkpoint(job.archive))
        require(all(parallel.collect(world, out.is_dir())), f"--out: every machine must see the same folder {out}")
        yield job


def _describe(archive: Archive, statistics: dict[str, Any]) -> None:
    program, (steps, per_epoch, *_) = archive.manifest.program, archive.schedule
    say(f"Model: {program.size(program.trained):,} of {program.size(program.net.shapes):,} weights are trained")
    say(prepare.describe(statistics))
    say(f"Steps: {steps:,}, at {per_epoch:,} an epoch, on {archive.world.device.type}, in {archive.folder.root}")


def _check_disk(archive: Archive) -> None:
    _, folder, config, schedule, manifest = archive
    counted = min(schedule.total_steps, 100_000)  # the rest of a longer run is taken to go on alike
    saves = sum(Request.SAVE in schedule.due(step + 1) for step in range(counted))
    saves = max(saves * schedule.total_steps // counted, 1)
    most = saves if config.keep_top_k in (None, -1) else min(saves, (config.keep_top_k or 0) + 2)
    to_come = max(most - len(ckpt.find(folder.checkpoints)), 1)
    needed = (to_come * manifest.checkpoint_bytes + 4 * manifest.program.size(manifest.program.net.shapes)) / 1e9
    free = shutil.disk_usage(folder.root).free / 1e9
    if needed > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(
    archive: Archive, config: Config, rows: Dataset, statistics: dict[str, Any], change: dict[str, Any] | None = None
) -> None:
    """`change` is that of the validation sets or the scoring, if a resume brings one."""
    _check_disk(archive)
    record = launch.record(archive.world.size, archive.world.device) | ({"validation_change": change} if change else {})
    preview, resumed = prepare.preview(rows, config.data.preview), ownership.has_trained(archive.folder)
    records.write(archive.folder.root, record, settings.to_toml(config), statistics, preview, resumed)


def dry_run(job: Job) -> None:
    config, archive, folder = job.config, job.archive, job.folder
    say(settings.to_toml(config))
    for entry in prepare.preview(job.sets["train"], config.data.preview):
        say(prepare.show(job.tokenizer, entry))
    statistics = prepare.statistics(job.sets)
    _describe(archive, statistics)
    if ownership.has_trained(folder):
        _check_folder(archive)
        say(f"{job.out} already holds a run, so the dry run has written nothing.")
    elif job.world.rank == 0:
        _check_export(config.ckpt)
        had_lock_file = folder.lock_file.exists()
        with ExitStack() as stack:
            _take(archive, stack)
            _write_records(archive, config, job.sets["train"], statistics)
            if not had_lock_file:
                folder.lock_file.unlink()
        say(f"Wrote {records.config_path(job.out)}; pass it to --config to start this run.")


def _changed_options(folder: RunFolder, config: Config) -> list[str]:
    """Each that differs from the last launch that trained. A config that an earlier release wrote lacks newer ones."""

    def flags(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            flag = prefix + key.replace("_", "-")
            yield from flags(value, f"{flag}.") if isinstance(value, dict) and prefix == "--" else [(flag, value)]

    was = dict(flags(exporting.trained_options(folder) or {}, "--"))
    now = dict(flags(tomllib.loads(settings.to_toml(config)), "--"))
    compared = [flag for flag in now if flag in was or (was and flag.startswith("--custom."))]
    changed = [flag for flag in compared if was.get(flag) != now[flag] and flag not in ("--format-version", "--out")]
    return [f"{flag} was {was.get(flag)}, and is now {now[flag]}" for flag in changed]


def _validation_change(archive: Archive, saved: dict[str, Any]) -> dict[str, Any] | None:
    identity, options = archive.manifest.identity, exporting.trained_options(archive.folder)
    former = scoring(options, archive.manifest.program.objective.scoring) if options else identity.get(SCORING, {})
    return resuming.validation_change(saved, identity, former) if saved else None


def _export(archive: Archive, config: Config, last: int) -> Path:
    folder = archive.folder

    def choose_and_describe() -> tuple[int, str]:
        step = exporting.chosen_step(folder, archive.config, last)
        # A launch that only exports again may give other options than those that the model was trained with.
        options = exporting.trained_options(folder) or tomllib.loads(settings.to_toml(config))
        curves = read_curves(folder, archive.config, archive.manifest.program.objective)
        return step, model_card(archive, options, curves, ckpt.read_info(folder.checkpoint(step)), last)

    step, card = parallel.on_leader(archive.world, choose_and_describe)
    notes = {"run_step": last, "chosen_as": archive.config.export, "dtype": exporting.export_dtype(archive)}
    return exporting.write_export(archive, step, {"README.md": card.encode()}, notes)


def _finish_again(archive: Archive, config: Config, step: int, saved: dict[str, Any]) -> None:
    """A finished run trains nothing, but it exports again if the options ask for another export."""
    world, folder = archive.world, archive.folder
    say(f"{folder.root} has already finished, at step {step}. Raise --epochs or --max-steps to go on.")
    if change := parallel.on_leader(world, lambda: _validation_change(archive, saved)):
        say(f"{resuming.describe(change)} To score the model anew without training, use evaluate.py.")
    changed = parallel.on_leader(world, lambda: _changed_options(folder, config))
    if lines := "".join(f"\n  {line}" for line in changed if not line.startswith("--ckpt.")):
        warn(f"nothing was trained, though these options differ. Another --out starts a new run with them.{lines}")
    if parallel.on_leader(world, lambda: exporting.is_outdated(archive, step, has_checkpoint=bool(saved))):
        say("The export options have changed, so it is exported again.")
        _export(archive, config, step)
        parallel.on_leader(world, lambda: exporting.record_options(folder, archive.config))
    parallel.on_leader(world, lambda: summary.say_export(archive, step))


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and tidy what a kill may have left. False if there is nothing left to do."""
    config, archive, folder, last = job.config, job.archive, job.folder, job.total_steps
    saved = ckpt.read_info(resume) if resume else {}
    exported = parallel.on_leader(job.world, lambda: exporting.exported_step(folder))
    if exported >= last and saved.get("step", exported) == exported:
        _finish_again(archive, config, exported, saved)
        return False
    has_export = (folder.export / export.STAMP).exists()
    require(resume or not has_export, f"{job.out} has an export but no checkpoint to go on from; choose another --out")
    require(saved.get("step", 0) <= last, f"{resume} is already past the last step, {last}")

    statistics = prepare.statistics(job.sets)
    _describe(archive, statistics)
    if resume:
        if changed := _changed_options(folder, config):
            say(f"Changed since the last launch: {'; '.join(changed)}")
        if saved["total_steps"] != last:
            say(f"The run had {saved['total_steps']} steps; from here the learning rate follows the new schedule.")
    change = parallel.on_leader(job.world, lambda: _validation_change(archive, saved))
    parallel.on_leader(job.world, lambda: _write_records(archive, config, job.sets["train"], statistics, change))
    if resume and change:
        parallel.on_leader(job.world, lambda: resuming.adopt(resume, config.ckpt, change))
    parallel.on_leader(job.world, lambda: ckpt.tidy(folder.checkpoints, config.ckpt))
    return True


def export_model(job: Job, step: int) -> Path:
    """Write the export of a run that has come to `step`, with its model card."""
    return _export(job.archive, job.config, step)


def summarize(job: Job, step: int) -> None:
    parallel.on_leader(job.world, lambda: summary.say_all(job.archive, step))
