"""Before the first step: say what will happen, and record it. A dry run ends here, and so does a finished run."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tomli_w

import ckpt
import parallel
from puretune import prepare, records
from puretune.folder import MANIFEST, config_path, has_trained, read_manifest, trained_options
from puretune.job import Job
from puretune.options.parsing import to_table
from puretune.privacy import redacted
from puretune.runs import checkpoints, ending, opening, reranking
from puretune.scores import data_key
from safeio import UserError, require, say, warn

# Options that leave the trained weights alone, or that are compared by what they give: the model, the rows, the steps.
_SAME_RESULT: tuple[str, ...] = ("--ckpt.", "--log.", "--profile.", "--val.", "--data.", "--lora.", "--model.source")
_SAME_RESULT += ("--epochs", "--max-steps", "--micro-tokens", "--memory-gb", "--remat", "--compile", "--shard")
_SAME_RESULT += ("--plain", "--deterministic", "--debugger")


def _describe(job: Job, statistics: dict[str, Any]) -> None:
    steps, per_epoch, *_ = job.schedule
    say(f"Model: {job.size(job.trained):,} of {job.size(job.net.shapes):,} weights are trained")
    say(prepare.describe(statistics))
    say(f"Steps: {steps:,}, at {per_epoch:,} an epoch, on {job.world.device.type}, in {job.folder.root}")


def _check_disk(job: Job) -> None:
    schedule, keep = job.schedule, job.config.ckpt.keep_top_k
    counted = min(schedule.total_steps, 100_000)  # the rest of a longer run saves as often
    saves = sum(bool(schedule.due(step + 1)) for step in range(counted))  # a validation may bring a record
    saves = max(saves * schedule.total_steps // counted, 1)
    most = saves if keep is None or keep == -1 else min(saves, keep + 2)
    to_come = max(most - len(ckpt.find(job.folder.checkpoints)), 1)
    needed = (to_come * checkpoints.size_in_bytes(job) + 4 * job.size(job.net.shapes)) / 1e9
    free = shutil.disk_usage(job.folder.root).free / 1e9
    one = checkpoints.size_in_bytes(job) / 1e9
    problem = f"a checkpoint takes {one:.2f} GB, but the disk of {job.folder.root} has {free:.2f} GB free"
    require(one <= free or job.config.dryrun, f"{problem}; make room, or choose another --out")
    if needed > free:
        warn(f"the run may need {needed:.2f} GB, but its disk has {free:.2f} GB free; see --ckpt.keep-top-k")


def _write_records(job: Job, statistics: dict[str, Any], change: reranking.Change | None = None) -> None:
    _check_disk(job)
    options = to_table(job.config)
    record = records.of_launch(options, job.world.size, job.world.device)
    record |= {"validation_change": change} if change else {}
    preview = prepare.preview(job.sets["train"], job.config.data.preview)
    records.write(job.folder, record, options, statistics, preview)


def dry_run(job: Job) -> None:
    folder = job.folder
    say(tomli_w.dumps(redacted(to_table(job.config))))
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

    was = dict(flags(redacted(trained_options(job.folder.root) or {}), "--"))
    now = dict(flags(redacted(to_table(job.config)), "--"))
    compared = [flag for flag in now if flag in was or (was and flag.startswith("--custom."))]
    unlisted = ("--format-version", "--out", "--log.conversations")  # earlier releases wrote a number for the last
    changed = [flag for flag in compared if was.get(flag) != now[flag] and flag not in unlisted]
    return [f"{flag} was {was.get(flag)}, and is now {now[flag]}" for flag in changed]


def _not_as_asked(job: Job, step: int, saved: ckpt.Info) -> list[str]:
    """How a finished run differs from the one that this launch asks for."""
    lines = [line for line in _changed_options(job) if not line.startswith(_SAME_RESULT)]
    if saved.get("compute_dtype") == parallel.dtype_name(job.dtype):  # whether it is named or left to --dtype auto
        lines = [line for line in lines if not line.startswith("--dtype")]
    if step != job.schedule.total_steps:
        lines.append(f"It has {step} steps, and not {job.schedule.total_steps}.")
    if saved["identity"].get(data_key("train")) != job.identity[data_key("train")]:
        lines.append("It was trained on other rows.")
    if change := reranking.find_change(job, saved):
        lines.append(f"{reranking.describe(change)} To score the model anew, use evaluate.py.")
    return lines


def _finish_again(job: Job, step: int, saved: ckpt.Info) -> None:
    """A finished run trains nothing, but it exports again if the options ask for another export. For rank 0."""
    finished = f"{job.folder.root} has already finished, at step {step}"
    lines = "".join(f"\n  {line}" for line in _not_as_asked(job, step, saved or read_manifest(job.folder.export)))
    is_outdated = ending.is_outdated(job, step, has_checkpoint=bool(saved))
    if lines and not is_outdated:
        advice = "Another --out starts a new run, and more --epochs or --max-steps go on with this one."
        raise UserError(f"{finished}, so nothing was trained as you now ask. {advice} What differs:{lines}")
    say(f"{finished}. Raise --epochs or --max-steps to go on.")
    if is_outdated:
        say(f"The export options have changed, so it is exported again, as it was trained.{lines}")
        ending.export(job, step)
        ending.record_options(job)
    ending.say_export(job, step)


def _begin(job: Job, resume: Path | None) -> bool:
    folder, last = job.folder, job.schedule.total_steps
    saved, exported = ckpt.read_info(resume) if resume else {}, ending.exported_step(folder)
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
    if change:
        reranking.start_anew(job, saved["step"], change)
    return True


def begin(job: Job, resume: Path | None) -> bool:
    """Say what will happen, record it, and prune what a kill may have left. False if there is nothing left to do."""
    has_work = parallel.on_leader(job.world, lambda: _begin(job, resume))
    if has_work:
        checkpoints.prune(job)
    return has_work
