"""The end of a run, which is rank 0's work: the export of the right checkpoint, and the last lines that it prints."""

import shlex
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

import ckpt
from puretune import records
from layers.weight_names import SCORE
from puretune.folder import MANIFEST, RunFolder, read_manifest, trained_options
from puretune.hf import exports
from puretune.importing import HAS_PLAIN_NAMES, ROOT
from puretune.job import Job
from puretune.options.parsing import to_table
from puretune.privacy import redacted
from puretune.report import as_table, model_card, read_curves, write_picture
from puretune.scores import comparable_steps
from safeio import read_json, require, say, warn


def exported_step(folder: RunFolder) -> int:
    """The step at which the run wrote its export, if that is whole; otherwise 0."""
    for path in (folder.export, folder.adapter):
        problem = exports.damage(path) if (path / MANIFEST).exists() else None
        if problem:
            warn(f"{path} is damaged: {problem}. It will be written again from a checkpoint.")
            return 0
    return read_manifest(folder.export).get("run_step", 0)


def ranked_steps(job: Job) -> list[int]:
    """The steps that have a checkpoint with a score, best first."""
    scores = ckpt.scores(job.folder.checkpoints, job.config.ckpt, comparable_steps)
    return [step for step in ckpt.ranking(scores) if scores[step] is not None]


def _chosen_step(job: Job, last: int) -> int:
    """The step to export. The last checkpoint has just been written or checked; an earlier one may be damaged."""
    if job.config.ckpt.export == "last":
        return last
    for step in ranked_steps(job):
        problem = None if step == last else ckpt.damage(job.folder.checkpoint(step))
        if not problem:
            return step
        warn(f"the checkpoint {job.folder.checkpoint(step)} is damaged: {problem}. The next best is exported.")
    warn(f"--ckpt.export best: no whole checkpoint has a {job.config.ckpt.metric}, so the last step is exported")
    return last


def _has_the_dtype(job: Job, info: dict[str, Any]) -> bool:
    asked = job.config.ckpt.export_dtype
    dtype = info.get("dtype") or read_json(job.folder.export / "config.json").get("dtype")  # for earlier releases
    if asked or "asked_dtype" in info:
        return dtype == asked if asked else not info["asked_dtype"]
    # An earlier release wrote it. It stays as it is, since later runs and their adapters may depend on these weights.
    if dtype == job.source.dtype != "float32":
        say(f"The export was rounded to {dtype}, which can lose a small update; see --ckpt.export-dtype float32.")
    return dtype == job.source.dtype


def is_outdated(job: Job, last: int, has_checkpoint: bool) -> bool:
    """Do the options ask a finished run for another export than it has?"""
    folder, info = job.folder, read_manifest(job.folder.export)
    if has_checkpoint:
        if read_manifest(folder.adapter).get("step", info["step"]) != info["step"]:
            return True  # an export was cut short between the two folders
        return info["step"] != _chosen_step(job, last) or not _has_the_dtype(job, info)
    is_as_asked = info.get("chosen_as", "last") == job.config.ckpt.export and _has_the_dtype(job, info)
    require(is_as_asked, f"the export options have changed, but {folder.root} has no checkpoint left to export from")
    return False


def record_options(job: Job) -> None:
    """Record the export options of a launch that trains nothing, so that the config gives that export again."""
    config, options = job.config.ckpt, trained_options(job.folder.root)
    if options:
        options["ckpt"] |= {"export": config.export, "export_dtype": config.export_dtype or "None"}
        if config.export == "best":
            options["ckpt"] |= {"metric": config.metric, "higher_is_better": ckpt.direction(config) > 0}
        records.write_config(job.folder, options)


def export(job: Job, last: int) -> Path:
    """Write the export of a run that has come to step `last`, with its model card. It is streamed from a checkpoint."""
    folder, config, net, source = job.folder, job.config.ckpt, job.net, job.source
    checkpoint = folder.checkpoint(_chosen_step(job, last))
    # A launch that only exports again may give other options than those that the model was trained with.
    options = redacted(trained_options(folder.root) or to_table(job.config))
    card = model_card(job, options, read_curves(folder, config, job.objective), ckpt.read_info(checkpoint), last)
    # Under --shard, no more is held at once than a rank's share.
    share = 2 * job.size(net.shapes) // job.world.shards if job.world.mesh else ckpt.FILE_BYTES

    def read_untrained(name: str, rows: slice) -> Tensor:
        return (net if name in net.shapes else source).read(name, rows)

    exports.export(
        checkpoint,
        folder.export,
        folder.adapter,
        config.export_dtype,
        base=source._replace(read=read_untrained),
        start=source.at_start,
        write=net.write,
        file_bytes=min(share, ckpt.FILE_BYTES),
        more_files={"README.md": card.encode()},
        notes={"run_step": last, "chosen_as": config.export, "asked_dtype": config.export_dtype},
    )
    return folder.export


# The last lines


def _sample_command(model: Path) -> str:
    program = [str(ROOT / "sample.py")] if HAS_PLAIN_NAMES else ["-m", "puretune", "sample"]
    words = [word.removeprefix(f"{Path.cwd()}/") for word in [sys.executable, *program]]
    return shlex.join([*words, "--model", str(model)])


def _say_best(folder: RunFolder, config: ckpt.CkptConfig) -> None:
    best, metric = folder.checkpoints / "best", config.metric
    info, name = ckpt.read_info(best), ckpt.metric_name(metric or "")
    if info:
        value = info["metrics"].get(name)
        reason = "the newest" if value is None else f"{metric} {value:.4f}"
        say(f"Best checkpoint: {best} -> step_{info['step']} ({reason})")


def say_export(job: Job, last: int) -> None:
    """Where the model of a run that has come to step `last` is, and which step it holds."""
    folder, config, net = job.folder.export, job.config.ckpt, job.net
    info = read_manifest(folder)
    if info.get("run_step") != last:
        return
    ranked = ranked_steps(job)
    which = "the last" if info["step"] == last else "the best"
    say(f"The model is in {folder} (step {info['step']}, {which})")
    if edited := info.get("edited_formulas"):
        say(f"It was trained with edited formulas, which other programs do not have: {', '.join(edited)}")
    if config.export == "last" and config.keep_top_k != 0 and ranked and ranked[0] != last:
        say(f"For step {ranked[0]} in its place, run the same command with --ckpt.export best.")
    for card in job.folder.root.glob("*/puretune.README.md"):
        say(f"{card.with_name('README.md')} is yours, so it stays as it is. This model's card is {card.name}.")
    if net.arch and SCORE not in net.fresh:
        own = " --build FILE.py:NAME, with the function that builds your model" if net.fresh else ""
        say(f"Try it: {_sample_command(folder)}{own}")


def say_all(job: Job, step: int, is_complete: bool) -> None:
    folder, last = job.folder, job.schedule.total_steps
    curves = read_curves(folder, job.config.ckpt, job.objective)
    if curves:
        say(f"\n{as_table(curves)}\n")
    ending = "Finished at step {}." if is_complete else "Stopped at step {}; the same command resumes."
    say(ending.format(f"{step} of {last}"))
    if curves and write_picture(folder.curves, curves):
        say(f"The curves are in {folder.curves}")
    _say_best(folder, job.config.ckpt)
    say_export(job, step)
