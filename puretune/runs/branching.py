"""--ckpt.branch-from: a new run begins with a copy of another's checkpoint, and then resumes as any run does."""

import os
import shutil
from pathlib import Path
from typing import Any

import ckpt
from puretune.folder import RunFolder, has_weights, read_manifest, trunk_of
from puretune.job import Job
from puretune.records import trained_options
from puretune.runs import checkpoints
from puretune.scores import SCORING, data_key, validation_sets
from safeio import atomic_folder, require, say


def _absolute(path: str) -> str:
    """Links are not followed, since a trunk that goes on moves its `best`."""
    return os.path.abspath(os.path.expanduser(path))


def start_of(config: ckpt.CkptConfig, folder: RunFolder) -> Path | None:
    """The checkpoint to copy; None if the run is no branch, or has its copy already."""
    if not config.branch_from:
        return None
    if has_weights(folder):
        options = trained_options(folder.root)
        began_from = options["ckpt"].get("branch_from", "None") if options else config.branch_from
        is_this_branch = _absolute(began_from) == _absolute(config.branch_from)
        require(is_this_branch, f"--ckpt.branch-from starts a new run, and {folder.root} holds one; give another --out")
        return None
    path = Path(config.branch_from).expanduser()
    require(ckpt.read_info(path), f"--ckpt.branch-from {path} is no checkpoint, and {folder.root} has no whole one")
    return path.resolve()


def copy_base(config: ckpt.CkptConfig, folder: RunFolder) -> bool:
    """If the run that we branch from keeps a copy of the model that it began from, make our own, and return True."""
    start = start_of(config, folder)
    if not start or not read_manifest(trunk_of(start).base):
        return False
    with folder.locked(), atomic_folder(folder.base) as draft:
        shutil.copytree(trunk_of(start).base, draft, dirs_exist_ok=True)
    return True


def copy_checkpoint(job: Job) -> Path | None:
    """The copy gets the new run's identity, except for the validation sets and options that gave its scores."""
    start = start_of(job.config.ckpt, job.folder)
    if not start:  # the branch has only its export left
        return None
    damage = ckpt.damage(start)
    require(not damage, f"--ckpt.branch-from: {start} is damaged: {damage}")
    info, last = ckpt.read_info(start), job.schedule.total_steps
    facts = checkpoints.info_at(job, info["step"], {})
    require(info["step"] <= last, f"--ckpt.branch-from: {start} is already past the last step, {last}")
    say(f"Branching from {start}")
    of_order = (data_key("train"), "--seed", "--batch-size", "--data.shuffle")
    if reordering := [key for key in of_order if info["identity"].get(key) != job.identity[key]]:
        say(f"With another {' and '.join(reordering)}, it goes on at this step's place in the new order of rows.")

    def is_of_scores(key: str, identity: dict[str, Any]) -> bool:
        return key == SCORING or key in map(data_key, validation_sets(identity))

    identity = {key: x for key, x in facts["identity"].items() if not is_of_scores(key, facts["identity"])}
    identity |= {key: x for key, x in info["identity"].items() if is_of_scores(key, info["identity"])}
    with atomic_folder(job.folder.checkpoint(info["step"])) as draft:
        for name in info["files"]:
            shutil.copyfile(start / name, draft / Path(name).name)
        ckpt.write_info(draft, info | {"identity": identity, "base": facts["base"], "date": facts["date"]})
    return job.folder.checkpoint(info["step"])
