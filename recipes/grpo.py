"""Group relative policy optimisation: sample several replies to a prompt, and move towards those that score best.

    python -m recipes.grpo --data.train gsm8k.jsonl --grpo.reward examples/gsm8k_reward.py:reward

In each step, the feed samples a group of episodes for each prompt, and scores them. An episode's advantage says how it
compares with its group. The loss weights each sampled token by that advantage. In a tensor's name, N counts the tokens.

A `Sample` is an episode with its score and its advantage. The `Monitor` makes the metrics, and watches for trouble.
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor

import grad
import model
import train
from puretune import feeds, hf, options, prepare, rollout
from grad import Batch, Objective, Params, Sums
from hooks import Hook, Metrics
from optim import TrainState
from pack import Row
from puretune.capacity import Held
from puretune.decoding import SampleConfig
from puretune.job import Job, as_before, decoder
from puretune.rollout import Environment, Episode, Group, Monitor, Reward, Sample, ties, totals
from puretune.scores import beside
from safeio import Address, FloatAbove0, FloatFrom0, IntFrom0, IntFrom1, IntFrom2, check_types, require, warn


@dataclass(frozen=True)
class GrpoConfig:
    """Group relative policy optimisation. --batch-size counts prompts."""

    reward: tuple[Address, ...] = ()
    """Each is a reward model's folder, or a function as FILE.py:NAME or MODULE:NAME. A function takes (reply, row),
    or is written for TRL or verl."""
    reward_weights: tuple[FiniteFloat, ...] = ()
    """A weight for each reward. By default, all are 1."""
    group_size: IntFrom2 = 8
    """Replies sampled for each prompt."""
    beta: FloatFrom0 = 0.0
    """Weight of the KL divergence from the starting model. Above 0, that model is kept in memory too."""
    loss: Literal["dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """dapo divides by the number of sampled tokens, and dr_grpo by the most that there could be. gspo clips and
    averages each episode as a whole. cispo caps the probability ratio, and keeps every token's gradient."""
    updates: IntFrom1 = 1
    """Updates on each batch of samples."""
    clip: tuple[float, float] = (0.2, 0.2)
    """From the second update on: how far below and above 1 a probability ratio may go."""
    env: Address | None = None
    """FILE.py:NAME or MODULE:NAME: a class as in TRL, whose methods are tools; a function (messages, row) that
    returns the turns after a reply; or a dict of those, from which a row's `environment` column chooses."""
    agent: Address | None = None
    """FILE.py:NAME or MODULE:NAME: a function (row, base_url, api_key) that plays one episode through OpenAI's API,
    and returns its reward."""
    patience: FloatAbove0 = 30.0
    """How many seconds a wave of an agent's requests waits for an episode that neither asks nor ends."""
    max_turns: IntFrom1 | None = None
    """The most replies in an episode. None: 4, if most of the first step's fit in that; an agent has no limit."""
    tools: tuple[Address, ...] = ()
    """Each is FILE.py:NAME or MODULE:NAME, a function that the model may call, or a list of them."""
    workers: IntFrom1 = 1
    """Threads for rewards and tools that are not async. Async ones always run concurrently."""
    timeout: float | None = None
    """The time limit, in seconds, for one call of a reward or a tool, and for an agent between two requests."""
    retries: IntFrom0 = 0
    """How often to repeat a failed call. After that, a tool's error goes to the model, and a reward's ends the run."""
    scale: Literal["group", "batch", "none"] = "group"
    """group divides the advantage by the deviation of the group's rewards, batch by the step's, and none not at all."""
    average: Literal["step", "prompt"] = "step"
    """For dapo and cispo: step averages over all tokens, and prompt over each prompt's and then over the prompts."""
    cap: FloatAbove0 = 5.0
    """For cispo: the upper limit on the probability ratio."""
    entropy: FiniteFloat = 0.0
    """Weight of the entropy bonus. That much of the mean entropy is subtracted from the loss."""
    mask_truncated: bool = False
    """Leave episodes that were cut off out of the loss. Their rewards still count for their group."""
    overlong: IntFrom0 = 0
    """DAPO's penalty: over the last N tokens that a reply may have, an extra reward falls from 0 to -1."""
    refill: IntFrom0 = 0
    """DAPO's dynamic sampling: draw up to this many more batches, until --batch-size groups have unequal rewards."""
    float32_logits: bool = False
    """Compute the logits in float32, in the sampler and in the loss."""

    def __post_init__(self) -> None:
        check_types(self, "grpo.")
        require(min(self.clip) >= 0, "--grpo.clip cannot be negative")
        require(self.timeout is None or 0 < self.timeout < 1e9, "--grpo.timeout must be above 0")
        require(not (self.agent and (self.env or self.tools)), "--grpo.agent does not go with --grpo.env or .tools")
        require(self.average == "step" or self.loss in ("dapo", "cispo"), "--grpo.average is for dapo and cispo")

    @property
    def limits(self) -> rollout.Limits:
        return rollout.Limits(self.workers, self.timeout, self.retries)

    @property
    def turns(self) -> int:
        return 4 if self.max_turns is None else self.max_turns


