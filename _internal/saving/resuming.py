"""Find the checkpoint to go on from, and ready it for other validation data, whose scores may not compare with its."""

import tempfile
from pathlib import Path
from typing import Any

import ckpt
import parallel
from _internal.folder.paths import link
from _internal.scores import data_key, measured_on, validation_sets
from safeio.atomic import recover
from safeio.terminal import say, warn


def _set_aside(path: Path, problem: str) -> None:
    moved = path.replace(tempfile.mkdtemp(prefix=f"damaged_{path.name}_", dir=path.parent))
    warn(f"the checkpoint {path} is damaged: {problem}. It is set aside as {moved.name}.")


def _sound_checkpoints(root: Path) -> list[Path]:
    """Those whose info.json can be believed, oldest first. The others are set aside."""
    for path in root.glob(".step_*.previous"):
        recover(root / path.stem.removeprefix("."))
    found, sound = ckpt.find(root), ckpt.infos(root)
    for step in found.keys() - sound.keys():
        _set_aside(found[step], "its info.json is missing, unreadable or changed")
    return [found[step] for step in sound]


def latest(world: parallel.World, root: Path) -> Path | None:
    """The newest whole checkpoint. Damaged ones that are newer are set aside."""
    for path in reversed(parallel.on_leader(world, lambda: _sound_checkpoints(root))):
        problems = list(filter(None, parallel.collect(world, ckpt.damage(path, world.rank, world.size))))
        if not problems:
            return path
        if world.rank == 0:
            _set_aside(path, problems[0])
    return None


def _has_scores(info: dict[str, Any]) -> bool:
    return any(name.startswith("val/") for name in info.get("metrics", {}))


def validation_change(saved: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any] | None:
    """How the validation sets differ from those of the checkpoint that is resumed, if they do."""
    was, now = validation_sets(saved["identity"]), validation_sets(identity)
    if was == now:
        return None
    return {"from_step": saved["step"] + _has_scores(saved), "was": was, "now": now}


def _describe(change: dict[str, Any]) -> str:
    was, now, parts = change["was"], change["now"], []
    for name in was | now:
        if name not in was:
            parts.append(f"{name} is new")
        elif name not in now:
            parts.append(f"{name} is gone")
        elif was[name] != now[name]:
            parts.append(f"{name} has other rows")
    return f"The validation sets have changed: {', '.join(parts)}."


def _keep_the_best_so_far(root: Path, config: ckpt.CkptConfig, step: int, now: dict[str, str]) -> None:
    best, name = ckpt.read_info(root / "best"), ckpt.metric_name(config.metric or "")
    if not _has_scores(best) or name.startswith("train/"):
        return
    if measured_on(name, validation_sets(best["identity"])) == measured_on(name, now):
        return
    former = root / f"best_until_{step}"
    if not former.exists():  # a launch that saved nothing may have made it, and then moved `best`
        link(former, f"step_{best['step']}")
    say(
        "Earlier scores do not compare with those to come, so the ranking starts anew. "
        f"The best so far, {former.resolve().name}, is kept for as long as the link {former} is there."
    )


def adopt(resume: Path, config: ckpt.CkptConfig, change: dict[str, Any]) -> None:
    """Ready the checkpoints for the new sets. This has to come before any pruning."""
    say(_describe(change))
    saved = ckpt.read_info(resume)
    _keep_the_best_so_far(resume.parent, config, saved["step"], change["now"])
    if not _has_scores(saved):  # if it gets any now, they will be from the new sets
        old_keys = {data_key(name) for name in change["was"]}
        identity = {key: value for key, value in saved["identity"].items() if key not in old_keys}
        identity |= {data_key(name): fingerprint for name, fingerprint in change["now"].items()}
        ckpt.write_info(resume, saved | {"identity": identity})
