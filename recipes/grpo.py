"""Group relative policy optimisation: sample several replies to a prompt, and move towards those that score best.

    python -m recipes.grpo --data.train gsm8k.jsonl --grpo.reward examples/gsm8k_reward.py:reward

A step is: episodes, their rewards, an advantage for each within its group, and then tokens weighted by that.
"""

if __name__ == "__main__":
    import quick_help

    quick_help.if_asked()

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import feeds
import grad
import launch
import options
import prepare
import rollout
import states
import train
from _internal.rows.prompts import question_of
from _internal.scores import beside
from capacity import Held
from decoding import SampleConfig
from grad import Batch, Objective, Params, Sums
from hooks import STEP_METRICS, Hook
from job import Job
from loggers import LogConfig
from optim import OptimConfig
from pack import Row
from rollout import Episode
from safeio import require, warn
from template import Chat, decode

_ADVICE = {
    "tied": "every group's rewards tie, so there is no gradient. Look at the replies in conversations.jsonl; try a "
    "larger --grpo.group-size, other prompts, or a reward with partial credit",
    "truncated": "every reply is cut off. Raise --sample.max-new-tokens, or start from a model that stops",
}


@dataclass(frozen=True)
class GrpoConfig:
    """Group relative policy optimisation. --batch-size counts prompts."""

    reward: tuple[str, ...] = ()
    """Each is FILE.py:NAME or MODULE:NAME, a function (reply, row) or one written for TRL or verl; or a reward
    model's folder."""
    reward_weights: tuple[float, ...] = ()
    """One for each reward. None given: all 1."""
    group_size: int = 8
    """Replies sampled for each prompt."""
    beta: float = 0.0
    """Weight of the KL divergence from the starting model. Above 0, that model is held too."""
    loss: Literal["dapo", "dr_grpo", "gspo"] = "dapo"
    """Divide by the sampled tokens; or by the most there could be; or clip and average each reply as a whole."""
    updates: int = 1
    """Updates on each batch of samples."""
    clip: tuple[float, float] = (0.2, 0.2)
    """From the second update on: how far below and above 1 a probability ratio may go."""
    env: str | None = None
    """FILE.py:NAME, a function (messages, row) that gives the turns after a reply, or None at the end."""
    max_turns: int = 4
    """The most replies in an episode with an environment."""

    def __post_init__(self) -> None:
        require(self.group_size >= 2, "--grpo.group-size must be at least 2")
        require(self.updates >= 1 and self.max_turns >= 1, "--grpo.updates and --grpo.max-turns must be at least 1")
        require(self.beta >= 0 and min(self.clip) >= 0, "--grpo.beta and --grpo.clip cannot be negative")


@dataclass(frozen=True)
class Config(options.Config):
    """Train on the model's own replies, by their rewards. With no --data.train, run a small demo."""

    optim: OptimConfig = OptimConfig(lr=1e-6)
    log: LogConfig = LogConfig(conversations=16)
    sample: SampleConfig = SampleConfig()
    grpo: GrpoConfig = GrpoConfig()

    recipe = "grpo"


class Sample(NamedTuple):
    episode: Episode
    rewards: dict[str, float | None]
    reward: float | None  # their weighted sum; None if no function applies
    columns: dict[str, Any]  # what the rewards have logged about it
    advantage: float = 0.0


def with_advantages(group: list[Sample]) -> list[Sample]:
    """(r - mean) / (std + 1e-4). In a group that ties, and for a sample with no reward, it is exactly 0."""
    rewards = [sample.reward for sample in group if sample.reward is not None]
    if len(set(rewards)) < 2:
        return group
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards) + 1e-4
    return [s if s.reward is None else s._replace(advantage=(s.reward - mean) / deviation) for s in group]


