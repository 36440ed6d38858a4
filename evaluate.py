"""Validation: the loss over each set, and the rows, replies and rewards that are logged as conversations."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import grad
import launch
import parallel
import sample
from grad import Batch, Params
from hooks import Dispatcher, Metrics
from job import Job
from pack import Row
from rows import parse
from safeio.errors import UserError, require
from template import decode

Shown = dict[str, Any]  # a row as it is logged
_STEP_METRICS = ["loss", "grad_norm", "lr", "skipped", "tokens", "computed_tokens", "trained_tokens", "step_seconds"]
_STEP_METRICS += ["flops", "data_seconds", "data_wait_share", "peak_memory_gb", "tflops_per_device", "mfu"]
_STEP_METRICS += ["tokens_per_second", "computed_tokens_per_second", "trained_tokens_per_second"]


@dataclass(frozen=True)
class ValConfig:
    """When to validate, and what to generate. The last step is always validated."""

    every_steps: int = 0
    """Validate every N steps; 0 for never."""
    every_epochs: int | None = None
    """Validate at the end of every Nth epoch; 0 for never. None: each epoch, unless --val.every-steps is given."""
    at_start: bool = False
    """Validate before the first step."""
    max_rows: int | None = None
    """Use only the first N rows of each set."""
    generate: int = 0
    """Generate greedy replies to N validation rows."""
    max_new_tokens: int = 256
    """The longest reply to generate."""
    reward: str | None = None
    """FILE.py:NAME, a function (reply, row) -> float that scores each generated reply; gives val/reward."""

    def __post_init__(self) -> None:
        for name in ("every_steps", "every_epochs", "generate"):
            require((getattr(self, name) or 0) >= 0, f"--val.{name.replace('_', '-')} cannot be negative")
        require(self.max_rows is None or self.max_rows > 0, "--val.max-rows must be at least 1")
        require(self.max_new_tokens > 0, "--val.max-new-tokens must be at least 1")


def check(job: Job, has_hooks: bool) -> None:
    """Refuse, at the start, options that could never have an effect."""
    val, metric, sets = job.config.val, job.config.ckpt.metric, [name for name in job.sets if name != "train"]
    require(sets or not val.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not val.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    if val.reward:
        require(val.generate, "--val.reward scores generated replies, so it needs --val.generate N")
        launch.load_function(val.reward, "--val.reward")
    known = ["val:loss"] * bool(sets) + [f"val:{name}/loss" for name in sets if name != "val"]
    known += ["val:reward"] * bool(val.reward) + [f"train:{name}" for name in _STEP_METRICS]
    open_ended = has_hooks or job.loss is not grad.token_loss  # they may add metrics of any name
    if metric and metric not in known:
        may_appear = open_ended and re.match("(train|val):." if sets else "train:.", metric)
        require(may_appear, f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}")


def conversations(
    job: Job, step: int, split: str, rows: list[Row], batches: list[Batch], logprobs: list[Tensor]
) -> list[Shown]:
    """Each row as the template rendered it, with its own mean cross-entropy, whichever rank computed that."""
    totals = torch.zeros(len(rows), dtype=torch.float64)
    for batch, values in zip(batches, logprobs, strict=True):
        slots = torch.tensor([row.slot for row in batch["rows"]])[batch["target_row"].cpu()]
        totals.index_add_(0, slots, -batch["weight"] * values.cpu().double().view(len(slots), -1)[:, 0])
    shown = []
    for row, total in zip(rows, parallel.add_up(job.world, totals.tolist()), strict=True):
        text = "\n\n".join(decode(job.tokenizer, sequence.ids) for sequence in row.sequences)
        loss = total / sum(int(sequence.trained.sum()) for sequence in row.sequences)
        shown.append({"step": step, "split": split, "file": row.file, "line": row.line, "text": text, "loss": loss})
    return shown


def _prompt(row: Row) -> list[int]:
    """All that comes before a row's last trained reply. Where every token is trained, its first half."""
    ids, trained = row.sequences[0]
    start = np.flatnonzero(trained[1:] & ~trained[:-1])[-1] + 1
    return ids[: start if start > 1 else len(ids) // 2].tolist()


def _question(job: Job, row: Row) -> str | None:
    with suppress(UserError, AttributeError, IndexError):  # plain text, or a shape that only the user's code knows
        said: Any = parse(json.loads(row.record), job.config.data.fields)
        return [message["content"] for message in said.messages if message["role"] == "user"][-1]
    return None


def _add_replies(job: Job, params: Params, pairs: list[tuple[Row, Shown]]) -> None:
    def all_done(done: bool) -> bool:
        return not parallel.add_up(job.world, [not done])[0]

    val, prompts, stops = job.config.val, [_prompt(row) for row, _ in pairs], job.tokenizer.stops
    made = sample.generate(job.net, params, prompts, stops, val.max_new_tokens, transport=job.transport, agree=all_done)
    for (row, shown), prompt, reply in zip(pairs, prompts, made, strict=True):
        shown["prompt"] = _question(job, row) or decode(job.tokenizer, prompt)
        shown["reply"] = decode(job.tokenizer, [token for token in reply if token not in stops])
        if val.reward and job.world.rank == 0:
            reward = launch.load_function(val.reward, "--val.reward")
            shown["reward"] = float(reward(shown["reply"], json.loads(row.record)))


def validate(job: Job, params: Params, emit: Dispatcher) -> Metrics:
    """Total loss over total count, each row once. The rows that are shown are the sets' first, taken in turn."""
    config, size = job.config, job.config.batch_size
    to_show = max(config.log.conversations, config.val.generate)
    sets = {name: dataset for name, dataset in job.sets.items() if name != "train"}
    work = [(name, i + 1) for name, dataset in sets.items() for i in range(data.steps_per_epoch(dataset, size))]
    if not work:
        return {}
    totals: dict[str, Metrics] = {name: {} for name in sets}
    first: dict[str, list[tuple[Row, Shown]]] = {name: [] for name in sets}
    added = emit("pre_validation", batch_count=len(work))
    for index, (name, number) in enumerate(work, 1):
        added |= emit("pre_validation_step", batch_index=index, batch_count=len(work))
        batches, sums = job.deal(rows := data.batch_at(sets[name], size, None, number)), grad.Sums()
        logprobs = [grad.forward(job.net.stages, params, batch, job.transport) for batch in batches]
        for batch, values in zip(batches, logprobs, strict=True):
            sums = grad.add_loss(sums, job.loss(values, batch), batch["weight"])
        sums = parallel.add_up_named(job.world, sums)
        totals[name] = {key: totals[name].get(key, 0.0) + value for key, value in sums.items()}
        if len(first[name]) < to_show:
            first[name] += zip(rows, conversations(job, emit.now.step, "val", rows, batches, logprobs), strict=True)
        of_batch = {f"val/{key}": value for key, value in grad.averages(sums).items()}
        added |= emit("post_validation_step", of_batch, batch_index=index, batch_count=len(work))

    groups = {"val": {key: sum(total[key] for total in totals.values()) for key in sums}}
    groups |= {f"val/{name}": total for name, total in totals.items() if name != "val"}
    metrics = {f"{group}/{key}": x for group, total in groups.items() for key, x in grad.averages(total).items()}
    pairs = [pair for pair in chain.from_iterable(zip_longest(*first.values())) if pair][:to_show]
    asked = pairs[: config.val.generate]
    for start in range(0, len(asked), size):
        _add_replies(job, params, asked[start : start + size])
    if config.val.reward:
        metrics["val/reward"] = parallel.on_leader(job.world, lambda: sum(s["reward"] for _, s in asked) / len(asked))
    metrics |= added | emit("post_validation", metrics | added, batch_count=len(work))
    emit("metrics", metrics)
    if pairs:
        emit("conversations", rows=[shown for _, shown in pairs])
    return metrics
