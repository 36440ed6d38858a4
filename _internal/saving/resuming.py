"""Find the checkpoint to go on from, and ready it for other validation data or scoring, if the resume brings any."""

import tempfile
from pathlib import Path
from typing import Any

import ckpt
import parallel
from _internal.folder.paths import link
from _internal.scores import SCORING, data_key, grounds_of, measured_on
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


def validation_change(
    saved: dict[str, Any], identity: dict[str, Any], former_scoring: dict[str, str]
) -> dict[str, Any] | None:
    """How the grounds of the scores differ from those of the checkpoint that is resumed, if they do.

    `former_scoring` stands in for that of a checkpoint that has none.
    """
    was, now = grounds_of(saved["identity"], former_scoring), grounds_of(identity, {})
    if was == now:
        return None
    return {"from_step": saved["step"] + _has_scores(saved), "was": was, "now": now}


def _flags(grounds: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in grounds.items() if key.startswith("--")}


def describe(change: dict[str, Any]) -> str:
    was, now, parts = change["was"], change["now"], []
    changed = [name for name in was | now if was.get(name) != now.get(name)]
    flags = [name for name in changed if name in _flags(was | now)]
    for name in [name for name in changed if name not in flags]:
        parts.append(f"{name} {'is new' if name not in was else 'has other rows' if name in now else 'is gone'}")
    sentences = [f"The validation sets have changed: {', '.join(parts)}."] if parts else []
    return " ".join(sentences + ([f"The scoring has changed: {', '.join(flags)}."] if flags else []))


def _keep_the_best_so_far(root: Path, name: str, step: int, change: dict[str, Any]) -> None:
    best = ckpt.read_info(root / "best")
    if not _has_scores(best) and name not in best.get("metrics", {}):
        return
    if measured_on(name, grounds_of(best["identity"], _flags(change["was"]))) == measured_on(name, change["now"]):
        return
    former = root / f"best_until_{step}"
    if not former.exists():  # a launch that saved nothing may have made it, and then moved `best`
        link(former, f"step_{best['step']}")
    say(
        "Earlier scores do not compare with those to come, so the ranking starts anew. "
        f"The best so far, {former.resolve().name}, is kept for as long as the link {former} is there."
    )


def adopt(resume: Path, config: ckpt.CkptConfig, change: dict[str, Any]) -> None:
    """Ready the checkpoints for the new grounds. This has to come before any pruning."""
    say(describe(change))
    root, name, was, now = resume.parent, ckpt.metric_name(config.metric or ""), change["was"], change["now"]
    for step, info in ckpt.infos(root).items():
        if SCORING not in info["identity"] and _flags(was) != _flags(now):
            ckpt.write_info(ckpt.find(root)[step], info | {"identity": info["identity"] | {SCORING: _flags(was)}})
    saved = ckpt.read_info(resume)
    _keep_the_best_so_far(root, name, saved["step"], change)
    if not _has_scores(saved):  # if it gets any now, they will be on the new grounds
        identity = {key: value for key, value in saved["identity"].items() if key not in map(data_key, was)}
        identity |= {data_key(key): value for key, value in now.items() if key not in _flags(now)}
        if _flags(was) != _flags(now) and name not in saved["metrics"]:
            identity[SCORING] = _flags(now)
        ckpt.write_info(resume, saved | {"identity": identity})
