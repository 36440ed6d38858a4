"""A resume may bring other validation sets or rewards. Earlier scores then stop ranking, and their best is kept.

A change is {"from_step": ..., "was": conditions, "now": conditions}, as `scores.conditions_of` gives those.
"""

from typing import Any

import ckpt
from puretune import scores
from puretune.folder import trained_options
from puretune.job import Job
from puretune.scores import CONTENT, SCORING, conditions_of, flags_among, measured_on
from safeio import say

Change = dict[str, Any]


def _has_scores(info: ckpt.Info) -> bool:
    return any(name.startswith("val/") for name in info.get("metrics", {}))


def find_change(job: Job, saved: ckpt.Info) -> Change | None:
    """How this job's conditions differ from those of the checkpoint that it resumes, if they do."""
    if not saved:
        return None
    identity, now = saved["identity"], conditions_of(job.identity)
    if SCORING not in identity and (options := trained_options(job.folder.root)):  # an earlier release recorded none
        former = scores.scoring_options(options, job.objective.scoring)
        identity = identity | {SCORING: {flag: scores.digest(value) for flag, value in former.items()}}
    was = conditions_of(identity, assumed=now)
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


def _record_conditions(job: Job, metric: str, change: Change) -> None:
    """Write into each checkpoint how it was scored, since the run's config can no longer stand in for that."""
    for step, info in ckpt.infos(job.folder.checkpoints).items():
        identity, conditions = info["identity"], conditions_of(info["identity"], assumed=change["was"])
        if step == change["from_step"]:  # it has no validation yet, so any will be under the new conditions
            identity = scores.scored_like(identity, job.identity)
            conditions = conditions if metric in info["metrics"] else change["now"]
        ckpt.write_info(job.folder.checkpoint(step), info | {"identity": identity | {SCORING: flags_among(conditions)}})


def start_anew(job: Job, step: int, change: Change) -> None:
    """For a run that resumes at `step`: protect the best so far, if it stops ranking. Call this before any pruning."""
    say(describe(change))
    root, metric = job.folder.checkpoints, ckpt.metric_name(job.config.ckpt.metric or "")
    _record_conditions(job, metric, change)
    best, former = ckpt.read_info(root / "best"), root / f"best_until_{step}"
    is_scored = _has_scores(best) or metric in best.get("metrics", {})
    if is_scored and measured_on(metric, conditions_of(best["identity"])) != measured_on(metric, change["now"]):
        if not former.exists():  # a launch that saved nothing may have made it, and then moved `best`
            ckpt.link(former, f"step_{best['step']}")
        say(
            "Earlier scores do not compare with those to come, so the ranking starts anew. "
            f"The best so far, {former.resolve().name}, is kept for as long as the link {former} is there."
        )
