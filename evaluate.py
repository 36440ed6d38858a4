"""Validation: the objective over each set, and the rows, replies and rewards that are logged as conversations."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import decoding
import feeds
import grad
import launch
import parallel
from grad import Batch, Params
from hooks import STEP_METRICS, Dispatcher, Metrics
from job import Job
from options import ValConfig as ValConfig
from pack import Row
from rows import Fields, parse
from safeio.errors import UserError, require
from template import decode
from vision._records import take_pictures

Shown = dict[str, Any]  # a row as it is logged


def check(job: Job, has_hooks: bool) -> None:
    """Refuse, at the start, options that could never have an effect."""
    val, metric, objective = job.config.val, job.config.ckpt.metric, grad.as_objective(job.loss)
    sets = [name for name in job.sets if name != "train"]
    require(sets or not val.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not val.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    require(objective.needs != "scores" or not val.generate, "--val.generate: a reward model writes no replies")
    if val.reward:
        require(val.generate, "--val.reward scores generated replies, so it needs --val.generate N")
        launch.load_function(val.reward, "--val.reward")

    own = ["loss", *(objective.metrics or ())]
    groups = ["val:"] * bool(sets) + [f"val:{name}/" for name in sets if name != "val"]
    known = [group + name for group in groups for name in own] + ["val:reward"] * bool(val.reward)
    known += [f"train:{name}" for name in dict.fromkeys([*own, *STEP_METRICS])]
    if metric and metric not in known:
        is_open_ended = has_hooks or objective.metrics is None  # they may add metrics of any name
        may_appear = is_open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")


def _mean_loss(logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
    rows_N = batch["target_row"]
    logprobs = logprobs.double().view(len(rows_N), -1)[:, 0]
    return {"loss": -logprobs.new_zeros(len(batch["rows"])).index_add(0, rows_N, logprobs) / rows_N.bincount()}


def conversations(
    job: Job, step: int, split: str, rows: list[Row], batches: list[Batch], logprobs: list[Tensor]
) -> list[Shown]:
    """Each row as the template rendered it, with its own loss, whichever rank computed that."""
    by_row = grad.as_objective(job.loss).by_row or _mean_loss
    mine = {}
    for batch, values in zip(batches, logprobs, strict=True):
        columns = {name: column.tolist() for name, column in by_row(values, batch).items()}
        for i, row in enumerate(batch["rows"] if batch["weight"] else []):
            mine[row.slot] = {name: column[i] for name, column in columns.items()}
    numbers = {slot: found for of_rank in parallel.collect(job.world, mine) for slot, found in of_rank.items()}
    shown = []
    for slot, row in enumerate(rows):
        text = "\n\n".join(decode(job.tokenizer, sequence.ids) for sequence in row.sequences)
        shown.append({"step": step, "split": split, "file": row.file, "line": row.line, "text": text, **numbers[slot]})
    return shown


def table(job: Job, step: int, split: str, fed: feeds.Fed, batches: list[Batch], values: list[Tensor]) -> list[Shown]:
    """What the feed wants shown of a batch, or else its rows."""
    if fed.shown is None:
        return conversations(job, step, split, fed.rows, batches, values)
    return [{"step": step, "split": split, **shown} for shown in fed.shown]


def _question(row: Row, fields: Fields) -> str | None:
    with suppress(UserError, AttributeError, IndexError):  # plain text, or a shape that only the user's code knows
        said: Any = parse(take_pictures(json.loads(row.record))[0], fields)
        return [message["content"] for message in said.messages if message["role"] == "user"][-1]
    return None


def _replies(job: Job, params: Params, rows: list[Row]) -> list[Shown]:
    """A greedy reply to each row. The ranks share the work."""
    world, chat, prompts = job.world, job.tokenizer, [feeds.prompt_ids(row) for row in rows]
    mine, pictures = prompts[world.rank :: world.size], [row.pictures for row in rows[world.rank :: world.size]]
    greedy = decoding.SampleConfig(job.config.val.max_new_tokens, temperature=0)
    agree, seeds = partial(parallel.all_agree, world), [[0]] * len(mine)
    made = decoding.sample(job.net, params, mine, seeds, chat.stops, greedy, job.transport, agree, pictures)
    by_rank, shown = parallel.collect(world, made), []
    for i, (row, prompt) in enumerate(zip(rows, prompts, strict=True)):
        reply = by_rank[i % world.size][i // world.size]
        asked = _question(row, job.config.data.fields) or decode(chat, prompt)
        shown.append({"prompt": asked, "reply": decode(chat, reply.words)})
    return shown


def _rewards(address: str, rows: list[Row], replies: list[Shown]) -> list[float]:
    reward: Callable[[str, Any], float] = launch.load_function(address, "--val.reward")
    rewards = []
    for row, shown in zip(rows, replies, strict=True):
        try:
            rewards.append(float(reward(shown["reply"], json.loads(row.record))))
        except Exception as error:
            error.add_note(f"--val.reward {address} failed on {row.file}:{row.line}")
            raise
    return rewards


def _with_replies(shown: list[Shown], rows: list[Row], replies: list[Shown], step: int) -> list[Shown]:
    """Each reply joins its row's entry. If a feed shows samples in place of the rows, it gets an entry of its own."""
    if not any("reply" in entry for entry in shown):
        return [entry | reply for entry, reply in zip(shown, replies, strict=False)] + shown[len(replies) :]
    places = [{"step": step, "split": "val", "file": row.file, "line": row.line, "text": ""} for row in rows]
    return [place | reply for place, reply in zip(places, replies, strict=True)] + shown


