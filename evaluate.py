"""Validation: the loss over each set, and the rows, replies and rewards that are logged as conversations."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import chat
import data
import grad
import parallel
import sample
from grad import Batch, Params
from hooks import Dispatcher, Metrics
from job import Job
from pack import Row
from parallel import World
from safeio import require

Reward = Callable[[str, dict[str, Any]], float]  # (the model's reply, the row as it is in its file) -> score
_STEP_METRICS = ["loss", "grad_norm", "lr", "skipped", "tokens", "computed_tokens", "trained_tokens", "step_seconds"]
_STEP_METRICS += ["flops", "data_seconds", "data_wait_share", "peak_memory_gb", "tflops_per_device", "mfu"]
_STEP_METRICS += ["tokens_per_second", "computed_tokens_per_second", "trained_tokens_per_second"]


@dataclass(frozen=True)
class ValConfig:
    """When to validate, and what to generate. The last step is always validated."""

    every_steps: int = 0
    """Validate every N steps; 0 for never."""
    every_epochs: int = 1
    """Validate at the end of every Nth epoch; 0 for never."""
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
        for name, least in {
            "every_steps": 0,
            "every_epochs": 0,
            "generate": 0,
            "max_rows": 1,
            "max_new_tokens": 1,
        }.items():
            value = getattr(self, name)
            require(value is None or value >= least, f"--val.{name.replace('_', '-')} must be at least {least}")


class Engine(NamedTuple):
    """How this process computes, in training and in validation."""

    world: World
    transport: grad.Transport
    deal: Callable[[Sequence[Row]], list[Batch]]  # a step's rows -> this rank's micro-batches, on its device
    loss: grad.Loss


def check(job: Job, config: ValConfig, metric: str | None, open_ended: bool) -> None:
    """Refuse options that can have no effect. `open_ended`: a user's hook or loss may add metrics of any name."""
    names = [name for name in job.sets if name != "train"]
    require(names or not config.generate, "--val.generate needs --data.val or --data.val-fraction")
    require(job.net.arch or not config.generate, "--val.generate needs model.py's decoder, which has a KV cache")
    require(config.generate or not config.reward, "--val.reward scores generated replies, so it needs --val.generate N")
    known = (
        [f"train:{name}" for name in _STEP_METRICS] + ["val:loss"] * bool(names) + ["val:reward"] * bool(config.reward)
    )
    known += [f"val:{name}/loss" for name in names if name != "val"]
    could_appear = open_ended and re.match("(train|val):." if names else "train:.", metric or "")
    require(
        not metric or metric in known or could_appear,
        f"--ckpt.metric {metric} cannot appear; this run has {', '.join(known)}",
    )


def add_over_ranks(world: World, sums: grad.Sums) -> Metrics:
    names = sorted(sums)
    return dict(zip(names, parallel.add_up(world, [float(sums[name]) for name in names]), strict=True))


def averages(totals: Metrics, prefix: str) -> Metrics:
    """The loss and its metrics are sums until here, where each is divided once."""
    return {prefix + name: total / (totals["count"] or 1) for name, total in totals.items() if name != "count"}


def row_losses(world: World, rows: Sequence[Row], batches: list[Batch], logprobs: list[Tensor]) -> list[float]:
    """Each row's mean cross-entropy, whichever rank computed it."""
    totals = torch.zeros(len(rows), dtype=torch.float64)
    for batch, values in zip(batches, logprobs, strict=True):
        slots = torch.tensor([row.slot for row in batch["rows"]])[batch["target_row"].cpu()]
        totals.index_add_(0, slots, -batch["weight"] * values.cpu().double().view(len(slots), -1)[:, 0])
    counts = [sum(int(sequence.trained.sum()) for sequence in row.sequences) for row in rows]
    return [total / count for total, count in zip(parallel.add_up(world, totals.tolist()), counts, strict=True)]


def conversation(job: Job, step: int, split: str, row: Row, loss: float) -> dict[str, Any]:
    text = "\n\n".join(chat.decode(job.tokenizer, sequence.ids) for sequence in row.sequences)
    return {"step": step, "split": split, "file": row.file, "line": row.line, "text": text, "loss": loss}


