"""KTO (Ethayarajh and others, 2024): learn from replies that are each labelled good or bad, with no pairs.

    python examples/kto.py --data.train examples/demo/labels.jsonl --optim.lr 1e-5 --out runs/kto -- custom.beta=0.1

A row is a prompt and a completion, or a chat, with a `label` of true or false. Let r be log p - log p_start of its
reply. Its loss is 1 - sigmoid(beta (r - z)) if it is good, and 1 - sigmoid(beta (z - r)) if it is bad. The baseline z
is the mean r of the replies when each follows another row's prompt, and at least 0.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch
from puretune.grad import Batch, Objective, Params, Sums
from puretune.pack import Row, Tokens
from puretune.safeio import UserError, require
from torch import Tensor

from puretune import capacity, chat, feeds, rollout, rows, train
from puretune.job import Job
from puretune.template import Chat

SIGNS = {"true": 1.0, "1": 1.0, "false": -1.0, "0": -1.0}  # a CSV file has its labels as text


def sign_of(record: Any) -> float:
    label = record.get("label") if isinstance(record, dict) else None
    require(str(label).strip().lower() in SIGNS, f"the row's `label` should be true or false, not {label!r}")
    return SIGNS[str(label).strip().lower()]


def encode(tokenizer: Chat, record: Any) -> list[Tokens]:
    """The usual reading would leave out the bad rows."""
    sign_of(record)
    said = rows.parse(record)
    if isinstance(said, str):
        raise UserError("the row needs a prompt and a reply")
    return chat.tokenize(tokenizer, chat.mark(tokenizer, said, train_on="last")[0])


def mismatched(row: Row, other: Row) -> Row:
    """One row's prompt, with the other's reply."""
    (ids, is_target), (other_ids, is_other_target) = row.sequences[0], other.sequences[0]
    prompt, reply = ids[: is_target.argmax()], other_ids[is_other_target]
    return Row([Tokens(np.concatenate([prompt, reply]), np.arange(len(prompt) + len(reply)) >= len(prompt))])


def make_feed(job: Job) -> feeds.Feed:
    start = rollout.reference(job)

    def logprobs(params: Params, some: list[Row]) -> list[float]:
        return [float(targets.sum()) for targets in rollout.forward(job, params, some)]

    def feed(params: Params, given: list[Row], step: int, split: str) -> feeds.Fed:
        crossed = [mismatched(row, given[i - 1]) for i, row in enumerate(given)]
        z = max(float(np.mean(logprobs(params, crossed)) - np.mean(logprobs(params | start, crossed))), 0.0)
        fed = [
            row._replace(numbers={"sign": sign_of(json.loads(row.record)), "baseline": reference + z})
            for row, reference in zip(given, logprobs(params | start, given), strict=True)
        ]
        return feeds.Fed(fed, {"kl": z})

    return feed


def loss(beta: float, logprobs: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    by_row = logprobs.new_zeros(len(batch["rows"])).index_add(0, batch["target_row"], logprobs)
    leads = batch["sign"] * (by_row - batch["baseline"])
    return (1 - torch.sigmoid(beta * leads)).sum(), len(leads), {"accuracy": (leads > 0).sum()}


def run(config: train.Config) -> None:
    require(config.batch_size > 1, "--batch-size must be at least 2, since the baseline needs another row's reply")
    objective = Objective("kto", partial(loss, config.custom.get("beta", 0.1)), metrics=("accuracy", "kl"))
    train.train(config, encode=encode, loss=objective, feed=make_feed, held=capacity.Held(reference=True))


if __name__ == "__main__":
    train.main(run)
