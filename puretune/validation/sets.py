"""One validation: the objective on every held-out set, and then sampled replies with their rewards.

`check` refuses, at the start, options for validation and ranking that could have no effect.
"""

import re
from collections import Counter
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import ckpt
import data
import parallel
from puretune import feeds, rollout
from grad import Batch, Params
from hooks import STEP_METRICS, Dispatcher, Metrics
from pack import Row
from puretune.decoding import SampleConfig
from puretune.job import Job
from puretune.rows import Conversation
from puretune.rows.prompts import question_of
from puretune.scores import beside, under
from puretune.template import Chat, decode
from puretune.validation import breakdown
from puretune.validation.breakdown import Shown
from safeio import require, warn

_EXCERPT = 60  # characters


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


def first_places(sets: dict[str, data.Dataset], count: int) -> list[tuple[str, int]]:
    """(a set's name, a row's index) for the first `count` rows, which are taken from the sets in turn."""
    by_set = [[(name, i) for i in range(min(len(dataset.members), count))] for name, dataset in sets.items()]
    return _in_turn(by_set, count)


def _start_of_targets(chat: Chat, row: Row) -> str:
    """A few words by which to recognise a row, on one line."""
    ids, is_target = row.sequences[0]
    text = " ".join(decode(chat, ids[is_target][:_EXCERPT]).split())
    return text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}..."


def _losses(job: Job, fed: feeds.Fed, batches: list[Batch], values: list[Tensor]) -> list[Shown]:
    """Each row's loss; or, if the feed has put samples in place of the rows, its entries for those."""
    if fed.shown is not None:
        return list(fed.shown)
    numbers = breakdown.numbers_by_row(job, batches, values)
    places = [{"file": row.file, "line": row.line, "start": _start_of_targets(job.tokenizer, row)} for row in fed.rows]
    return [place | numbers[slot] for slot, place in enumerate(places) if "loss" in numbers[slot]]


def validate(job: Job, params: Params, step: int, emit: Dispatcher, feed: feeds.Feed | None) -> Validated:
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
    for index, (name, number) in enumerate(work, 1):
        progress = {"batch_index": index, "batch_count": len(work)}
        added = emit("pre_validation_step", None, **progress)
        torch.manual_seed(hash((seed, 0, index)))  # each validation draws the same numbers
        rows = data.batch_at(sets[name], size, None, number)
        fed = feeds.Fed(*feed(params, rows, step, "val")) if feed else feeds.Fed(rows, {})
        batches = job.deal(fed.rows) if fed.rows else []
        sums, values = breakdown.value_with_hits(job, params, batches)
        result = _Result(name, parallel.add_up_named(job.world, sums), fed.metrics, added)
        if len(tables[name]) < to_show:
            tables[name] += breakdown.table(job, fed, batches, values)
        if val.only:
            losses[name] += _losses(job, fed, batches, values)
        added |= emit("post_validation_step", under("val", _means([result])), **progress)
        results.append(result)

    shown = _in_turn(list(tables.values()), to_show)
    replies: list[tuple[str, Shown]] = []  # each with its set's name
    logged: Metrics = {}
    if val.generate:
        places = first_places(sets, val.generate)
        rows = [data.row(sets[name], i) for name, i in places]
        answers, logged = _sample_replies(job, params, rows, step)
        replies = [(places[i // val.samples][0], reply) for i, reply in enumerate(answers)]
        shown = _with_replies(shown, rows, answers)

    metrics: Metrics = {}
    for prefix, names in groups(list(sets), val.only).items():
        metrics |= under(prefix, _means([result for result in results if result.set_name in names]))
        metrics |= under(prefix, _mean_rewards([reply for name, reply in replies if name in names], val.samples))
    ours = {"loss", "perplexity", *(name.removeprefix("val/") for name in metrics)}
    metrics |= under("val", beside(ours, logged)) | added_first | _added_by_hooks(results)
    metrics |= emit("post_validation", metrics, batch_count=len(work))
    emit("metrics", metrics)
    if shown:
        emit("conversations", rows=[{"step": step, "split": "val", **entry} for entry in shown])
    return Validated(metrics, losses)


# Replies, which are sampled and scored as GRPO's episodes are


def _reward_metrics(names: list[str]) -> list[str]:
    """What is logged for these rewards: their sum, and each of them if there are several."""
    each = [f"reward/{name}" for name in names] if len(names) > 1 else []
    return ["reward", *each] if names else []


def _sample_replies(job: Job, params: Params, rows: list[Row], step: int) -> tuple[list[Shown], Metrics]:
    """--val.samples replies to each row, with their rewards; and the metrics that the rewards have logged."""
    val = job.config.val
    config, seeds = SampleConfig(val.max_new_tokens, val.drawn_at), rollout.seeds(job.config.seed, step, "val", rows)
    episodes = rollout.play(job, params, rows, seeds, config, val.samples)
    replies: list[Shown] = []
    for episode in episodes:
        asked = question_of(episode.prompt)
        if isinstance(episode.prompt, Conversation):
            asked = next((one["content"] for one in episode.prompt.messages[::-1] if one["role"] == "user"), asked)
        replies.append({"prompt": asked, "reply": episode.last_reply})
    if not val.reward:
        return replies, {}
    rewards = rollout.load_rewards(val.reward, "--val.reward")
    scores, logged = rollout.scorer(job, rewards, for_validation=True)(episodes, step)
    for reply, score in zip(replies, scores, strict=True):
        reply.update(zip(_reward_metrics(list(rewards)), [score.total, *score.by_name.values()], strict=False))
        reply.update(beside({*reply, "step", "split", "file", "line", "text", "loss"}, score.columns))
    for name in rewards:
        if all(score.by_name[name] is None for score in scores):
            warn(f"at step {step}, the reward {name} is None for every reply")
    return replies, logged


def _mean_rewards(replies: list[Shown], samples: int) -> Metrics:
    """Each reward's mean over the replies that it applies to; and pass@k, from each row's `samples` replies."""
    numbers = [{name: value for name, value in reply.items() if isinstance(value, float)} for reply in replies]
    totals = [reply.get("reward") for reply in replies]
    by_row = [totals[start : start + samples] for start in range(0, len(totals), samples)]
    return feeds.means([*numbers, rollout.pass_rates(by_row, samples)])


def _with_replies(shown: list[Shown], rows: list[Row], replies: list[Shown]) -> list[Shown]:
    """A row's only reply joins its entry. Several replies, or any beside a feed's samples, get their own entries."""
    if len(replies) == len(rows) and not any("reply" in entry for entry in shown):
        return [entry | reply for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    places = [
        {"file": row.file, "line": row.line, "text": ""} for row in rows for _ in range(len(replies) // len(rows))
    ]
    return [place | reply for place, reply in zip(places, replies, strict=True)] + shown


# Checks at the start


def _known_metrics(job: Job, rewarded: list[str]) -> list[str]:
    """The metrics that the run itself logs, as --ckpt.metric spells them."""
    sets, own = job.sets, ["loss", *(job.objective.metrics or ())]
    validated = [*own, *rewarded]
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

    passes = rollout.pass_rates([], val.samples) if rewards else {}
    known = _known_metrics(job, [*_reward_metrics(list(rewards)), *passes])
    if metric not in known:
        is_open_ended = has_hooks or objective.metrics is None or any(one.logs_metrics for one in rewards.values())
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")
    if ckpt.direction(job.config.ckpt) < ckpt.DIRECTIONS.get(ckpt.kind_of(ckpt.metric_name(metric)), -1):
        warn(f"the lowest {metric} will count as the best; add --ckpt.higher-is-better for the highest")