class _Result(NamedTuple):
    """Of one batch."""

    set_name: str
    sums: Metrics  # the objective's, over all ranks
    observed: dict[str, Any]  # the feed's metrics
    added: Metrics  # by hooks


def _metrics(prefix: str, results: list[_Result]) -> Metrics:
    totals: Metrics = {}
    for result in results:
        for name, value in result.sums.items():
            totals[name] = totals.get(name, 0.0) + value
    metrics = grad.averages(totals) | feeds.means([result.observed for result in results])
    return {f"{prefix}/{name}": value for name, value in metrics.items()}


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


def validate(job: Job, params: Params, emit: Dispatcher, feed: feeds.Feed = feeds.unchanged) -> Metrics:
    """Total loss over total count, each row once. The rows that are shown are the sets' first, taken in turn."""
    val, size, step = job.config.val, job.config.batch_size, emit.now.step
    to_show = max(job.config.log.conversations, val.generate)
    sets = {name: dataset for name, dataset in job.sets.items() if name != "train"}
    work = [(name, i + 1) for name, dataset in sets.items() for i in range(data.steps_per_epoch(dataset, size))]
    if not work:
        return {}

    results: list[_Result] = []
    tables: dict[str, list[Shown]] = {name: [] for name in sets}
    added_first = emit("pre_validation", batch_count=len(work))
    for index, (name, number) in enumerate(work, 1):
        added = emit("pre_validation_step", batch_index=index, batch_count=len(work))
        torch.manual_seed(hash((job.config.seed, 0, index)))  # each validation draws the same numbers
        fed = feeds.Fed(*feed(params, data.batch_at(sets[name], size, None, number), step, "val"))
        batches = job.deal(fed.rows) if fed.rows else []
        sums, values = grad.value(job.net.stages, params, batches, job.loss, job.transport)
        result = _Result(name, parallel.add_up_named(job.world, sums), fed.metrics, added)
        if len(tables[name]) < to_show:
            tables[name] += table(job, step, "val", fed, batches, values)
        added |= emit("post_validation_step", _metrics("val", [result]), batch_index=index, batch_count=len(work))
        results.append(result)

    metrics = _metrics("val", results)
    for name in sets:
        if name != "val":
            metrics |= _metrics(f"val/{name}", [result for result in results if result.set_name == name])
    shown = _in_turn(list(tables.values()), to_show)
    if val.generate:
        rows = _in_turn([data.batch_at(dataset, val.generate, None, 1) for dataset in sets.values()], val.generate)
        replies = _replies(job, params, rows)
        if val.reward:
            rewards = parallel.on_leader(job.world, partial(_rewards, val.reward, rows, replies))
            replies = [reply | {"reward": reward} for reply, reward in zip(replies, rewards, strict=True)]
            metrics["val/reward"] = sum(rewards) / len(rewards)
        shown = _with_replies(shown, rows, replies, step)

    metrics |= added_first | _added_by_hooks(results)
    metrics |= emit("post_validation", metrics, batch_count=len(work))
    emit("metrics", metrics)
    if shown:
        emit("conversations", rows=shown)
    return metrics