@dataclass(frozen=True)
class Sampling(SampleConfig):
    """How replies are sampled."""

    max_new_tokens: IntFrom1 | None = None  # type: ignore[assignment]
    """The most tokens that a reply may have. None: 256, if most of the first step's replies fit in that."""


@dataclass(frozen=True)
class Config(options.Config):
    """Train on the model's own replies, by their rewards. With no --data.train, run a small demo."""

    sample: Sampling = Sampling()
    grpo: GrpoConfig = GrpoConfig()

    recipe = "grpo"
    rates = (1e-6, 1e-5)
    usual_conversations = 16
    first_flags = ("grpo.reward", "grpo.group_size", "sample.max_new_tokens")
    unlisted = ("data.train_on", "data.overlong", "data.window", "val.reward")

    @property
    def reply_tokens(self) -> int:
        return self.sample.max_new_tokens or SampleConfig.max_new_tokens

    def ignored(self) -> dict[str, str]:
        found = super().ignored() | {"data.train_on": "the model's own replies are trained"}
        found["grpo.clip" if self.grpo.loss == "cispo" else "grpo.cap"] = f"--grpo.loss {self.grpo.loss} has none"
        if self.data.overlong == "cut":
            found["data.overlong"] = "a prompt that is too long is dropped"
        if not self.val.generate:
            found["val.max_new_tokens"] = "GRPO validates with --sample.max-new-tokens"
        return found


# Advantages


def _deviation(rewards: Sequence[float]) -> float:
    return statistics.stdev(rewards) + 1e-4 if len(set(rewards)) > 1 else 1.0


def with_advantages(scale: str, groups: list[Group]) -> list[Sample]:
    """A reply's advantage is (reward - the group's mean) / deviation, with each reward counted from that reply on.

    Unless a reward is given `by_turn`, an episode's replies all have the same. It is 0 where the group ties.
    """
    everyone = [sample for group in groups for sample in group]
    deviation_of = cache(_deviation)  # it is slow, and most turns have the same rewards
    of_batch = cache(lambda turn: _deviation(totals(everyone, turn)))

    def advantage(group: Group, sample: Sample, turn: int) -> float:
        reward, rewards = sample.score.from_turn(turn), totals(group, turn)
        if reward is None or len(set(rewards)) < 2:
            return 0.0
        deviation = {"group": deviation_of(tuple(rewards)), "batch": of_batch(turn), "none": 1.0}[scale]
        return (reward - statistics.fmean(rewards)) / deviation

    return [
        sample._replace(advantages=tuple(advantage(group, sample, turn) for turn in range(len(sample.episode.turns))))
        for group in groups
        for sample in group
    ]


def overlong_penalty(most: int, soft: int, episodes: list[Episode], context: object) -> list[float]:
    """DAPO's extra reward, which falls from 0 to -1 over the last `soft` of the `most` tokens that a reply may have."""
    longest = [max(len(reply.ids) for _, reply in episode.turns) for episode in episodes]
    return [min(most - soft - length, 0) / soft for length in longest]


# The loss. For a step, it is the sum over all tokens of (the token's loss / its episode's divisor).


