"""A batch's loss taken apart again: by row, for the conversation tables, and by the source of a mixture."""

from typing import Any

import torch
from torch import Tensor

import data
import parallel
from puretune import feeds
from grad import Batch, Objective
from hooks import Metrics
from puretune.job import Job
from puretune.template import decode

Shown = dict[str, Any]  # a row as it is logged


def _mean_loss(logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
    rows_N = batch["target_row"]
    logprobs = logprobs.double().view(len(rows_N), -1)[:, 0]
    return {"loss": -logprobs.new_zeros(len(batch["rows"])).index_add(0, rows_N, logprobs) / rows_N.bincount()}


def numbers_by_row(job: Job, batches: list[Batch], logprobs: list[Tensor]) -> dict[int, dict[str, float]]:
    """Each row's own loss and other columns, by its place among the rows, whichever rank computed them."""
    by_row = job.objective.by_row or _mean_loss
    mine = {}
    for batch, values in zip(batches, logprobs, strict=True):
        columns = {name: column.tolist() for name, column in by_row(values, batch).items()}
        for i, row in enumerate(batch["rows"] if batch["weight"] else []):
            mine[row.slot] = {name: column[i] for name, column in columns.items()}
    return dict(parallel.join(job.world, mine.items()))


def table(job: Job, fed: feeds.Fed, batches: list[Batch], values: list[Tensor]) -> list[Shown]:
    """What the feed wants shown of a batch; or else each row as the template rendered it, with its own loss."""
    if fed.shown is not None:
        return list(fed.shown)
    numbers, shown = numbers_by_row(job, batches, values), []
    for slot, row in enumerate(fed.rows):
        text = "\n\n".join(decode(job.tokenizer, sequence.ids) for sequence in row.sequences)
        shown.append({"file": row.file, "line": row.line, "text": text, **numbers[slot]})
    return shown


def can_be_taken_apart(objective: Objective) -> bool:
    return objective.is_sum or objective.by_row is not None


def _loss_of_rows(objective: Objective, values: Tensor, batch: Batch, chosen_R: Tensor) -> tuple[Any, Any]:
    """The summed loss of some of a batch's rows, and its count."""
    if not objective.is_sum:
        assert objective.by_row
        columns = objective.by_row(values, batch)
        return (columns["loss"][chosen_R].sum(), chosen_R.sum()) if "loss" in columns else (0, 0)
    chosen_N = chosen_R[batch["target_row"]]
    if objective.needs == "logits":  # what is kept of them is minus each target's term
        return -values[chosen_N].sum(), chosen_N.sum()
    part = batch | {key: batch[key][chosen_N] for key in batch["per_target"]}
    total, count, _ = objective(values[chosen_N], part)
    return total.sum(), count


def _loss_of_files(objective: Objective, batches: list[Batch], values: list[Tensor], files: set[str]) -> list[float]:
    """This rank's summed loss of the rows from some files, and its count."""
    total, count = 0.0, 0.0
    for batch, of_batch in zip(batches, values, strict=True):
        chosen = [row.file in files for row in batch["rows"]]
        if batch["weight"] and any(chosen):
            loss, size = _loss_of_rows(objective, of_batch, batch, torch.tensor(chosen, device=of_batch.device))
            total, count = total + loss, count + size
    return [float(total), float(count)]


@torch.no_grad()
def by_source(job: Job, batches: list[Batch], values: list[Tensor]) -> Metrics:
    """NAME/loss for each source of a mixture that has a row in this step. All ranks call this together."""
    sources, objective = data.files_by_source(job.sets["train"]), job.objective
    if not sources or not can_be_taken_apart(objective):
        return {}
    mine = [number for files in sources.values() for number in _loss_of_files(objective, batches, values, files)]
    sums = parallel.add_up(job.world, mine)
    totals, counts = sums[0::2], sums[1::2]
    return {f"{name}/loss": total / count for name, total, count in zip(sources, totals, counts, strict=True) if count}
