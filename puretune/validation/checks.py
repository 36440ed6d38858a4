"""Refuse, at the start, options for validation and ranking that could never have an effect."""

import re

import ckpt
import data
from puretune import rollout
from hooks import STEP_METRICS
from puretune.job import Job
from puretune.scores import DIRECTIONS, kind_of
from puretune.validation import accuracy, breakdown, replies
from safeio import require, warn


def _known_metrics(job: Job, sets: dict[str, data.Dataset], rewarded: list[str]) -> list[str]:
    """All that the run itself logs, as --ckpt.metric spells it."""
    own = ["loss", *(job.objective.metrics or ())]
    validated = [*own, *rewarded]
    if accuracy.can_be_measured(job):
        validated.append("token_accuracy")
    trained = [*own, *STEP_METRICS]
    if breakdown.can_be_taken_apart(job.objective):
        trained += [f"{name}/loss" for name in data.files_by_source(sets["train"])]
    groups = ["val:"] if len(sets) > 1 else []
    groups += [f"val:{name}/" for name in sets if name not in ("train", "val")]
    known = [group + name for group in groups for name in validated] + [f"train:{name}" for name in trained]
    return list(dict.fromkeys(known))


def check(job: Job, has_hooks: bool) -> None:
    """Refuse, at the start, options that could never have an effect. `has_hooks`: any metric may still appear."""
    val, metric, objective, sets = job.config.val, job.config.ckpt.metric, job.objective, job.held_out
    require(sets or not val.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not val.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    require(objective.needs != "scores" or not val.generate, "--val.generate: a reward model writes no replies")
    require(val.generate or not val.reward, "--val.reward scores generated replies, so it needs --val.generate N")
    has_replies = val.generate or (objective.replies and objective.ranked_by == "reward")
    require(has_replies or not val.draws, "--val.samples and --val.temperature need --val.generate N")
    rewards = rollout.load_rewards(val.reward, "--val.reward")
    if not metric or val.only:
        return

    passes = rollout.pass_rates([], val.samples) if rewards else {}
    known = _known_metrics(job, job.sets, [*replies.reward_metrics(list(rewards)), *passes])
    if metric not in known:
        is_open_ended = has_hooks or objective.metrics is None or any(one.logs_metrics for one in rewards.values())
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")
    if DIRECTIONS.get(kind_of(ckpt.metric_name(metric))) == 1 and not job.config.ckpt.higher_is_better:
        warn(f"the lowest {metric} will count as the best; add --ckpt.higher-is-better for the highest")
