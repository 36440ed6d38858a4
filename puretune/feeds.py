"""A feed turns a step's rows into the rows that are trained, with the help of the current weights.

It may sample new rows, or add numbers to those that it is given. It runs on every rank, for validation too, and must
return the same rows on each.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import pack
from grad import Batch, Params
from pack import Row
from puretune.job import Job


class Fed(NamedTuple):
    """What a feed returns. A plain (rows, metrics) will do."""

    rows: list[Row]  # in validation there may be none
    metrics: dict[str, float | Sequence[float]]  # a list is averaged: in validation, with those of the other batches
    shown: Sequence[dict[str, Any]] | None = None  # for the conversation tables, in place of the rows themselves


Feed = Callable[[Params, list[Row], int, str], Fed | tuple[list[Row], dict[str, Any]]]  # (weights, rows, step, split)
BuildFeed = Callable[[Job], Feed]  # called once, before the training state is loaded


def unchanged(params: Params, rows: list[Row], step: int, split: str) -> Fed:
    return Fed(rows, {})


def means(observed: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Each metric's mean over all that some calls of a feed have reported. One with no value is left out."""
    values: dict[str, list[float]] = {}
    for metrics in observed:
        for name, value in metrics.items():
            values.setdefault(name, []).extend(value if np.ndim(value) else [value])
    return {name: float(sum(numbers) / len(numbers)) for name, numbers in values.items() if numbers}


def prompt_ids(row: Row) -> list[int]:
    """All that comes before a row's last trained reply, if it has one. Where every token is trained, its first half."""
    ids, is_target = row.sequences[0]
    starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
    if not len(starts):
        return ids.tolist()
    return ids[: starts[-1] if starts[-1] > 1 else len(ids) // 2].tolist()


def with_numbers(rows: list[Row], batches: list[Batch], name: str, compute: Callable[[Batch], Tensor]) -> list[Row]:
    """The rows, with a number or vector for each target that `compute` gives for `batches = job.deal(rows)`.

    Only this rank's rows get theirs. They are the ones that it will train, since the same rows are always dealt alike.
    """
    rows = list(rows)
    for batch in batches:
        for row, values in zip(batch["rows"], pack.by_row(compute(batch), batch), strict=True):
            rows[row.slot] = rows[row.slot]._replace(numbers={**row.numbers, name: values})
    return rows
