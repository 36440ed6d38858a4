"""Which checkpoint a run exports, and whether the export that it has is the one that its options ask for."""

import tomllib
from pathlib import Path
from typing import Any

import ckpt
import export
import parallel
import records
import settings
import states
from job import Job
from report import _card, _curves
from safeio.errors import require
from safeio.terminal import warn
from safeio.text import read_json


def check(config: ckpt.CkptConfig) -> None:
    advice = "give --data.val, --data.val-fraction or --ckpt.metric train:loss"
    require(config.export == "last" or config.metric, f"--ckpt.export best has nothing to rank by; {advice}")


def run_step(stamp: dict[str, Any]) -> int:
    """How far the run had come when it wrote this export, which may hold an earlier step. 0 if there is none."""
    step = stamp.get("run_step")
    return step if isinstance(step, int) else stamp.get("step", 0)


def _chosen_step(root: Path, config: ckpt.CkptConfig, last: int) -> int:
    """The last checkpoint has just been written or checked. An earlier one may have been damaged since."""
    if config.export == "last":
        return last
    scores = ckpt._scores(config, ckpt.infos(root))
    for step in ckpt.ranking(scores):
        if scores[step] is None:
            break
        problem = None if step == last else ckpt.damage(root / f"step_{step}")
        if not problem:
            return step
        warn(f"the checkpoint {root / f'step_{step}'} is damaged: {problem}. The next best is exported.")
    warn(f"--ckpt.export best: no whole checkpoint has a {config.metric}, so the last step is exported")
    return last


def _dtype(job: Job) -> str:
    return job.config.ckpt.export_dtype or job.source.dtype


def is_outdated(job: Job, last: int, has_checkpoint: bool) -> bool:
    """Do the options ask a finished run for another export than it has?"""
    folder, config = job.out / "export", job.config.ckpt
    stamp = export.read_stamp(folder)
    dtype = stamp.get("dtype") or read_json(folder / "config.json").get("dtype")  # older stamps have none
    if has_checkpoint:
        if export.read_stamp(job.out / "adapter").get("step", stamp["step"]) != stamp["step"]:
            return True  # an export was cut short between the two folders
        return (stamp["step"], dtype) != (_chosen_step(job.out / "checkpoints", config, last), _dtype(job))
    is_as_asked = (stamp.get("chosen_as", "last"), dtype) == (config.export, _dtype(job))
    require(is_as_asked, f"the export options have changed, but {job.out} has no checkpoint left to export from")
    return False


def write(job: Job, last: int) -> Path:
    """Export a run that has come to step `last`, with its model card."""

    def choose_and_describe() -> tuple[int, str]:
        root = job.out / "checkpoints"
        step = _chosen_step(root, job.config.ckpt, last)
        # A launch that only exports again may give other options than those that the model was trained with.
        options = records._options(job.out) or tomllib.loads(settings.to_toml(job.config))
        return step, _card.card(job, options, _curves.read(job), ckpt.read_info(root / f"step_{step}"), last)

    step, card = parallel.on_leader(job.world, choose_and_describe)
    notes = {"run_step": last, "chosen_as": job.config.ckpt.export, "dtype": _dtype(job)}
    return states.write_export(job, step, {"README.md": card.encode()}, notes)
