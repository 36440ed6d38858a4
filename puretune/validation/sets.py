"""One validation: the objective on every held-out set, and then sampled replies with their rewards.

`check` refuses, at the start, options for validation and ranking that could have no effect.
"""

import re
from collections import Counter
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

import ckpt
import data
import parallel
from puretune import feeds, launch, rollout
from grad import Params
from hooks import STEP_METRICS, Dispatcher, Metrics
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.rollout import Reward, Sample
from puretune.scores import beside, under
from puretune.validation import breakdown
from puretune.validation.breakdown import Shown
from safeio import require, warn


class _Result(NamedTuple):
    """What one batch has given."""

    set_name: str
    sums: Metrics  # the objective's sums, over all ranks
    observed: dict[str, Any]  # the feed's metrics
    added: Metrics  # the metrics that hooks have added


class Validated(NamedTuple):
    metrics: Metrics
    losses: dict[str, list[Shown]]  # under --val.only: each set's rows with their losses, or its samples


def groups(names: list[str], is_alone: bool) -> dict[str, list[str]]:
    """The sets that each prefix of a metric covers. Outside a run, the unnamed set gets its own if there are others."""
    reports_all = is_alone and len(names) > 1
    return {"val": names} | {f"val/{name}": [name] for name in names if name != "val" or reports_all}


def _means(results: list[_Result]) -> Metrics:
    totals: Any = Counter()
    for result in results:
        totals.update(result.sums)
    return breakdown.averages(totals) | feeds.means([result.observed for result in results])


def _added_by_hooks(results: list[_Result]) -> Metrics:
    """A metric that hooks gave for each batch is averaged as the loss is: weighted by the batches' counts."""
    means = {}
    for name in dict.fromkeys(name for result in results for name in result.added):
        having = [result for result in results if name in result.added]
        weights = [result.sums.get("count") or 1 for result in having]
        means[name] = float(np.average([result.added[name] for result in having], weights=weights))
    return means


def _in_turn(lists: list[list[Any]], count: int) -> list[Any]:
    """The first item of each list, then the second of each, and so on, up to `count` items."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None][:count]


def _first_places(sets: dict[str, data.Dataset], count: int) -> list[tuple[str, int]]:
    """(a set's name, a row's index) for the first `count` rows, which are taken from the sets in turn."""
    by_set = [[(name, i) for i in range(min(len(dataset.members), count))] for name, dataset in sets.items()]
    return _in_turn(by_set, count)


def validate(
    job: Job, params: Params, step: int, emit: Dispatcher, feed: feeds.Feed | None, feed_state: Any = None
) -> Validated:
    """The loss is the total loss over the total count, with each row once. The weights are those after `step`."""
    sets, val, size, seed = job.held_out, job.config.val, job.config.batch_size, job.config.seed
    to_show = max(job.config.conversations, val.generate)
    work = [(name, i + 1) for name, dataset in sets.items() for i in range(data.steps_per_epoch(dataset, size))]
    if not work:
        return Validated({}, {})

    results: list[_Result] = []
    tables: dict[str, list[Shown]] = {name: [] for name in sets}
    losses: dict[str, list[Shown]] = {name: [] for name in sets}
    added_first = emit("pre_validation", batch_count=len(work))
    is_hidden = None if val.only and job.world.rank == 0 else True
    for index, (name, number) in enumerate(tqdm(work, "evaluating", delay=2, leave=False, disable=is_hidden), 1):
        progress = {"batch_index": index, "batch_count": len(work)}
        added = emit("pre_validation_step", None, **progress)
        launch.seed_all(hash((seed, 0, index)))  # each validation draws the same numbers
        rows = data.batch_at(sets[name], size, None, number)
        fed = feeds.call(job, feed, params, rows, step, "val", feed_state) if feed else feeds.Fed(rows, {})
        batches = job.deal(fed.rows) if fed.rows else []
        sums, values = breakdown.value_with_hits(job, params, batches)
        result = _Result(name, parallel.add_up_named(job.world, sums), fed.metrics, added)
        if len(tables[name]) < to_show:
            tables[name] += breakdown.table(job, fed, batches, values)
        if val.only:
            losses[name] += breakdown.table(job, fed, batches, values, in_brief=True)
        added |= emit("post_validation_step", under("val", _means([result])), **progress)
        results.append(result)

    shown = _in_turn(list(tables.values()), to_show)
    rewards = rollout.load_rewards(val.reward, "--val.reward")
    replies, logged = _generate(job, params, rewards, step) if val.generate else ([], {})
    shown = _with_replies(shown, [rollout.table_entry(job.tokenizer, reply) for reply in replies], val.samples)

    metrics: Metrics = {}
    for prefix, names in groups(list(sets), val.only).items():
        of_rows = _means([result for result in results if result.set_name in names])
        theirs = [reply for reply, name in zip(replies, sets_of_replies(job), strict=True) if name in names]
        of_replies = feeds.means([_figures(theirs, rewards, val.samples)])
        # A feed may have sampled too. Then `truncated` is of the replies that were scored.
        metrics |= under(prefix, of_rows | of_replies if val.reward else of_replies | of_rows)
    has_rewards = val.reward or any("reward" in result.observed for result in results)
    require("val/reward" in metrics or not has_rewards, f"at step {step}, every reward is None on the validation rows")
    ours = {"loss", "perplexity", *(name.removeprefix("val/") for name in metrics)}
    metrics |= under("val", beside(ours, logged)) | added_first | _added_by_hooks(results)
    metrics |= emit("post_validation", metrics, batch_count=len(work))
    emit("metrics", metrics)
    if shown:
        emit("conversations", rows=[{"step": step, "split": "val", **entry} for entry in shown])
    return Validated(metrics, losses)


# Replies, which are sampled and scored as GRPO's episodes are


def _generate(job: Job, params: Params, rewards: dict[str, Reward], step: int) -> tuple[list[Sample], Metrics]:
    """--val.samples replies to each of --val.generate rows; and the metrics that the rewards have logged."""
    val = job.config.val
    rows = [data.row(job.held_out[name], i) for name, i in _first_places(job.held_out, val.generate)]
    config, seeds = SampleConfig(val.max_new_tokens, val.drawn_at), rollout.seeds(job.config.seed, step, "val", rows)
    episodes = rollout.play(job, params, rows, seeds, config, val.samples)
    scores, logged = rollout.scorer(job, rewards, for_validation=True)(episodes, step)
    return list(map(Sample, episodes, scores)), logged


def sets_of_replies(job: Job) -> list[str]:
    """For each reply that a validation generates, the name of its row's set."""
    val = job.config.val
    return [name for name, _ in _first_places(job.held_out, val.generate) for _ in range(val.samples)]


