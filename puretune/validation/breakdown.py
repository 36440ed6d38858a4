"""What is measured in the same pass as the mean loss: token accuracy, each row's loss, and each source's loss."""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

import data
import grad
import model
import parallel
from puretune import feeds, hf
from grad import Batch, Carry, Objective, Params, Sums
from hooks import Metrics
from layers.traits import traits_of
from pack import Row
from puretune.job import Job
from puretune.template import Chat, decode

Shown = dict[str, Any]  # a row as it is logged
_EXCERPT = 60  # characters
_HITS, _TRIES = "token_accuracy (hits)", "token_accuracy (targets)"  # among the sums, until they are divided


# Token accuracy: how often the likeliest token is the target


def has_token_accuracy(job: Job) -> bool:
    """A reward model has no logits. With a last stage of the user's own, the model has to declare its logits."""
    net, needs = job.net, job.objective.needs
    has_logits = net.logits or (net.arch and traits_of(net.stages[-1].fn).head == "logprobs")
    return needs == "logits" or (needs == "logprobs" and bool(has_logits))


def _logprobs_and_hits(net: hf.Model, runs_the_head: bool, p: Params, carry: Carry, batch: Batch) -> Tensor:
    """For each target of a chunk, its log-probability, and 1 if it is the likeliest token."""
    logits_NV, labels_N = hf.logit_stage(net).fn(p, carry, batch), batch["labels"][batch.get("chunk", slice(None))]
    peaks_N, likeliest_N = logits_NV.max(-1)
    if runs_the_head:
        logprobs_N = net.stages[-1].fn(p, carry, batch)
    else:
        logits_NV.sub_(peaks_N[:, None])  # in place from here, so that a chunk's logits exist once
        of_labels_N = logits_NV.gather(1, labels_N[:, None])[:, 0]
        logprobs_N = of_labels_N - logits_NV.exp_().sum(-1).log()
    return torch.stack([logprobs_N, (likeliest_N == labels_N).to(logprobs_N.dtype)], 1)


def _counting_hits(objective: Objective, outputs: Tensor, batch: Batch) -> tuple[Tensor, Any, Sums]:
    if objective.needs == "logits":
        values, hits_N = outputs, outputs.argmax(-1) == batch["labels"]
    else:
        values, hits_N = outputs[:, 0].contiguous(), outputs[:, 1] > 0
    counted_N = batch["side"] == 0 if "side" in batch else torch.ones_like(hits_N)  # of a pair, the chosen reply
    total, count, metrics = objective(values, batch)
    return total, count, {**metrics, _HITS: (hits_N & counted_N).sum(), _TRIES: counted_N.sum()}


def value_with_hits(job: Job, params: Params, batches: list[Batch]) -> tuple[Sums, list[Tensor]]:
    """`grad.value` of the job's objective, with the hits among its sums."""
    objective, stages = job.objective, job.net.stages
    if not has_token_accuracy(job):
        return grad.value(stages, params, batches, objective, job.transport)
    counting = replace(objective, loss=partial(_counting_hits, objective))
    if objective.needs == "logits":
        return grad.value(stages, params, batches, counting, job.transport)
    # An edited head may be more than a softmax, and DPO sees a tie only if it gets the same bits as its reference.
    is_only_a_softmax = job.net.arch and not job.net.logits and "head" in model.edits(job.net.arch).fast
    runs_the_head = not is_only_a_softmax or not objective.is_sum
    last = stages[-1]._replace(fn=partial(_logprobs_and_hits, job.net, runs_the_head))
    sums, outputs = grad.value([*stages[:-1], last], params, batches, counting, job.transport)
    return sums, [output[:, 0] for output in outputs]


def averages(sums: Metrics) -> Metrics:
    """`grad.averages`. The hits have their own divisor, since an objective may count pairs."""
    means = grad.averages({name: total for name, total in sums.items() if name not in (_HITS, _TRIES)})
    if sums.get(_TRIES):
        means["token_accuracy"] = sums[_HITS] / sums[_TRIES]
    return means


