"""Which checkpoint a run exports, whether it has that export already, and the way into its export/ folder."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

import ckpt
import export
import parallel
import records
from _internal.folder.ownership import is_written_config
from _internal.folder.paths import STAMP, RunFolder
from _internal.plan.values import Archive
from _internal.scores import comparable_metrics
from safeio import read_json, require, warn, write_text


def run_step(stamp: dict[str, Any]) -> int:
    """How far the run had come when it wrote this export, which may hold an earlier step. 0 if there is none."""
    step = stamp.get("run_step")
    return step if isinstance(step, int) else stamp.get("step", 0)


def exported_step(folder: RunFolder) -> int:
    """The step at which the run wrote its export, if that is whole; otherwise 0."""
    for path in (folder.export, folder.adapter):
        problem = export.damage(path) if (path / STAMP).exists() else None
        if problem:
            warn(f"{path} is damaged: {problem}. It will be written again from a checkpoint.")
            return 0
    return run_step(export.read_stamp(folder.export))


def ranked_steps(folder: RunFolder, config: ckpt.CkptConfig) -> list[int]:
    """Those that have a checkpoint with a score, best first."""
    comparable = comparable_metrics(ckpt.metric_name(config.metric or ""), ckpt.infos(folder.checkpoints))
    scores = {step: ckpt.score(config, metrics) for step, metrics in comparable.items()}
    return [step for step in ckpt.ranking(scores) if scores[step] is not None]


def chosen_step(folder: RunFolder, config: ckpt.CkptConfig, last: int) -> int:
    """The last checkpoint has just been written or checked. An earlier one may have been damaged since."""
    if config.export == "last":
        return last
    for step in ranked_steps(folder, config):
        problem = None if step == last else ckpt.damage(folder.checkpoint(step))
        if not problem:
            return step
        warn(f"the checkpoint {folder.checkpoint(step)} is damaged: {problem}. The next best is exported.")
    warn(f"--ckpt.export best: no whole checkpoint has a {config.metric}, so the last step is exported")
    return last


def export_dtype(archive: Archive) -> str:
    return archive.config.export_dtype or archive.manifest.source.dtype


def is_outdated(archive: Archive, last: int, has_checkpoint: bool) -> bool:
    """Do the options ask a finished run for another export than it has?"""
    folder, config = archive.folder, archive.config
    stamp = export.read_stamp(folder.export)
    dtype = stamp.get("dtype") or read_json(folder.export / "config.json").get("dtype")  # older stamps have none
    if has_checkpoint:
        if export.read_stamp(folder.adapter).get("step", stamp["step"]) != stamp["step"]:
            return True  # an export was cut short between the two folders
        return (stamp["step"], dtype) != (chosen_step(folder, config, last), export_dtype(archive))
    is_as_asked = (stamp.get("chosen_as", "last"), dtype) == (config.export, export_dtype(archive))
    require(is_as_asked, f"the export options have changed, but {folder.root} has no checkpoint left to export from")
    return False


def trained_options(folder: RunFolder) -> dict[str, Any] | None:
    """Those of the last launch that trained, if its config is still as we wrote it."""
    path = records.config_path(folder.root)
    return tomllib.loads(path.read_bytes().decode()) if is_written_config(path) else None


def record_options(folder: RunFolder, config: ckpt.CkptConfig) -> None:
    """Record the export options of a launch that trains nothing, so that the config gives that export again."""
    options = trained_options(folder)
    if options:
        options["ckpt"] |= {"export": config.export, "export_dtype": config.export_dtype or "None"}
        if config.export == "best":
            options["ckpt"] |= {"metric": config.metric, "higher_is_better": config.higher_is_better}
        write_text(records.config_path(folder.root), tomli_w.dumps(options))


def write_export(archive: Archive, step: int, more_files: Mapping[str, bytes], notes: Mapping[str, Any]) -> Path:
    """Rank 0 streams the export from the checkpoint on disk. Under --shard it holds no more than a rank's share."""
    world, folder, program, source = archive.world, archive.folder, archive.manifest.program, archive.manifest.source
    net = program.net
    share = 2 * program.size(net.shapes) // world.shards if world.mesh else ckpt.FILE_BYTES

    def read_untrained(name: str, rows: slice) -> Tensor:
        return (net if name in net.shapes else source).read(name, rows)

    def write() -> None:
        places, base = (folder.checkpoint(step), folder.export, folder.adapter), source._replace(read=read_untrained)
        dtype, file_bytes = archive.config.export_dtype, min(share, ckpt.FILE_BYTES)
        export.export(*places, dtype, base, net.write, file_bytes, more_files, notes)

    parallel.on_leader(world, write)
    return folder.export
