"""Before the first step: say what will happen, and record it. A dry run ends here, and so does a finished run."""

import shutil
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ckpt
import parallel
from puretune import launch, prepare, records
from hooks import Request
from puretune.folder import MANIFEST, config_path, has_trained
from puretune.job import Job
from puretune.options.parsing import to_toml
from puretune.runs import checkpoints, exporting, opening, reranking, summary
from safeio import require, say, warn


def _describe(job: Job, statistics: dict[str, Any]) -> None:
    steps, per_epoch, *_ = job.schedule
    say(f"Model: {job.size(job.trained):,} of {job.size(job.net.shapes):,} weights are trained")
    say(prepare.describe(statistics))
    say(f"Steps: {steps:,}, at {per_epoch:,} an epoch, on {job.world.device.type}, in {job.folder.root}")


def _check_disk(job: Job) -> None:
    schedule, keep = job.schedule, job.config.ckpt.keep_top_k
    counted = min(schedule.total_steps, 100_000)  # the rest of a longer run saves as often
    saves = sum(Request.SAVE in schedule.due(step + 1) for step in range(counted))
    saves = max(saves * schedule.total_steps // counted, 1)
    most = saves if keep is None or keep == -1 else min(saves, keep + 2)
    to_come = max(most - len(ckpt.find(job.folder.checkpoints)), 1)
    needed = (to_come * checkpoints.size_in_bytes(job) + 4 * job.size(job.net.shapes)) / 1e9
    free = shutil.disk_usage(job.folder.root).free / 1e9
    if needed > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(job: Job, statistics: dict[str, Any], change: reranking.Change | None = None) -> None:
    _check_disk(job)
    record = launch.record(job.world.size, job.world.device) | ({"validation_change": change} if change else {})
    preview = prepare.preview(job.sets["train"], job.config.data.preview)
    records.write(job.folder, record, to_toml(job.config), statistics, preview)


def dry_run(job: Job) -> None:
    folder = job.folder
    say(to_toml(job.config))
    for entry in prepare.preview(job.sets["train"], job.config.data.preview):
        say(prepare.show(job.tokenizer, entry))
    statistics = prepare.statistics(job.sets)
    _describe(job, statistics)
    if has_trained(folder):
        opening.check_folder(job)
        say(f"{folder.root} already holds a run, so the dry run has written nothing.")
    elif job.world.rank == 0:
        had_lock_file = folder.lock_file.exists()
        with ExitStack() as stack:
            opening.take_folder(job, stack)
            _write_records(job, statistics)
            if not had_lock_file:
                folder.lock_file.unlink()
        say(f"Wrote {config_path(folder)}; pass it to --config to start this run.")


def _changed_options(job: Job) -> list[str]:
    """Each option that differs from the last launch that trained. Those that its release lacked are left out."""

    def flags(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            flag = prefix + key.replace("_", "-")
            yield from flags(value, f"{flag}.") if isinstance(value, dict) and prefix == "--" else [(flag, value)]

    was = dict(flags(records.trained_options(job.folder.root) or {}, "--"))
    now = dict(flags(tomllib.loads(to_toml(job.config)), "--"))
    compared = [flag for flag in now if flag in was or (was and flag.startswith("--custom."))]
    changed = [flag for flag in compared if was.get(flag) != now[flag] and flag not in ("--format-version", "--out")]
    return [f"{flag} was {was.get(flag)}, and is now {now[flag]}" for flag in changed]


def _finish_again(job: Job, step: int, saved: ckpt.Info) -> None:
    """A finished run trains nothing, but it exports again if the options ask for another export. For rank 0."""
    say(f"{job.folder.root} has already finished, at step {step}. Raise --epochs or --max-steps to go on.")
    if change := reranking.find_change(job, saved):
        say(f"{reranking.describe(change)} To score the model anew without training, use evaluate.py.")
    if lines := "".join(f"\n  {line}" for line in _changed_options(job) if not line.startswith("--ckpt.")):
        warn(f"nothing was trained, though these options differ. Another --out starts a new run with them.{lines}")
    if exporting.is_outdated(job, step, has_checkpoint=bool(saved)):
        say("The export options have changed, so it is exported again.")
        exporting.export(job, step)
        exporting.record_options(job)
    summary.say_export(job, step)


def _begin(job: Job, resume: Path | None) -> bool:
    folder, last = job.folder, job.schedule.total_steps
    saved, exported = ckpt.read_info(resume) if resume else {}, exporting.exported_step(folder)
    if exported >= last and saved.get("step", exported) == exported:
        _finish_again(job, exported, saved)
        return False
    advice = "has an export but no checkpoint to go on from; choose another --out"
    require(resume or not (folder.export / MANIFEST).exists(), f"{folder.root} {advice}")
    require(saved.get("step", 0) <= last, f"{resume} is already past the last step, {last}")

    statistics = prepare.statistics(job.sets)
    _describe(job, statistics)
    if resume and (changed := _changed_options(job)):
        say(f"Changed since the last launch: {'; '.join(changed)}")
    if resume and saved["total_steps"] != last:
        say(f"The run had {saved['total_steps']} steps; from here the learning rate follows the new schedule.")
    change = reranking.find_change(job, saved)
    _write_records(job, statistics, change)
    if resume and change:
        reranking.start_anew(resume, job.config.ckpt, change)
    return True


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and prune what a kill may have left. False if there is nothing left to do."""
    has_work = parallel.on_leader(job.world, lambda: _begin(job, resume))
    if has_work:
        checkpoints.prune(job)
    return has_work