def _figures(replies: list[Sample], rewards: dict[str, Reward], samples: int) -> dict[str, Any]:
    found = rollout.reward_figures(replies, rewards, samples) if rewards else {}
    if len(rewards) == 1:  # which is then `reward` itself
        del found[f"reward/{next(iter(rewards))}"]
    return found | {"truncated": [reply.episode.was_cut for reply in replies]}


def _with_replies(shown: list[Shown], replies: list[Shown], samples: int) -> list[Shown]:
    """A row's only reply joins its entry. Several replies, or any beside a feed's samples, get their own entries."""
    if samples == 1 and not any("reply" in entry for entry in shown):
        return [reply | entry for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    return replies + shown


# Checks at the start


def _known_metrics(job: Job, of_replies: list[str]) -> list[str]:
    """The metrics that the run itself logs, as --ckpt.metric spells them."""
    sets, own = job.sets, ["loss", *(job.objective.metrics or ())]
    validated = [*own, *of_replies]
    if breakdown.has_token_accuracy(job):
        validated.append("token_accuracy")
    trained = [*own, *STEP_METRICS]
    if breakdown.has_loss_by_source(job.objective):
        trained += [f"{name}/loss" for name in data.files_by_source(sets["train"])]
    prefixes = ["val:"] if len(sets) > 1 else []
    prefixes += [f"val:{name}/" for name in sets if name not in ("train", "val")]
    known = [prefix + name for prefix in prefixes for name in validated] + [f"train:{name}" for name in trained]
    return list(dict.fromkeys(known))


def check(job: Job, has_hooks: bool) -> None:
    """Refuse options that could never have an effect. With hooks, a metric of any name may still appear."""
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

    known = _known_metrics(job, list(_figures([], rewards, val.samples)) if val.generate else [])
    if metric not in known:
        of_each = [name for name in known if name.startswith(f"{metric}/")]
        require(not of_each, f"--ckpt.metric {metric} cannot appear; name one of {', '.join(of_each)}")
        has_more = objective.metrics is None or "..." in objective.metrics
        is_open_ended = has_hooks or has_more or any(reward.logs_metrics for reward in rewards.values())
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")
    if ckpt.direction(job.config.ckpt) < ckpt.DIRECTIONS.get(ckpt.kind_of(ckpt.metric_name(metric)), -1):
        warn(f"the lowest {metric} will count as the best; add --ckpt.higher-is-better for the highest")
