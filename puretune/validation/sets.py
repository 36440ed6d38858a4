"""One validation: the objective over every set, a batch at a time, and then the replies."""

from collections import Counter
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import parallel
from puretune import feeds
from grad import Batch, Params
from hooks import Dispatcher, Metrics
from pack import Row
from puretune.job import Job
from puretune.scores import beside, under
from puretune.template import Chat, decode
from puretune.validation import accuracy, breakdown
from puretune.validation.breakdown import Shown
from puretune.validation.replies import answer, mean_rewards, with_replies

_EXCERPT = 60


class _Result(NamedTuple):
    """Of one batch."""

    set_name: str
    sums: Metrics  # the objective's, over all ranks
    observed: dict[str, Any]  # the feed's metrics
    added: Metrics  # by hooks


class Validated(NamedTuple):
    metrics: Metrics
    losses: dict[str, list[Shown]]  # for each set, its rows' places and losses, or its samples; only under --val.only


def groups(names: list[str], is_alone: bool) -> dict[str, list[str]]:
    """The sets that each prefix of a metric stands for. Outside a run, unnamed rows beside named sets get one too."""
    reports_all = is_alone and len(names) > 1
    return {"val": names} | {f"val/{name}": [name] for name in names if name != "val" or reports_all}


def _means(results: list[_Result]) -> Metrics:
    totals: Any = Counter()
    for result in results:
        totals.update(result.sums)
    return accuracy.averages(totals) | feeds.means([result.observed for result in results])


def _added_by_hooks(results: list[_Result]) -> Metrics:
    """A metric that hooks gave for batches is averaged over them as the loss is: by their counts."""
    means = {}
    for name in dict.fromkeys(name for result in results for name in result.added):
        having = [result for result in results if name in result.added]
        weights = [result.sums.get("count") or 1 for result in having]
        means[name] = float(np.average([result.added[name] for result in having], weights=weights))
    return means


def _in_turn(lists: list[list[Any]], count: int) -> list[Any]:
    """The first of each list, then the second of each, and so on."""
    return [item for item in chain.from_iterable(zip_longest(*lists)) if item is not None][:count]


def first_places(sets: dict[str, data.Dataset], count: int) -> list[tuple[str, int]]:
    """The first rows of the sets, taken in turn: each as its set's name and its place there."""
    by_set = [[(name, i) for i in range(min(len(dataset.members), count))] for name, dataset in sets.items()]
    return _in_turn(by_set, count)


def _start_of_targets(chat: Chat, row: Row) -> str:
    """A few words to know a row by, on one line."""
    ids, is_target = row.sequences[0]
    text = " ".join(decode(chat, ids[is_target][:_EXCERPT]).split())
    return text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}..."


def _losses(job: Job, fed: feeds.Fed, batches: list[Batch], values: list[Tensor]) -> list[Shown]:
    """If the feed has put samples in place of the rows, what it shows of those."""
    if fed.shown is not None:
        return list(fed.shown)
    numbers = breakdown.numbers_by_row(job, batches, values)
    places = [{"file": row.file, "line": row.line, "start": _start_of_targets(job.tokenizer, row)} for row in fed.rows]
    return [place | numbers[slot] for slot, place in enumerate(places) if "loss" in numbers[slot]]


def validate(job: Job, params: Params, step: int, emit: Dispatcher, feed: feeds.Feed | None) -> Validated:
    """Total loss over total count, each row once. `step` is that of the weights."""
    sets, feed = job.held_out, feed or feeds.unchanged
    val, size, seed = job.config.val, job.config.batch_size, job.config.seed
    to_show = max(job.config.log.conversations, val.generate)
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
        fed = feeds.Fed(*feed(params, data.batch_at(sets[name], size, None, number), step, "val"))
        batches = job.deal(fed.rows) if fed.rows else []
        sums, values = accuracy.value(job, params, batches)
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
        answers, logged = answer(job, val, seed, params, rows, step)
        replies = [(places[i // val.samples][0], reply) for i, reply in enumerate(answers)]
        shown = with_replies(shown, rows, answers)

    metrics: Metrics = {}
    for prefix, names in groups(list(sets), val.only).items():
        metrics |= under(prefix, _means([result for result in results if result.set_name in names]))
        metrics |= under(prefix, mean_rewards([reply for name, reply in replies if name in names], val.samples))
    ours = {"loss", "perplexity", *(name.removeprefix("val/") for name in metrics)}
    metrics |= under("val", beside(ours, logged)) | added_first | _added_by_hooks(results)
    metrics |= emit("post_validation", metrics, batch_count=len(work))
    emit("metrics", metrics)
    if shown:
        emit("conversations", rows=[{"step": step, "split": "val", **entry} for entry in shown])
    return Validated(metrics, losses)
