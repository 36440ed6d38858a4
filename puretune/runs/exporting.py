"""Which checkpoint a run exports, whether it has that export already, and the way into export/. It is rank 0's work."""

from pathlib import Path
from typing import Any

from torch import Tensor

import ckpt
from puretune import records
from puretune.folder import MANIFEST, RunFolder, read_manifest
from puretune.hf import exports
from puretune.job import Job
from puretune.options.parsing import to_table
from puretune.redacting import redacted
from puretune.report import model_card, read_curves
from puretune.scores import comparable_steps
from safeio import read_json, require, say, warn


def run_step(info: dict[str, Any]) -> int:
    """How far the run had come when it wrote this export, which may hold an earlier step. 0 if there is none."""
    step = info.get("run_step")
    return step if isinstance(step, int) else info.get("step", 0)


def exported_step(folder: RunFolder) -> int:
    """The step at which the run wrote its export, if that is whole; otherwise 0."""
    for path in (folder.export, folder.adapter):
        problem = exports.damage(path) if (path / MANIFEST).exists() else None
        if problem:
            warn(f"{path} is damaged: {problem}. It will be written again from a checkpoint.")
            return 0
    return run_step(read_manifest(folder.export))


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
    config, options = job.config.ckpt, records.trained_options(job.folder.root)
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
    options = redacted(records.trained_options(folder.root) or to_table(job.config))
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
