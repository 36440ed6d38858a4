"""A feed turns a step's rows into the rows that are trained, with the help of the current weights.

A feed may sample new rows, or add numbers to the rows that it is given. It runs on every rank, in validation too, and
must return the same rows on each rank. The functions here get it further rows, and the model's numbers for its rows.
"""

import inspect
import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

import grad
import pack
import parallel
from puretune import chat, hf
from data import DataConfig
from grad import Batch, Carry, Params, Stage
from hooks import is_signalled
from pack import Row
from puretune.job import Job
from puretune.prepare import PROMPTS
from puretune.template import Message
from safeio import Interrupted, UserError, require


class Fed(NamedTuple):
    """What a feed returns. A plain (rows, metrics) will do."""

    rows: list[Row]  # in validation there may be none
    metrics: dict[str, float | Sequence[float]]  # a list is averaged; in validation, over all batches together
    shown: Sequence[dict[str, Any]] | None = None  # for the conversation tables, in place of the rows themselves
    state: Any = None  # for a feed with a parameter `state`, which gets this at its next call, after a resume too


Feed = Callable[..., Fed | tuple[list[Row], dict[str, Any]]]  # (weights, rows, step, split), and perhaps `state`
BuildFeed = Callable[[Job], Feed]  # called once, before the training state is loaded


def _copied(state: Any) -> Any:
    """A feed's state as a checkpoint would give it back, so that a resume changes nothing."""
    if isinstance(state, Tensor):
        return state.detach().clone()
    if isinstance(state, dict) and all(isinstance(key, str) for key in state):
        return {key: _copied(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return list(map(_copied, state))
    if isinstance(state, np.generic):
        return _copied(state.item())
    if not isinstance(state, str | int | float | None):
        allowed = "JSON values and tensors, in lists and in dicts with text for keys"
        raise UserError(f"a feed's state can hold only {allowed}, and not {reprlib.repr(state)}")
    return state


def takes_state(feed: Feed | None) -> bool:
    return feed is not None and "state" in inspect.signature(feed).parameters


def call(job: Job, feed: Feed, params: Params, rows: list[Row], step: int, split: str, state: Any) -> Fed:
    """The feed works on a copy of its state, since the last finished step may yet be saved with the state as it was."""
    given = {"state": _copied(state)} if takes_state(feed) else {}
    fed = Fed(*feed(params, rows, step, split, **given))
    if not parallel.all_agree(job.world, not is_signalled()):  # it also reaches any program that a reward runs
        raise Interrupted
    require(given or fed.state is None, "the feed returns a state, so it needs a parameter `state` to get that back")
    kept = given.get("state") if fed.state is None else fed.state
    return fed._replace(state=_copied(kept) if split == "train" else None)  # it may hold weights, which are written to


def means(observed: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Each metric's mean over all its values in these dicts. A metric with no value is left out."""
    values: dict[str, list[float]] = {}
    for metrics in observed:
        for name, value in metrics.items():
            values.setdefault(name, []).extend(value if np.ndim(value) else [value])
    return {name: float(sum(numbers) / len(numbers)) for name, numbers in values.items() if numbers}


def prompt_ids(row: Row) -> list[int]:
    """The ids before a row's last trained reply: all ids if none is trained, and the first half if all are."""
    ids, is_target = row.sequences[0]
    starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
    if not len(starts):
        return ids.tolist()
    return ids[: starts[-1] if starts[-1] > 1 else len(ids) // 2].tolist()


def encode_prompt(job: Job, messages: list[Message], tools: Any = None) -> list[int]:
    """The ids after which the model replies to these messages: those that a row with this prompt would get."""
    marked = PROMPTS.mark(DataConfig(), job.tokenizer, {"prompt": messages, "tools": tools}).sequences
    require(marked, "the messages of a prompt cannot all be empty")
    return chat.tokenize(job.tokenizer, list(marked))[0].ids.tolist()


def rows_at(job: Job, step: int, round: int = 0) -> list[Row]:
    """The training rows of a step. A feed that wants more asks for round 1, 2 and so on.

    The rows follow from the seed, the step and the round alone. Two rounds may have rows in common.
    """
    return job.rows_at(step, round)


def reference(job: Job) -> Params:
    """The trained weights as they were at step 0, after a resume too. `params | reference` is the starting model.

    Under LoRA these are only the adapters, since both models share the frozen weights in `params`.
    """
    return hf.load_weights(job.net, job.trained, job.world, job.dtype)


def _logprobs(logits: Stage, p: Params, carry: Carry, batch: Batch) -> Tensor:
    labels_N = batch["labels"][batch.get("chunk", slice(None))]
    return -F.cross_entropy(logits.fn(p, carry, batch), labels_N, reduction="none")


def forward(job: Job, params: Params, rows: list[Row]) -> list[Tensor]:
    """For each row, its targets' log-probabilities, on the CPU, even if the objective needs logits.

    A reward model, or a last stage of your own, gives its own output for each target instead.
    """
    *body, last = job.net.stages
    if job.objective.needs == "logits":
        last = last._replace(fn=partial(_logprobs, last))
    mine = {}
    for batch in job.deal(rows) if rows else []:
        by_row = pack.by_row(grad.forward([*body, last], params, batch, job.transport).cpu(), batch)
        if batch["weight"]:  # copy the values, or the whole batch's storage would be sent with each row
            mine.update({row.slot: values.clone() for row, values in zip(batch["rows"], by_row, strict=True)})
    found = dict(parallel.join(job.world, mine.items()))
    return [found[slot] for slot in range(len(rows))]


def with_numbers(rows: list[Row], batches: list[Batch], name: str, compute: Callable[[Batch], Tensor]) -> list[Row]:
    """The rows, with a number or vector for each target, which `compute` gives for each of `batches = job.deal(rows)`.

    Only the rows that this rank will train get the numbers. The same rows are always dealt to the same ranks.
    """
    rows = list(rows)
    for batch in batches:
        for row, values in zip(batch["rows"], pack.by_row(compute(batch), batch), strict=True):
            rows[row.slot] = rows[row.slot]._replace(numbers={**row.numbers, name: values})
    return rows
