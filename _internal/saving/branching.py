"""--ckpt.branch-from: a new run begins with a copy of another's checkpoint, and then resumes as any run does."""

import shutil
from pathlib import Path
from typing import Any

import ckpt
from _internal.folder.ownership import has_weights, read_stamp
from _internal.folder.paths import RunFolder, trunk_of
from _internal.plan.values import Archive
from _internal.saving.exporting import trained_options
from _internal.scores import SCORING, data_key, validation_sets
from safeio.atomic import atomic_folder
from safeio.errors import require
from safeio.terminal import say


def start_of(config: ckpt.CkptConfig, folder: RunFolder) -> Path | None:
    """The checkpoint to copy; None if the run is no branch, or has its copy already."""
    if not config.branch_from:
        return None
    if has_weights(folder):
        began = (trained_options(folder) or {"ckpt": {"branch_from": config.branch_from}})["ckpt"].get("branch_from")
        require(
            began == config.branch_from,
            f"--ckpt.branch-from starts a new run, and {folder.root} holds one; give another --out",
        )
        return None
    path = Path(config.branch_from).expanduser()
    require(
        ckpt.read_info(path), f"--ckpt.branch-from {path} is no checkpoint; those are in a run's checkpoints/ folder"
    )
    return path.resolve()


def copy_base(start: Path, folder: RunFolder) -> bool:
    """If the trunk keeps a copy of the model that it began from, the branch needs its own."""
    base = trunk_of(start).base
    if read_stamp(base):
        with folder.locked(), atomic_folder(folder.base) as draft:
            shutil.copytree(base, draft, dirs_exist_ok=True)
    return bool(read_stamp(base))


def check(start: Path, differences: dict[str, str]) -> None:
    """Other data, seeds and objectives make a branch. Other weights would not fit the checkpoint."""
    of_weights = [
        f"\n  {key}: {x}" for key, x in differences.items() if key.startswith(("model", "--model.", "--lora."))
    ]
    require(not of_weights, f"a branch has to train the weights that {start} has. What differs:{''.join(of_weights)}")
    say(f"Branching from {start}")
    if reordering := [
        key for key in differences if key in (data_key("train"), "--seed", "--batch-size", "--data.shuffle")
    ]:
        say(f"With another {' and '.join(reordering)}, it goes on at this step's place in the new order of rows.")


def copy_checkpoint(archive: Archive) -> None:
    """The copy belongs to the new run. Its scores stay those of the validation sets that they were measured on."""
    start = start_of(archive.config, archive.folder)
    if not start:
        return
    damage = ckpt.damage(start)
    require(not damage, f"--ckpt.branch-from: {start} is damaged: {damage}")
    info, facts = ckpt.read_info(start), archive.manifest.facts()
    last = archive.schedule.total_steps
    require(info["step"] <= last, f"--ckpt.branch-from: {start} is already past the last step, {last}")

    def is_of_scores(key: str, identity: dict[str, Any]) -> bool:
        return key == SCORING or key in map(data_key, validation_sets(identity))

    identity = {key: x for key, x in facts["identity"].items() if not is_of_scores(key, facts["identity"])}
    identity |= {key: x for key, x in info["identity"].items() if is_of_scores(key, info["identity"])}
    with atomic_folder(archive.folder.checkpoint(info["step"])) as draft:
        for name in info["files"]:
            shutil.copyfile(start / name, draft / Path(name).name)
        ckpt.write_info(draft, info | {"identity": identity, "base": facts["base"], "date": facts["date"]})
