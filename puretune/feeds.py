"""A feed turns a step's rows into the rows that are trained, with the help of the current weights.

A feed may sample new rows, or add numbers to the rows that it is given. It runs on every rank, in validation too, and
must return the same rows on each rank.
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
    metrics: dict[str, float | Sequence[float]]  # a list is averaged; in validation, over all batches together
    shown: Sequence[dict[str, Any]] | None = None  # for the conversation tables, in place of the rows themselves


Feed = Callable[[Params, list[Row], int, str], Fed | tuple[list[Row], dict[str, Any]]]  # (weights, rows, step, split)
BuildFeed = Callable[[Job], Feed]  # called once, before the training state is loaded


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


def with_numbers(rows: list[Row], batches: list[Batch], name: str, compute: Callable[[Batch], Tensor]) -> list[Row]:
    """The rows, with a number or vector for each target, which `compute` gives for each of `batches = job.deal(rows)`.

    Only the rows that this rank will train get the numbers. The same rows are always dealt to the same ranks.
    """
    rows = list(rows)
    for batch in batches:
        for row, values in zip(batch["rows"], pack.by_row(compute(batch), batch), strict=True):
            rows[row.slot] = rows[row.slot]._replace(numbers={**row.numbers, name: values})
    return rows
