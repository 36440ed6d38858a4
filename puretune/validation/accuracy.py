"""Token accuracy: how often the likeliest token is the target. It comes out of the same pass as the loss."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import grad
import model
from puretune import hf
from grad import Batch, Carry, Objective, Params, Sums
from hooks import Metrics
from layers.traits import traits_of
from puretune.job import Job

_HITS, _TRIES = "token_accuracy (hits)", "token_accuracy (targets)"  # among the sums, until they are divided


def can_be_measured(job: Job) -> bool:
    """A reward model has no logits, and those of a user's own last stage are known only if the model declares them."""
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


def value(job: Job, params: Params, batches: list[Batch]) -> tuple[Sums, list[Tensor]]:
    """`grad.value` of the job's objective, with the hits among its sums."""
    objective, stages = job.objective, job.net.stages
    if not can_be_measured(job):
        return grad.value(stages, params, batches, objective, job.transport)
    counting = replace(objective, loss=partial(_counting_hits, objective))
    if objective.needs == "logits":
        return grad.value(stages, params, batches, counting, job.transport)
    # An edited head may be more than a softmax, and DPO needs the very bits that its reference got, to see a tie.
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