def _replies(job: Job, config: ValConfig, engine: Engine, params: Params, rows: list[Row]) -> list[dict[str, str]]:
    """Generate each row's last trained reply. Where every token is trained, continue from the middle."""
    cuts = []
    for ids, trained in (row.sequences[0] for row in rows):
        starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
        cuts.append(int(starts[-1]) if starts[-1] > 1 else max(len(ids) // 2, 1))
    prompts = [row.sequences[0].ids[:cut].tolist() for row, cut in zip(rows, cuts, strict=True)]
    stops = job.tokenizer.stops

    def all_done(done: bool) -> bool:
        return not parallel.add_up(engine.world, [not done])[0]

    made = sample.generate(
        job.net, params, prompts, stops, config.max_new_tokens, transport=engine.transport, agree=all_done
    )
    return [
        {
            "prompt": chat.decode(job.tokenizer, prompt),
            "reply": chat.decode(job.tokenizer, [t for t in reply if t not in stops]),
        }
        for prompt, reply in zip(prompts, made, strict=True)
    ]


def validate(
    job: Job,
    config: ValConfig,
    engine: Engine,
    batch_size: int,
    logged: int,
    reward: Reward | None,
    params: Params,
    emit: Dispatcher,
) -> Metrics:
    """Total loss over total count, each row once. The first `logged` rows, taken from the sets in turn, are shown."""
    sets = {name: dataset for name, dataset in job.sets.items() if name != "train"}
    if not sets:
        return {}
    work = [(name, i + 1) for name, dataset in sets.items() for i in range(data.steps_per_epoch(dataset, batch_size))]
    totals: dict[str, Metrics] = {name: {} for name in sets}
    first: dict[str, list[tuple[Row, float]]] = {name: [] for name in sets}
    logged, step = max(logged, config.generate), emit.now.step
    emit("pre_validation", batch_count=len(work))
    for index, (name, number) in enumerate(work, 1):
        emit("pre_validation_step", batch_index=index, batch_count=len(work))
        batches = engine.deal(rows := data.batch_at(sets[name], batch_size, None, number))
        values, sums = [grad.forward(job.net.stages, params, batch, engine.transport) for batch in batches], {}  # type: ignore[var-annotated]
        for batch, logprobs in zip(batches, values, strict=True):
            sums = grad.add_loss(sums, engine.loss(logprobs, batch), batch["weight"])
        sums = add_over_ranks(engine.world, sums)
        totals[name] = {key: totals[name].get(key, 0.0) + value for key, value in sums.items()}
        if len(first[name]) < logged:
            first[name] += zip(rows, row_losses(engine.world, rows, batches, values), strict=True)
        emit("post_validation_step", averages(sums, "val/"), batch_index=index, batch_count=len(work))

    metrics = averages({key: sum(total[key] for total in totals.values()) for key in sums}, "val/")
    for name in [name for name in sets if name != "val"]:
        metrics |= averages(totals[name], f"val/{name}/")
    chosen = [pair for pair in chain.from_iterable(zip_longest(*first.values())) if pair][:logged]
    shown = [conversation(job, step, "val", row, loss) for row, loss in chosen]
    asked = [row for row, _ in chosen[: config.generate]]
    for start in range(0, len(asked), batch_size):
        for entry, reply in zip(
            shown[start:], _replies(job, config, engine, params, asked[start : start + batch_size]), strict=False
        ):
            entry |= reply
    if reward:
        pairs = list(zip(shown, asked, strict=False))
        scores = parallel.on_leader(
            engine.world, lambda: [float(reward(entry["reply"], json.loads(row.record))) for entry, row in pairs]
        )
        for entry, score in zip(shown, scores, strict=False):
            entry["reward"] = score
        metrics["val/reward"] = sum(scores) / len(scores)
    metrics |= emit("post_validation", metrics, batch_count=len(work))
    emit("metrics", metrics)
    if shown:
        emit("conversations", rows=shown)
    return metrics
