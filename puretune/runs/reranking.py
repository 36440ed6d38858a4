"""A resume may bring other validation sets or rewards. Earlier scores then stop ranking, and their best is kept.

A change is {"from_step": ..., "was": conditions, "now": conditions}, as `scores.conditions_of` gives those.
"""

from pathlib import Path
from typing import Any

import ckpt
from puretune.folder import trained_options
from puretune.job import Job
from puretune.scores import CONTENT, SCORING, conditions_of, data_key, flags_among, measured_on, scoring, with_contents
from safeio import say

Change = dict[str, Any]


def _has_scores(info: ckpt.Info) -> bool:
    return any(name.startswith("val/") for name in info.get("metrics", {}))


def find_change(job: Job, saved: ckpt.Info) -> Change | None:
    """How this job's conditions differ from those of the checkpoint that it resumes, if they do."""
    if not saved:
        return None
    options = trained_options(job.folder.root)  # for a checkpoint of a release that recorded no scoring
    now = conditions_of(job.identity, {})
    former = with_contents(scoring(options, job.objective.scoring), now) if options else flags_among(now)
    was = conditions_of(saved["identity"], former)
    return None if was == now else {"from_step": saved["step"] + _has_scores(saved), "was": was, "now": now}


def describe(change: Change) -> str:
    was, now, parts = change["was"], change["now"], []
    changed = [name for name in was | now if was.get(name) != now.get(name)]
    flags = [name for name in changed if name in flags_among(was | now)]
    for name in [name for name in changed if name not in flags]:
        parts.append(f"{name} {'is new' if name not in was else 'has other rows' if name in now else 'is gone'}")
    flags = [flag for flag in flags if flag.removesuffix(CONTENT) not in set(flags) - {flag}]  # one mention is enough
    sentences = [f"The validation sets have changed: {', '.join(parts)}."] if parts else []
    return " ".join(sentences + ([f"The scoring has changed: {', '.join(flags)}."] if flags else []))


def _keep_the_best_so_far(root: Path, metric: str, step: int, change: Change) -> None:
    best = ckpt.read_info(root / "best")
    if not _has_scores(best) and metric not in best.get("metrics", {}):
        return
    then = conditions_of(best["identity"], flags_among(change["was"]))
    if measured_on(metric, then) == measured_on(metric, change["now"]):
        return
    former = root / f"best_until_{step}"
    if not former.exists():  # a launch that saved nothing may have made it, and then moved `best`
        ckpt.link(former, f"step_{best['step']}")
    say(
        "Earlier scores do not compare with those to come, so the ranking starts anew. "
        f"The best so far, {former.resolve().name}, is kept for as long as the link {former} is there."
    )


def start_anew(resume: Path, config: ckpt.CkptConfig, change: Change) -> None:
    """Record in each checkpoint the conditions of its scores, and protect the best. Call this before any pruning."""
    say(describe(change))
    root, metric, was, now = resume.parent, ckpt.metric_name(config.metric or ""), change["was"], change["now"]
    for step, info in ckpt.infos(root).items():
        then = flags_among(conditions_of(info["identity"], flags_among(was)))
        if then != info["identity"].get(SCORING) and flags_among(was) != flags_among(now):
            ckpt.write_info(ckpt.find(root)[step], info | {"identity": info["identity"] | {SCORING: then}})
    saved = ckpt.read_info(resume)
    _keep_the_best_so_far(root, metric, saved["step"], change)
    if not _has_scores(saved):  # if it is validated now, that is under the new conditions
        identity = {key: value for key, value in saved["identity"].items() if key not in map(data_key, was)}
        identity |= {data_key(key): value for key, value in now.items() if key not in flags_among(now)}
        if flags_among(was) != flags_among(now) and metric not in saved["metrics"]:
            identity[SCORING] = flags_among(now)
        ckpt.write_info(resume, saved | {"identity": identity})