def rows_to_train(config: Config, samples: list[Sample]) -> list[Row]:
    """Without a KL term, an advantage of 0 gives no gradient. Such a sample is not computed, but it still counts.

    The step divides by the tokens that were computed, so each row's `share` turns that into the loss's own divisor.
    """
    kept = [sample for sample in samples if sample.advantage or config.grpo.beta] or samples[:1]
    computed = sum(len(sample.episode.sampled_ids) for sample in kept)
    sampled = sum(len(sample.episode.sampled_ids) for sample in samples)
    rows = []
    for sample in kept:
        divisors = {
            "dapo": sampled,
            "dr_grpo": len(samples) * config.sample.max_new_tokens,
            "gspo": len(samples) * len(sample.episode.sampled_ids),
        }
        share = computed / divisors[config.grpo.loss]
        numbers: dict[str, Any] = {
            "advantage": sample.advantage,
            "share": share,
            "temperature": config.sample.temperature,
        }
        if logprobs := [x for _, reply in sample.episode.turns for x in reply.logprobs]:
            numbers["sampled"] = np.array(logprobs, np.float32)
        rows.append(sample.episode.as_row()._replace(numbers=numbers))
    return rows


def loss(config: GrpoConfig, logprobs_N: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    """PPO's clipped objective. In a step's first update the ratio is 1, and its gradient that of log p."""
    rows_N = batch["target_row"]
    log_ratios_N = logprobs_N - batch.get("first_values", logprobs_N.detach())
    ratios_N = log_ratios_N.exp()
    if config.loss == "gspo":  # one ratio for a whole episode: the geometric mean of its tokens'
        zeros = logprobs_N.new_zeros(len(batch["rows"]))
        lengths = zeros.index_add(0, rows_N, torch.ones_like(logprobs_N))
        ratios_N = (zeros.index_add(0, rows_N, log_ratios_N) / lengths).exp()[rows_N]
    advantages_N, clipped_N = batch["advantage"][rows_N], ratios_N.clamp(1 - config.clip[0], 1 + config.clip[1])
    losses_N, metrics = -torch.min(ratios_N * advantages_N, clipped_N * advantages_N), {}
    if config.beta:
        # The estimate exp(d) - d - 1, times the ratio as in TRL, which makes its gradient that of the true divergence.
        gaps_N = batch["reference"] - logprobs_N
        kl_N = (gaps_N.exp() - gaps_N - 1) * log_ratios_N.exp()
        losses_N, metrics = losses_N + config.beta * kl_N, {"kl": kl_N.sum()}
    if "sampled" in batch and "first_values" not in batch:
        metrics["logprob_gap"] = (logprobs_N - batch["sampled"]).abs().sum()
    return (batch["share"][rows_N] * losses_N).sum(), len(logprobs_N), metrics


def _metrics(groups: list[list[Sample]]) -> dict[str, Any]:
    samples = [sample for group in groups for sample in group]
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    metrics: dict[str, Any] = {"reward": rewards}
    for name in samples[0].rewards:
        metrics[f"reward/{name}"] = [s.rewards[name] for s in samples if s.rewards[name] is not None]
    return metrics | {
        "accuracy": [reward > 0 for reward in rewards],
        "reply_tokens": [len(sample.episode.sampled_ids) for sample in samples],
        "truncated": [sample.episode.was_cut for sample in samples],
        "entropy": [x for sample in samples for _, reply in sample.episode.turns for x in reply.entropies],
        "tied": [not any(sample.advantage for sample in group) for group in groups],
    }


def _shown(chat: Chat, sample: Sample) -> dict[str, Any]:
    episode = sample.episode
    context, reply = episode.turns[-1]
    shown = {
        "file": episode.row.file,
        "line": episode.row.line,
        "text": decode(chat, [*context, *reply.ids]),
        "prompt": question_of(episode.prompt),
        "reply": "\n".join(str(message.get("content") or "") for message in episode.messages),
        "reward": sample.reward,
        "advantage": sample.advantage,
        **{f"reward/{name}": value for name, value in sample.rewards.items()},
    }
    return shown | beside({*shown, "step", "split"}, sample.columns)


def _warn_if_nothing_is_learned(step: int, split: str, metrics: dict[str, Any], warned: set[str]) -> None:
    """Each warning is given once; the one that no reward applies, whenever that begins."""
    found = {name: f"{name} is None for every sample" for name, x in metrics.items() if "reward/" in name and not x}
    if not metrics["reward"]:
        found = {split: f"every reward is None for every {split} sample, so nothing is learned or measured"}
    else:
        warned.discard(split)
    if split == "train" and step <= 3 and metrics["reward"]:  # later, groups may tie because all is learned
        found |= {name: advice for name, advice in _ADVICE.items() if all(metrics[name])}
    for name in sorted(found.keys() - warned):
        warn(f"at step {step}, {found[name]}")
        warned.add(name)


def make_feed(config: Config, rewards: dict[str, Any], environment: Any, job: Job) -> feeds.Feed:
    grpo, size = config.grpo, config.grpo.group_size
    initial = rollout.reference(job) if grpo.beta else {}
    score = rollout.scorer(job, rewards, grpo.reward_weights)
    warned: set[str] = set()

    def feed(params: Params, rows: list[Row], step: int, split: str) -> feeds.Fed:
        seeds = rollout.seeds(config.seed, step, split, rows)
        episodes = rollout.play(job, params, rows, seeds, config.sample, size, environment, grpo.max_turns)
        scores, logged = score(episodes, step - (split == "train"))
        samples = [Sample(one, its.by_name, its.total, its.columns) for one, its in zip(episodes, scores, strict=True)]

        groups = [with_advantages(samples[start : start + size]) for start in range(0, len(samples), size)]
        samples = [sample for group in groups for sample in group]
        trained = rows_to_train(config, samples) if split == "train" or grpo.beta else []
        if grpo.beta:
            reference = partial(grad.forward, job.net.stages, params | initial, transport=job.transport)
            trained = feeds.with_numbers(trained, job.deal(trained), "reference", reference)
        metrics = _metrics(groups)
        _warn_if_nothing_is_learned(step, split, metrics, warned)
        scored = [sample for sample in samples if sample.reward is not None]
        for name, files in data.files_by_source(job.sets["train"]).items() if split == "train" else ():
            metrics[f"{name}/reward"] = [sample.reward for sample in scored if sample.episode.row.file in files]
        if split == "train":
            metrics["sampled_tokens"] = sum(metrics["reply_tokens"])
        metrics |= beside({*metrics, *STEP_METRICS, "kl", "logprob_gap"}, logged)
        shown = samples if config.val.only else samples[: config.log.conversations]
        return feeds.Fed(trained, metrics, [_shown(job.tokenizer, sample) for sample in shown])

    return feed


def run(config: Config, hooks: Sequence[Hook] = ()) -> states.TrainState | None:
    grpo = config.grpo
    require(grpo.reward, "name a reward with --grpo.reward FILE.py:NAME; train.py trains on a file's own replies")
    require(len(grpo.reward_weights) in (0, len(grpo.reward)), "--grpo.reward-weights needs one for each reward")
    require(all(map(math.isfinite, grpo.reward_weights)), "--grpo.reward-weights must be finite")
    require(config.sample.temperature > 0, "--sample.temperature must be above 0, or a group's replies are all alike")
    require(not config.val.reward, "--val.reward: here --grpo.reward scores the validation rows too")
    rewards = rollout.load_rewards(grpo.reward, "--grpo.reward")
    environment = launch.load_function(grpo.env, "--grpo.env") if grpo.env else None
    metrics = [
        "reward",
        "accuracy",
        "reply_tokens",
        "truncated",
        "entropy",
        "tied",
        "kl",
        "logprob_gap",
        "sampled_tokens",
    ]
    metrics += [f"reward/{name}" for name in rewards]
    objective = Objective(
        f"grpo ({grpo.loss})",
        partial(loss, grpo),
        is_sum=grpo.loss != "gspo",
        updates=grpo.updates,
        metrics=None if any(reward.logs_metrics for reward in rewards.values()) else tuple(metrics),
        ranked_by="reward",
        replies=grpo.group_size,
        reply_tokens=config.sample.max_new_tokens,
        scoring=("grpo.reward", "grpo.reward_weights", "grpo.env"),
    )
    feed = partial(make_feed, config, rewards, environment)
    turns = grpo.max_turns if environment else 1
    held = Held(config.sample, turns, reference=grpo.beta > 0, reward_models=rollout.reward_models(rewards))
    return train.train(config, hooks, encode=prepare.PROMPTS, loss=objective, feed=feed, held=held)


def main() -> None:
    train.main(run, Config)


if __name__ == "__main__":
    main()