# By row


def _mean_loss(logprobs: Tensor, batch: Batch) -> dict[str, Tensor]:
    rows_N = batch["target_row"]
    logprobs = logprobs.double().view(len(rows_N), -1)[:, 0]
    return {"loss": -logprobs.new_zeros(len(batch["rows"])).index_add(0, rows_N, logprobs) / rows_N.bincount()}


def _described(chat: Chat, row: Row, in_brief: bool) -> Shown:
    """The row's whole text; or `in_brief`, the start of its targets on one line, by which to recognise it."""
    if not in_brief:
        return {"text": "\n\n".join(decode(chat, sequence.ids) for sequence in row.sequences)}
    ids, is_target = row.sequences[0]
    start = " ".join(decode(chat, ids[is_target][:_EXCERPT]).split())
    return {"start": start if len(start) <= _EXCERPT else f"{start[:_EXCERPT]}..."}


def table(job: Job, fed: feeds.Fed, batches: list[Batch], values: list[Tensor], in_brief: bool = False) -> list[Shown]:
    """The feed's own entries for a batch; or else each row with its loss, whichever rank has computed that."""
    if fed.shown is not None:
        return list(fed.shown)
    by_row, mine = job.objective.by_row or _mean_loss, {}
    for batch, of_batch in zip(batches, values, strict=True):
        columns = {name: column.tolist() for name, column in by_row(of_batch, batch).items()}
        for i, row in enumerate(batch["rows"] if batch["weight"] else []):
            mine[row.slot] = {name: column[i] for name, column in columns.items()}
    numbers = dict(parallel.join(job.world, mine.items()))
    places = [{"file": row.file, "line": row.line, **_described(job.tokenizer, row, in_brief)} for row in fed.rows]
    return [place | numbers[slot] for slot, place in enumerate(places)]


# By the source of a mixture


def has_loss_by_source(objective: Objective) -> bool:
    return objective.is_sum or objective.by_row is not None


def _loss_of_rows(objective: Objective, values: Tensor, batch: Batch, chosen_R: Tensor) -> tuple[Any, Any]:
    """The summed loss of some of a batch's rows, and its count."""
    if not objective.is_sum:
        assert objective.by_row
        columns = objective.by_row(values, batch)
        return (columns["loss"][chosen_R].sum(), chosen_R.sum()) if "loss" in columns else (0, 0)
    chosen_N = chosen_R[batch["target_row"]]
    if objective.needs == "logits":  # in place of logits, the values are minus each target's term of the loss
        return -values[chosen_N].sum(), chosen_N.sum()
    part = batch | {key: batch[key][chosen_N] for key in batch["per_target"]}
    total, count, _ = objective(values[chosen_N], part)
    return total.sum(), count


@torch.no_grad()
def by_source(job: Job, batches: list[Batch], values: list[Tensor]) -> Metrics:
    """NAME/loss for each source of a mixture that has a row in this step. All ranks call this together."""
    sources, objective = data.files_by_source(job.sets["train"]), job.objective
    if not sources or not has_loss_by_source(objective):
        return {}
    mine = np.zeros((len(sources), 2))  # each source's summed loss, and its count
    for (batch, of_batch), (i, files) in product(zip(batches, values, strict=True), enumerate(sources.values())):
        chosen = [row.file in files for row in batch["rows"]]
        if batch["weight"] and any(chosen):
            chosen_R = torch.tensor(chosen, device=of_batch.device)
            mine[i] += list(map(float, _loss_of_rows(objective, of_batch, batch, chosen_R)))
    sums = np.reshape(parallel.add_up(job.world, mine.ravel().tolist()), (-1, 2)).tolist()
    return {f"{name}/loss": total / count for name, (total, count) in zip(sources, sums, strict=True) if count}