def divisors(config: Config, lengths: list[int]) -> list[int]:
    """Each episode's divisor, from the number of tokens that count in each of the step's episodes."""
    grpo, episodes, size = config.grpo, len(lengths), config.grpo.group_size
    if grpo.loss == "dr_grpo":  # Dr. GRPO: a constant, so that no reply's length changes the weight of its tokens
        return [episodes * config.reply_tokens] * episodes
    if grpo.loss == "gspo":  # GSPO: the mean over an episode's tokens, and then over the episodes
        return [episodes * length for length in lengths]
    if grpo.average == "prompt":  # ScaleRL: the mean over a group's tokens, and then over the groups
        group_lengths = [sum(lengths[start : start + size]) for start in range(0, episodes, size)]
        return [len(group_lengths) * group_lengths[i // size] for i in range(episodes)]
    return [sum(lengths)] * episodes  # DAPO and CISPO: the mean over all the step's tokens


def _parts(sample: Sample) -> list[tuple[Episode, float]]:
    """What becomes a row, with its advantage: the whole episode, or each reply if their advantages differ.

    An agent's replies are apart too once it has rewritten its history: together they might not fit a micro-batch.
    """
    if len(set(sample.advantages)) == 1 and not sample.episode.is_rewritten:
        return [(sample.episode, sample.advantages[0])]
    return list(zip(sample.episode.apart(), sample.advantages, strict=True))


def rows_to_train(config: Config, samples: list[Sample]) -> list[Row]:
    """The rows that give a gradient, with the numbers that `loss` needs.

    With no KL or entropy term, an advantage of 0 gives no gradient. Such a row is left out, but counts in divisors.
    """
    grpo, has_more = config.grpo, config.grpo.beta or config.grpo.entropy
    lengths = [0 if grpo.mask_truncated and s.episode.was_cut else len(s.episode.sampled_ids) for s in samples]
    parts = [(i, episode, advantage) for i, sample in enumerate(samples) for episode, advantage in _parts(sample)]
    kept = [(i, part, advantage) for i, part, advantage in parts if lengths[i] and (advantage or has_more)]
    divisor, trained_tokens, rows = divisors(config, lengths), sum(len(part.sampled_ids) for _, part, _ in kept), []
    for i, part, advantage in kept or parts[:1]:  # a step needs a row; `trained_tokens` gives that one a weight of 0
        numbers: dict[str, Any] = {
            "advantage": advantage,
            "divisor": divisor[i] or 1,
            "trained_tokens": trained_tokens,
            "temperature": config.sample.temperature,
        }
        if logprobs := [x for _, reply in part.turns for x in reply.logprobs]:
            numbers["sampled"] = np.array(logprobs, np.float32)
        rows.append(part.as_row()._replace(numbers=numbers))
    return rows


def with_entropies(config: options.Config, source: hf.Source, device: torch.device) -> hf.Model:
    """For the entropy bonus: the model with a head that gives each token's log-probability and entropy."""
    net = decoder(config, source, device)
    assert net.arch
    head = net.stages[-1]._replace(fn=model.bound("head_with_entropy", net.arch))
    return net._replace(stages=[*net.stages[:-1], head])


def _logprobs(values: Tensor) -> Tensor:
    return values if values.ndim == 1 else values[:, 0]


def loss(config: GrpoConfig, values: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    """PPO's clipped objective, or CISPO's. In a step's first update, the ratio is 1 and has the gradient of log p."""
    logprobs_N, rows_N = _logprobs(values), batch["target_row"]
    log_ratios_N = logprobs_N - _logprobs(batch.get("first_values", values.detach()))
    ratios_N, advantages_N = log_ratios_N.exp(), batch["advantage"][rows_N]
    if config.loss == "gspo":  # one ratio for a whole episode: the geometric mean of its tokens' ratios
        zeros = logprobs_N.new_zeros(len(batch["rows"]))
        lengths = zeros.index_add(0, rows_N, torch.ones_like(logprobs_N))
        ratios_N = (zeros.index_add(0, rows_N, log_ratios_N) / lengths).exp()[rows_N]
    if config.loss == "cispo":
        losses_N = -ratios_N.clamp(max=config.cap).detach() * advantages_N * logprobs_N
    else:
        clipped_N = ratios_N.clamp(1 - config.clip[0], 1 + config.clip[1])
        losses_N = -torch.min(ratios_N * advantages_N, clipped_N * advantages_N)

    metrics = {}
    if config.beta:
        # The estimate exp(d) - d - 1, times the ratio as in TRL, which makes its gradient that of the true divergence.
        gaps_N = batch["reference"] - logprobs_N
        kl_N = (gaps_N.exp() - gaps_N - 1) * log_ratios_N.exp()
        losses_N, metrics["kl"] = losses_N + config.beta * kl_N, kl_N.sum()
    if "sampled" in batch and "first_values" not in batch:
        metrics["logprob_gap"] = (logprobs_N - batch["sampled"]).abs().sum()

    # The trainer divides all that we return by the step's trained tokens. That suits the metrics and the entropy
    # bonus, which are means over those tokens. A token's loss is to be divided by its episode's divisor instead.
    weights_N = (batch["trained_tokens"] / batch["divisor"])[rows_N]
    bonus = config.entropy * (values[:, 1] * (weights_N > 0)).sum() if config.entropy else 0
    return (weights_N * losses_N).sum() - bonus, len(logprobs_N), metrics


# The feed


def _sampling(config: Config, split: str) -> tuple[Sampling, int]:
    """How to sample, and the size of a group. --val.samples and --val.temperature change them for validation."""
    sample = replace(config.sample, max_new_tokens=config.reply_tokens)
    if split == "val" and config.val.draws:
        return replace(sample, temperature=config.val.drawn_at), config.val.samples
    return sample, config.grpo.group_size


def make_feed(
    config: Config, rewards: dict[str, Reward], environment: Environment | None, monitor: Monitor, job: Job
) -> feeds.Feed:
    grpo, initial = config.grpo, rollout.reference(job) if config.grpo.beta else {}
    score = rollout.scorer(job, rewards, grpo.reward_weights, limits=grpo.limits)
    max_turns = (grpo.max_turns or sys.maxsize) if grpo.agent else grpo.turns

    def draw(params: Params, rows: list[Row], step: int, split: str, refills: int) -> tuple[list[Group], list[Metrics]]:
        """A scored group for each row, and what the rewards have logged. A refill is a further batch of rows."""
        how, size = _sampling(config, split)
        groups, logs = [], []
        for round in range(1 + refills):
            rows = rollout.rows_at(job, step, round) if round else rows
            seeds = rollout.seeds(config.seed, step, split, rows, round)
            with environment.leaving() if environment else nullcontext():
                episodes = rollout.play(job, params, rows, seeds, how, size, environment, max_turns)
                scores, logged = score(episodes, step - 1 if split == "train" else step)
            samples = list(map(Sample, episodes, scores))
            groups += [samples[start : start + size] for start in range(0, len(samples), size)]
            logs.append(logged)
            if sum(not ties(group) for group in groups) >= config.batch_size:
                break
        return groups, logs

    def feed(params: Params, rows: list[Row], step: int, split: str) -> feeds.Fed:
        refills = grpo.refill if split == "train" else 0
        groups, logs = draw(params, rows, step, split, refills)
        metrics = monitor.metrics(job, step, split, groups, logs)
        if refills:  # DAPO's dynamic sampling trains only on groups that do not tie
            groups = [group for group in groups if not ties(group)][: config.batch_size] or groups[: len(rows)]
        if split == "train":
            metrics["groups"] = sum(not ties(group) for group in groups)

        samples = with_advantages(grpo.scale, groups)
        has_a_loss = split == "train" or (grpo.beta and not config.val.draws)  # in validation, only to measure the KL
        trained = rows_to_train(config, samples) if has_a_loss else []
        if grpo.beta and trained:
            reference = partial(grad.forward, job.net.stages, params | initial, transport=job.transport)
            trained = feeds.with_numbers(trained, job.deal(trained), "reference", lambda x: _logprobs(reference(x)))

        shown = samples if config.val.only else samples[: config.conversations]
        table = [rollout.table_entry(job.tokenizer, sample) for sample in shown]
        return feeds.Fed(trained, metrics, table)

    return feed


# The run

Wrap = Callable[[Job, feeds.Feed], feeds.Feed]


def _check(config: Config) -> None:
    grpo, sample = config.grpo, config.sample
    require(len(grpo.reward_weights) in (0, len(grpo.reward)), "--grpo.reward-weights needs one for each reward")
    require(sample.temperature > 0, "--sample.temperature must be above 0, or a group's replies are all alike")
    require(not config.val.reward, "--val.reward: here --grpo.reward scores the validation rows too")
    require(grpo.overlong <= config.reply_tokens, "--grpo.overlong cannot be above --sample.max-new-tokens")
    if (sample.top_p < 1 or sample.top_k) and not config.val.only:
        warn("with --sample.top-p or --sample.top-k, replies come from another distribution than the loss assumes")


def _all_rewards(config: Config, environment: Environment | None) -> dict[str, Reward]:
    rewards = rollout.load_rewards(config.grpo.reward, "--grpo.reward")
    rewards |= beside(rewards, rollout.rewards_of(environment))
    advice = "or give the class of --grpo.env a get_reward; train.py trains on a file's own replies"
    require(rewards, f"name a reward with --grpo.reward FILE.py:NAME, {advice}")
    if config.grpo.overlong:
        penalty = partial(overlong_penalty, config.reply_tokens, config.grpo.overlong)
        rewards |= beside(rewards, {"overlong": Reward("--grpo.overlong", penalty, is_penalty=True)})
    return rewards


def _train(config: Config, hooks: Sequence[Hook], wrap: Wrap, environment: Environment | None) -> TrainState | None:
    grpo, sampling = config.grpo, _sampling(config, "train")[0]
    rewards = _all_rewards(config, environment)
    limits = {"reply": config.sample.max_new_tokens, "turns": grpo.max_turns}
    monitor = Monitor(rewards, environment, limits, own_metrics=("groups", "kl", "logprob_gap"))
    # Runs of earlier releases stored none of these options, so each is listed only if it is set.
    newer = [f"grpo.{name}" for name in ("tools", "overlong", "agent") if getattr(grpo, name)]
    objective = Objective(
        f"grpo ({grpo.loss})",
        partial(loss, grpo),
        is_sum=grpo.loss != "gspo",
        updates=grpo.updates,
        metrics=monitor.metric_names(size=_sampling(config, "val")[1]),
        ranked_by="reward",
        replies=grpo.group_size,
        reply_tokens=config.reply_tokens,
        scoring=("grpo.reward", "grpo.reward_weights", "grpo.env", *newer),
        adds_pictures=bool(environment),
        float32_logits=grpo.float32_logits,
    )
    turns = grpo.turns if environment else 1
    # A run stores its limits. A dry run leaves them open, or its config.toml would pass them off as the user's own.
    with_limits = replace(config, sample=sampling, grpo=grpo if grpo.agent else replace(grpo, max_turns=grpo.turns))
    return train.train(
        config if config.dryrun else with_limits,
        hooks,
        model=with_entropies if grpo.entropy else decoder,
        encode=environment.reading if environment else prepare.PROMPTS,
        loss=objective,
        feed=lambda job: wrap(job, make_feed(config, rewards, environment, monitor, job)),
        held=Held(sampling, turns, reference=grpo.beta > 0, reward_models=rollout.reward_models(rewards)),
        on_plan=partial(rollout.check, environment),
    )


@train.leaving_nothing_behind
def run(config: Config, hooks: Sequence[Hook] = (), wrap: Wrap = lambda job, feed: feed) -> TrainState | None:
    """`wrap` may put a feed of your own around GRPO's, as examples/greso.py does to choose the prompts."""
    require(hasattr(config, "grpo"), "this Config has no `grpo` options; use recipes.grpo.Config")
    config = as_before(config)  # a resumed run keeps its limits
    _check(config)
    grpo = config.grpo
    if not grpo.agent:
        return _train(config, hooks, wrap, rollout.load_environment(grpo.env, grpo.tools, grpo.limits))
    with rollout.open_agent(grpo.agent, grpo.limits, grpo.patience) as agent:
        return _train(config, hooks, wrap, agent)


if __name__ == "__main__":
    train.main(run, Config)
