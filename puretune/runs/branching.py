"""A run that begins from another's checkpoint works on a copy: of its model, or as a branch, of all of it."""

import os
import shutil
from pathlib import Path

import ckpt
import grad
from puretune import hf, options
from puretune.folder import (
    MANIFEST,
    RunFolder,
    check_for_training,
    check_replaceable,
    has_weights,
    read_manifest,
    trained_options,
    trunk_of,
)
from puretune.hf.exports import copy_exactly
from puretune.job import Job
from puretune.runs import checkpoints
from puretune.scores import data_key, scored_like
from safeio import UserError, atomic_folder, require, say, write_json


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


def keep_base(config: options.Config, folder: RunFolder, objective: grad.Objective) -> None:
    """If --model.source is a checkpoint, copy it to OUT/base, since its own run may prune it or move `best`.

    The copy is a Hugging Face folder, so PEFT can put this run's adapter on it. If the user's own code may open the
    source too, as for a reference, that has to be the same model still.
    """
    start = start_of(config.ckpt, folder)
    if start and read_manifest(trunk_of(start).base):  # a branch copies its trunk's copy
        check_replaceable(folder.base)
        with folder.locked(), atomic_folder(folder.base) as draft:
            shutil.copytree(trunk_of(start).base, draft, dirs_exist_ok=True)
        return
    source = config.model.source
    named, base, copied = Path(_absolute(source)), folder.base, read_manifest(folder.base)
    uses_the_copy = has_weights(folder) and copied.get("copy_of") == str(named)
    if uses_the_copy:
        say(f"The run began from step {copied['step']} of {source}, and uses its copy in {base}.")
    if not ckpt.is_checkpoint(named) or (uses_the_copy and not objective.holds_a_model):
        return
    checkpoint = hf.open_source(hf.ModelConfig(source))
    notes = {"copy_of": str(named), "source_dtype": checkpoint.dtype, "fingerprint": hf.fingerprint(checkpoint)}
    if copied.get("fingerprint") == notes["fingerprint"]:
        with folder.locked():
            write_json(base / MANIFEST, copied | notes)
    elif uses_the_copy:
        raise UserError(f"{source} is another model by now; resume with --model.source {base}")
    elif not has_weights(folder):
        check_for_training(folder)
        check_replaceable(base)
        with folder.locked():
            copy_exactly(checkpoint, base, notes)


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
    identity = scored_like(facts["identity"], info["identity"])
    with atomic_folder(job.folder.checkpoint(info["step"])) as draft:
        for name in info["files"]:
            shutil.copyfile(start / name, draft / Path(name).name)
        ckpt.write_info(draft, info | {"identity": identity, "base": facts["base"], "date": facts["date"]})
    return job.folder.checkpoint(info["step"])
