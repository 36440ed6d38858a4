"""The model's log-probabilities for some rows, its weights before training, and further rows to sample from."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

import grad
import pack
import parallel
from puretune import hf
from grad import Batch, Carry, Params, Stage
from pack import Row
from puretune.job import Job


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
