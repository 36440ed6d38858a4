"""A resume with other validation data is the same run, but its scores may not compare with the earlier ones."""

from pathlib import Path
from typing import Any

import ckpt
from safeio.terminal import say


def _has_scores(info: dict[str, Any]) -> bool:
    return any(name.startswith("val/") for name in info.get("metrics", {}))


def change(saved: dict[str, Any], identity: dict[str, Any]) -> dict[str, Any] | None:
    """How the validation sets differ from those of the checkpoint that is resumed, if they do."""
    was, now = ckpt._validation_sets(saved["identity"]), ckpt._validation_sets(identity)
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
    if ckpt._measured_on(name, ckpt._validation_sets(best["identity"])) == ckpt._measured_on(name, now):
        return
    link = root / f"best_until_{step}"
    if not link.exists():  # a launch that saved nothing may have made it, and then moved `best`
        ckpt._link(link, f"step_{best['step']}")
    say(
        "Earlier scores do not compare with those to come, so the ranking starts anew. "
        f"The best so far, {link.resolve().name}, is kept for as long as the link {link} is there."
    )


def adopt(resume: Path, config: ckpt.CkptConfig, change: dict[str, Any]) -> None:
    """Ready the checkpoints for the new sets. This has to come before any pruning."""
    say(_describe(change))
    saved = ckpt.read_info(resume)
    _keep_the_best_so_far(resume.parent, config, saved["step"], change["now"])
    if not _has_scores(saved):  # if it gets any now, they will be from the new sets
        old_keys = {f"data ({name})" for name in change["was"]}
        identity = {key: value for key, value in saved["identity"].items() if key not in old_keys}
        identity |= {f"data ({name})": fingerprint for name, fingerprint in change["now"].items()}
        ckpt.write_info(resume, saved | {"identity": identity})
