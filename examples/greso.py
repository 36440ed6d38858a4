"""GRESO (Zheng and others, 2025): GRPO that skips the prompts whose groups will probably tie.

    python examples/greso.py --data.train examples/demo/sums.jsonl --grpo.reward examples/gsm8k_reward.py:reward \\
        --sample.max-new-tokens 16 --epochs 2 --out runs/greso

A group that ties gives no gradient. A prompt whose last z groups have tied is kept with a chance of p^z, and a further
batch fills the places of those that are skipped. There is one p for easy prompts, which tie at a reward above 0, and
one for hard ones. Each falls after a step in which such ties were more than their share, and otherwise rises.
"""

import sys
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
from puretune.grad import Params
from puretune.pack import Row
from puretune.recipes import grpo
from puretune.safeio import require

from puretune import feeds, rollout, train
from puretune.job import Job

SHARES = {"easy": 1 / 12, "hard": 1 / 6}  # of a step's groups, that may tie
MOST_ROUNDS = 32


@dataclass(frozen=True)
class Config(grpo.Config):
    """GRPO that skips the prompts whose groups will probably tie."""

    chance: float = 0.5
    """The first value of p."""
    chance_step: float = 0.01
    """How far p moves in a step. It stays between 0.05 and 1."""


def key(row: Row) -> str:
    return str(zlib.crc32(row.record))


def kind_of_tie(rewards: np.ndarray) -> str | None:
    if rewards.min() < rewards.max():
        return None
    return "easy" if rewards[0] > 0 else "hard"


def choose(job: Job, step: int, state: dict[str, Any]) -> tuple[list[Row], int]:
    """A batch of prompts, and how many were skipped on the way."""
    draws, kept, skipped = np.random.RandomState([job.config.seed, step]), {}, 0
    for row in (row for round in range(MOST_ROUNDS) for row in rollout.rows_at(job, step, round)):
        kind, ties = state["ties"].get(key(row), ("hard", 0))
        if draws.rand() < state["chances"][kind] ** ties:
            kept[key(row)] = row
        else:
            skipped += 1
        if len(kept) == job.config.batch_size:
            break
    return list(kept.values()) or rollout.rows_at(job, step), skipped


def skipping(config: Config, job: Job, grpo_feed: feeds.Feed) -> feeds.Feed:
    def feed(params: Params, rows: list[Row], step: int, split: str, state: dict[str, Any] | None) -> Any:
        if split == "val":
            return grpo_feed(params, rows, step, split)
        state = state or {"ties": {}, "chances": dict.fromkeys(SHARES, config.chance)}
        rows, skipped = choose(job, step, state)
        fed = feeds.Fed(*grpo_feed(params, rows, step, split))

        rewards = np.array(fed.metrics["reward"])
        require(len(rewards) == len(rows) * config.grpo.group_size, "GRESO needs all rewards, and no --grpo.refill")
        kinds = [kind_of_tie(group) for group in np.split(rewards, len(rows))]
        for row, kind in zip(rows, kinds, strict=True):
            _, ties = state["ties"].pop(key(row), (None, 0))
            if kind:
                state["ties"][key(row)] = [kind, ties + 1]
        for kind, share in SHARES.items():
            change = -config.chance_step if kinds.count(kind) > share * len(rows) else config.chance_step
            state["chances"][kind] = np.clip(state["chances"][kind] + change, 0.05, 1)
        return fed._replace(metrics=fed.metrics | {"skipped_prompts": skipped}, state=state)

    return feed


def run(config: Config) -> None:
    grpo.run(config, wrap=partial(skipping, config))


if __name__ == "__main__":
    train.main(run, Config)
