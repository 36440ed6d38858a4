"""Direct preference optimisation: make the chosen reply likelier than the rejected, relative to a reference.

    python -m recipes.dpo --model.source runs/demo/export --data.train pairs.jsonl --data.val-fraction 0.1

The reference is the model before training. A row is a pair of replies, and their common prompt is computed only once.
In a tensor's name, N counts the targets and P the pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import data
import train
from puretune import feeds, options, prepare, reference_cache
from grad import Batch, Objective, Params, Sums
from hooks import Hook
from optim import TrainState
from pack import Row
from puretune.capacity import Held
from puretune.job import Job, as_before
from safeio import FloatAbove0, FloatFrom0, check_types, require


@dataclass(frozen=True)
class DpoConfig:
    """Direct preference optimisation."""

    beta: FloatAbove0 | None = None
    """Scales the difference between the two replies. A higher value keeps the model nearer to where it began.
    None: 0.1, and 2 for SimPO."""
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """sigmoid is DPO's own loss, ipo aims at a fixed margin, and simpo averages over tokens and has no reference."""
    margin: FloatFrom0 = 0.5
    """For SimPO: by how much the chosen reply should lead."""
    sft_weight: FloatFrom0 = 0.0
    """Weight of the chosen replies' cross-entropy, which is added to the loss."""

    def __post_init__(self) -> None:
        check_types(self, "dpo.")

    @property
    def scale(self) -> float:
        """beta, with its default filled in. SimPO scales means over tokens, which are far smaller than sums."""
        return self.beta if self.beta is not None else 2.0 if self.loss == "simpo" else 0.1


@dataclass(frozen=True)
class Config(options.Config):
    """Train on pairs of a chosen and a rejected reply. With no --data.train, run a small demo."""

    dpo: DpoConfig = DpoConfig()

    recipe = "dpo"
    rates = (1e-6, 1e-5)
    first_flags = ("dpo.beta", "dpo.loss", "data.max_len")
    unlisted = ("data.window",)

    def ignored(self) -> dict[str, str]:
        found = super().ignored()
        if self.dpo.loss != "simpo":
            found["dpo.margin"] = "it is for --dpo.loss simpo"
        if self.data.train_on == "all":
            found["data.train_on"] = "DPO compares replies alone"
        return found


# The loss


def _by_side(values_N: Tensor, batch: Batch) -> Tensor:
    """Sum the values over each reply's targets. Column 0 is the chosen reply, and column 1 the rejected."""
    sums = values_N.new_zeros(2 * len(batch["rows"]))
    return sums.index_add(0, 2 * batch["target_row"] + batch["side"], values_N).view(-1, 2)


def by_pair(config: DpoConfig, logprobs_N: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Each pair's loss, and its margin: by how much the chosen reply leads."""
    logprobs_P2, lengths_P2 = _by_side(logprobs_N, batch), _by_side(torch.ones_like(logprobs_N), batch)
    ratios_P2 = logprobs_P2 - torch.stack([batch["reference_chosen"], batch["reference_rejected"]], 1)
    lead = ratios_P2[:, 0] - ratios_P2[:, 1]
    per_token_P2 = ratios_P2 / lengths_P2
    lead_per_token = per_token_P2[:, 0] - per_token_P2[:, 1]

    if config.loss == "simpo":
        margins = config.scale * lead_per_token
        losses = -F.logsigmoid(margins - config.margin)
    elif config.loss == "ipo":
        margins = config.scale * lead
        losses = (lead_per_token - 1 / (2 * config.scale)) ** 2
    else:
        margins = config.scale * lead
        losses = -F.logsigmoid(margins)
    return {"loss": losses - config.sft_weight * batch["sft_scale"] * logprobs_P2[:, 0], "margin": margins}


def loss(config: DpoConfig, logprobs_N: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    pairs = by_pair(config, logprobs_N, batch)
    metrics = {"accuracy": (pairs["margin"] > 0).sum(), "margin": pairs["margin"].sum()}
    return pairs["loss"].sum(), len(batch["rows"]), metrics


# The feed


def _sides(row: Row) -> np.ndarray:
    """For each of a row's targets: 0 if it is in the chosen reply, and 1 if in the rejected."""
    is_rejected = np.arange(len(row.sequences)) >= row.numbers["chosen_sequences"]
    return np.repeat(is_rejected.astype(np.int64), [sequence.trained.sum() for sequence in row.sequences])


def _with_sides(rows: list[Row]) -> list[Row]:
    return [row._replace(numbers={**row.numbers, "side": _sides(row)}) for row in rows]


def _pairs_per_chosen_token(rows: list[Row]) -> float:
    """The trainer divides the loss by the number of pairs. This factor makes the cross-entropy a mean over tokens."""
    return len(rows) / max(sum(int((_sides(row) == 0).sum()) for row in rows), 1)


def make_feed(config: DpoConfig, job: Job) -> feeds.Feed:
    """Give each pair the reference's log-probabilities of its two replies. They are all computed before training."""
    reference = None if config.loss == "simpo" else reference_cache.once(job, _with_sides, _by_side)
    held_out = job.held_out.values() if config.sft_weight else ()
    val_scale = _pairs_per_chosen_token([data.row(rows, i) for rows in held_out for i in range(len(rows.members))])

    def feed(params: Params, rows: list[Row], step: int, split: str) -> feeds.Fed:
        sft_scale = _pairs_per_chosen_token(rows) if split == "train" else val_scale
        fed = []
        for row in _with_sides(rows):
            chosen, rejected = reference(row) if reference else (0.0, 0.0)
            numbers = {"reference_chosen": chosen, "reference_rejected": rejected, "sft_scale": sft_scale}
            fed.append(row._replace(numbers={**row.numbers, **numbers}))
        return feeds.Fed(fed, {})

    return feed


# The run


def run(config: Config, hooks: Sequence[Hook] = ()) -> TrainState | None:
    require(hasattr(config, "dpo"), "this Config has no `dpo` options; use recipes.dpo.Config")
    no_reference = "--val.only: the model would be its own reference; use --dpo.loss simpo, which has none"
    require(config.dpo.loss == "simpo" or not config.val.only, no_reference)
    config = as_before(config)  # a resumed run keeps its beta
    config = replace(config, dpo=replace(config.dpo, beta=config.dpo.scale))
    objective = Objective(
        f"dpo ({config.dpo.loss})",
        partial(loss, config.dpo),
        metrics=("accuracy", "margin"),
        by_row=partial(by_pair, config.dpo),
    )
    feed = partial(make_feed, config.dpo)
    held = Held()  # nothing to add to the memory estimate: the reference is freed before the training state is loaded
    return train.train(config, hooks, encode=prepare.PAIRS, loss=objective, feed=feed, held=held)


if __name__ == "__main__":
    train.main(run, Config)
