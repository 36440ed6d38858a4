"""Train a reward model: one score for a whole chat, higher for the chosen than for the rejected.

    python -m recipes.reward --model.source runs/demo/export --data.train pairs.jsonl --data.val-fraction 0.1

--grpo.reward takes the export as a reward. For most families, AutoModelForSequenceClassification loads it too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

import train
from puretune import options, prepare
from grad import Batch, Objective, Sums
from hooks import Hook
from optim import TrainState
from puretune.job import decoder
from safeio import FloatFrom0, check_types, require


@dataclass(frozen=True)
class RewardConfig:
    """The reward model."""

    center: FloatFrom0 = 0.0
    """Weight of (chosen + rejected)^2 in the loss, which keeps the scores around zero."""

    def __post_init__(self) -> None:
        check_types(self, "reward.")


@dataclass(frozen=True)
class Config(options.Config):
    """Train a reward model on pairs of a chosen and a rejected reply. With no --data.train, run a small demo."""

    reward: RewardConfig = RewardConfig()

    recipe = "reward"
    rates = (2e-5, 2e-4)
    first_flags = ("reward.center", "data.max_len", "remat")
    unlisted = ("data.train_on", "data.window", *options.FOR_REPLIES)

    def ignored(self) -> dict[str, str]:
        return super().ignored() | {"data.train_on": "a reward model scores each whole chat"}


def by_pair(config: RewardConfig, scores: Tensor, batch: Batch) -> dict[str, Tensor]:
    """A row is two sequences, chosen and rejected, and each is scored at its last token."""
    chosen, rejected = scores.view(-1, 2).unbind(1)
    losses = -F.logsigmoid(chosen - rejected) + config.center * (chosen + rejected) ** 2
    return {"loss": losses, "chosen": chosen, "rejected": rejected}


def loss(config: RewardConfig, scores: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    pairs = by_pair(config, scores, batch)
    margins = pairs["chosen"] - pairs["rejected"]
    return pairs["loss"].sum(), len(margins), {"accuracy": (margins > 0).sum(), "margin": margins.sum()}


def run(config: Config, hooks: Sequence[Hook] = ()) -> TrainState | None:
    require(hasattr(config, "reward"), "this Config has no `reward` options; use recipes.reward.Config")
    objective = Objective(
        "reward",
        partial(loss, config.reward),
        needs="scores",
        metrics=("accuracy", "margin"),
        ranked_by="accuracy",
        by_row=partial(by_pair, config.reward),
    )
    return train.train(config, hooks, model=partial(decoder, score=True), encode=prepare.SCORED_PAIRS, loss=objective)


if __name__ == "__main__":
    train.main(run, Config)
