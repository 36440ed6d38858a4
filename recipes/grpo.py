"""Group relative policy optimisation: sample several replies to a prompt, and move towards those that score best.

    python -m recipes.grpo --data.train gsm8k.jsonl --grpo.reward examples/gsm8k_reward.py:reward

A step is: episodes, their rewards, an advantage for each within its group, and then tokens weighted by that.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import data
import grad
import model
import train
from puretune import feeds, hf, options, prepare, rollout
from grad import Batch, Objective, Params, Sums
from hooks import STEP_METRICS, Hook
from optim import OptimConfig, TrainState
from pack import Row
from puretune.capacity import Held
from puretune.decoding import SampleConfig
from puretune.job import Job, decoder
from puretune.loggers import LogConfig
from puretune.rollout import Environment, Episode
from puretune.scores import beside
from puretune.template import Chat
from safeio import require, warn

_METRICS = ["reward", "accuracy", "reply_tokens", "truncated", "entropy", "tied", "groups", "kl", "logprob_gap"]
_METRICS += ["sampled_tokens", "turns", "tool_calls", "tool_errors"]
_ADVICE = {
    "tied": "every group's rewards tie, so there is no gradient. Look at the replies in conversations.jsonl; try a "
    "larger --grpo.group-size, --grpo.refill, other prompts, or a reward with partial credit",
    "reply": "every reply is cut off. Raise --sample.max-new-tokens, or start from a model that stops",
    "length": "episodes end because the next turn does not fit. Raise --data.max-len",
    "turns": "episodes still call tools in their last allowed reply. To let them finish, raise --grpo.max-turns",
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
    loss: Literal["dapo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """Divide by the sampled tokens; or by the most there could be; or clip and average each reply as a whole; or
    cap the ratio, and keep every token's gradient."""
    updates: int = 1
    """Updates on each batch of samples."""
    clip: tuple[float, float] = (0.2, 0.2)
    """From the second update on: how far below and above 1 a probability ratio may go."""
    env: str | None = None
    """FILE.py:NAME or MODULE:NAME: a class as in TRL, whose methods are tools; a function (messages, row) that gives
    the turns after a reply; or a dict of those, from which a row's `environment` chooses."""
    max_turns: int = 4
    """The most replies in an episode with tools or an environment."""
    tools: tuple[str, ...] = ()
    """Each is FILE.py:NAME or MODULE:NAME, a function that the model may call, or a list of them."""
    workers: int = 1
    """Threads for rewards and tools that are not async. Async ones always run side by side."""
    timeout: float | None = None
    """Seconds for one call of a reward or a tool."""
    retries: int = 0
    """Repeat a failed call this often. Then a tool gives the model its error, and a reward ends the run."""
    scale: Literal["group", "batch", "none"] = "group"
    """Divide the advantage by the deviation of its group's rewards, by that of the step's, or by nothing."""
    average: Literal["step", "prompt"] = "step"
    """For dapo and cispo: average over the step's tokens, or over each prompt's and then over the prompts."""
    cap: float = 5.0
    """For cispo: the most that a probability ratio counts."""
    entropy: float = 0.0
    """Take this much of the mean entropy from the loss."""
    mask_truncated: bool = False
    """Leave episodes that were cut off out of the loss. Their rewards still count for their group."""
    overlong: int = 0
    """DAPO's penalty: over the last N tokens that a reply may have, a further reward falls from 0 to -1."""
    refill: int = 0
    """DAPO's dynamic sampling: draw up to this many more batches, until --batch-size groups do not tie."""
    float32_logits: bool = False
    """Compute the logits in float32, in the sampler and in the loss."""

    def __post_init__(self) -> None:
        require(self.group_size >= 2, "--grpo.group-size must be at least 2")
        for name in ("updates", "max_turns", "workers"):
            require(getattr(self, name) >= 1, f"--grpo.{name.replace('_', '-')} must be at least 1")
        require(self.beta >= 0 and min(self.clip) >= 0, "--grpo.beta and --grpo.clip cannot be negative")
        require(
            min(self.retries, self.refill, self.overlong) >= 0,
            "--grpo.retries, .refill and .overlong must be 0 or more",
        )
        require(self.timeout is None or 0 < self.timeout < 1e9, "--grpo.timeout must be above 0")
        require(self.cap > 0 and math.isfinite(self.entropy), "--grpo.cap must be above 0, and --grpo.entropy finite")
        require(self.average == "step" or self.loss in ("dapo", "cispo"), "--grpo.average is for dapo and cispo")

    @property
    def limits(self) -> rollout.Limits:
        return rollout.Limits(self.workers, self.timeout, self.retries)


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


# The method


def _rewards(samples: Sequence[Sample]) -> list[float]:
    return [sample.reward for sample in samples if sample.reward is not None]


def _ties(group: list[Sample]) -> bool:
    return len(set(_rewards(group))) < 2


def with_advantages(group: list[Sample], divisor: float | None = None) -> list[Sample]:
    """(r - mean) / divisor, or else (std + 1e-4). In a group that ties, and with no reward, it is exactly 0."""
    if _ties(group):
        return group
    mean, divisor = statistics.fmean(_rewards(group)), divisor or statistics.stdev(_rewards(group)) + 1e-4
    return [s if s.reward is None else s._replace(advantage=(s.reward - mean) / divisor) for s in group]


def _scaled(scale: str, groups: list[list[Sample]]) -> list[list[Sample]]:
    rewards = [reward for group in groups for reward in _rewards(group)]
    of_batch = statistics.stdev(rewards) + 1e-4 if len(rewards) > 1 else None
    return [with_advantages(group, {"group": None, "batch": of_batch, "none": 1.0}[scale]) for group in groups]


def rows_to_train(config: Config, samples: list[Sample]) -> list[Row]:
    """Without a KL or entropy term, an advantage of 0 gives no gradient. Such a sample is not computed, but it counts.

    The step divides by the tokens that were computed, so each row's `share` turns that into the loss's own divisor.
    """
    grpo, size = config.grpo, config.grpo.group_size
    tokens = [0 if grpo.mask_truncated and s.episode.was_cut else len(s.episode.sampled_ids) for s in samples]
    kept = [i for i, sample in enumerate(samples) if tokens[i] and (sample.advantage or grpo.beta or grpo.entropy)]
    computed, in_the_step, rows = sum(tokens[i] for i in kept), sum(tokens), []
    for i in kept or [0]:  # a step needs a row, even one with no share
        by_prompt = len(samples) // size * sum(tokens[i - i % size :][:size])
        divisor = {"dr_grpo": len(samples) * config.sample.max_new_tokens, "gspo": len(samples) * tokens[i]}.get(
            grpo.loss, by_prompt if grpo.average == "prompt" else in_the_step
        )
        numbers: dict[str, Any] = {
            "advantage": samples[i].advantage,
            "share": computed / divisor if kept else 0.0,
            "temperature": config.sample.temperature,
        }
        if logprobs := [x for _, reply in samples[i].episode.turns for x in reply.logprobs]:
            numbers["sampled"] = np.array(logprobs, np.float32)
        rows.append(samples[i].episode.as_row()._replace(numbers=numbers))
    return rows


def _logprobs(values: Tensor) -> Tensor:
    """With an entropy bonus, the head gives two numbers for each target."""
    return values if values.ndim == 1 else values[:, 0]


def loss(config: GrpoConfig, logprobs_N: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    """PPO's clipped objective, or CISPO's. In a step's first update the ratio is 1, and its gradient that of log p."""
    values, logprobs_N, rows_N = logprobs_N, _logprobs(logprobs_N), batch["target_row"]
    log_ratios_N = logprobs_N - _logprobs(batch.get("first_values", values.detach()))
    ratios_N, advantages_N, shares_N = log_ratios_N.exp(), batch["advantage"][rows_N], batch["share"][rows_N]
    if config.loss == "gspo":  # one ratio for a whole episode: the geometric mean of its tokens'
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
    bonus = config.entropy * (values[:, 1] * (shares_N > 0)).sum() if config.entropy else 0
    return (shares_N * losses_N).sum() - bonus, len(logprobs_N), metrics


def _with_entropies(config: options.Config, source: hf.Source, device: torch.device) -> hf.Model:
    net = decoder(config, source, device)
    assert net.arch
    return net._replace(
        stages=[*net.stages[:-1], net.stages[-1]._replace(fn=partial(model.head_with_entropy, net.arch))]
    )


def _overlong_penalty(most: int, soft: int, episodes: list[Episode], context: object) -> list[float]:
    longest = [max(len(reply.ids) for _, reply in episode.turns) for episode in episodes]
    return [min(most - soft - length, 0) / soft for length in longest]


# What is logged


def _metrics(groups: list[list[Sample]], has_environment: bool) -> dict[str, Any]:
    samples = [sample for group in groups for sample in group]
    metrics: dict[str, Any] = {"reward": _rewards(samples)}
    for name in samples[0].rewards:
        metrics[f"reward/{name}"] = [s.rewards[name] for s in samples if s.rewards[name] is not None]
    metrics["accuracy"] = [reward > 0 for reward in metrics["reward"]]
    metrics |= rollout.figures([sample.episode for sample in samples], has_environment)
    return metrics | {"tied": list(map(_ties, groups))}


def _shown(chat: Chat, sample: Sample) -> dict[str, Any]:
    shown = rollout.shown(chat, sample.episode) | {"reward": sample.reward, "advantage": sample.advantage}
    shown |= {f"reward/{name}": value for name, value in sample.rewards.items()}
    return shown | beside({*shown, "step", "split"}, sample.columns)


def _warn_of_trouble(step: int, split: str, samples: list[Sample], metrics: dict[str, Any], warned: set[str]) -> None:
    """Each warning is given once; the one that no reward applies, whenever that begins."""
    found = {name: f"{name} is None for every sample" for name, x in metrics.items() if "reward/" in name and not x}
    if not metrics["reward"]:
        found = {split: f"every reward is None for every {split} sample, so nothing is learned or measured"}
    else:
        warned.discard(split)
    limits = {sample.episode.limit for sample in samples}
    causes: list[str] = [limit for limit in ("length", "turns") if limit in limits]
    if split == "train" and step <= 3 and metrics["reward"]:  # later, groups may tie because all is learned
        causes += ["tied"] * all(metrics["tied"]) + ["reply"] * (limits == {"reply"})
    found |= {cause: _ADVICE[cause] for cause in causes}
    for name in sorted(found.keys() - warned):
        warn(f"at step {step}, {found[name]}")
        warned.add(name)


# The feed, and the run


def _for_validation(config: Config) -> tuple[SampleConfig, int]:
    if config.val.draws:
        return replace(config.sample, temperature=config.val.drawn_at), config.val.samples
    return config.sample, config.grpo.group_size


def make_feed(config: Config, rewards: dict[str, Any], environment: Any, job: Job) -> feeds.Feed:
    grpo, initial = config.grpo, rollout.reference(job) if config.grpo.beta else {}
    score = rollout.scorer(job, rewards, grpo.reward_weights, limits=grpo.limits)
    leaving: Callable[[], Any] = environment.leaving if isinstance(environment, Environment) else nullcontext
    warned: set[str] = set()

    def draw(params: Params, rows: list[Row], step: int, split: str, round: int) -> tuple[list[list[Sample]], Any]:
        how, size = (config.sample, grpo.group_size) if split == "train" else _for_validation(config)
        with leaving():
            seeds = rollout.seeds(config.seed, step, split, rows, round)
            episodes = rollout.play(job, params, rows, seeds, how, size, environment, grpo.max_turns)
            scores, logged = score(episodes, step - (split == "train"))
        samples = [Sample(one, its.by_name, its.total, its.columns) for one, its in zip(episodes, scores, strict=True)]
        return [samples[start : start + size] for start in range(0, len(samples), size)], logged

    def feed(params: Params, rows: list[Row], step: int, split: str) -> feeds.Fed:
        drawn, logged = draw(params, rows, step, split, 0)
        groups, logs = drawn, [logged]
        if split == "train" and grpo.refill:
            while len(untied := [g for g in drawn if not _ties(g)]) < config.batch_size and len(logs) <= grpo.refill:
                more, logged = draw(params, rollout.rows_at(job, step, len(logs)), step, split, len(logs))
                drawn, logs = drawn + more, [*logs, logged]
            groups = untied[: config.batch_size] or groups
        samples = [sample for group in _scaled(grpo.scale, groups) for sample in group]
        has_a_loss = split == "train" or (grpo.beta and not config.val.draws)
        trained = rows_to_train(config, samples) if has_a_loss else []
        if grpo.beta and trained:
            reference = partial(grad.forward, job.net.stages, params | initial, transport=job.transport)
            trained = feeds.with_numbers(trained, job.deal(trained), "reference", lambda x: _logprobs(reference(x)))

        metrics, all_drawn = _metrics(drawn, bool(environment)), [sample for group in drawn for sample in group]
        _warn_of_trouble(step, split, all_drawn, metrics, warned)
        if split == "train":
            for name, files in data.files_by_source(job.sets["train"]).items():
                metrics[f"{name}/reward"] = _rewards([s for s in all_drawn if s.episode.row.file in files])
            metrics.update(groups=sum(not _ties(g) for g in groups), sampled_tokens=sum(metrics["reply_tokens"]))
        else:
            metrics |= rollout.pass_rates([[sample.reward for sample in group] for group in drawn], len(drawn[0]))
        metrics |= beside({*metrics, *STEP_METRICS, "kl", "logprob_gap"}, feeds.means(logs))
        shown = samples if config.val.only else samples[: config.log.conversations]
        return feeds.Fed(trained, metrics, [_shown(job.tokenizer, sample) for sample in shown])

    return feed


def _check(config: Config) -> None:
    grpo, sample = config.grpo, config.sample
    require(len(grpo.reward_weights) in (0, len(grpo.reward)), "--grpo.reward-weights needs one for each reward")
    require(all(map(math.isfinite, grpo.reward_weights)), "--grpo.reward-weights must be finite")
    require(sample.temperature > 0, "--sample.temperature must be above 0, or a group's replies are all alike")
    require(not config.val.reward, "--val.reward: here --grpo.reward scores the validation rows too")
    require(grpo.overlong <= sample.max_new_tokens, "--grpo.overlong cannot be above --sample.max-new-tokens")
    if (sample.top_p < 1 or sample.top_k) and not config.val.only:
        warn("with --sample.top-p or --sample.top-k, replies come from another distribution than the loss assumes")


def run(config: Config, hooks: Sequence[Hook] = ()) -> TrainState | None:
    _check(config)
    grpo, most = config.grpo, config.sample.max_new_tokens
    environment = rollout.load_environment(grpo.env, grpo.tools, grpo.limits)
    rewards = rollout.load_rewards(grpo.reward, "--grpo.reward")
    rewards |= beside(rewards, rollout.rewards_of(environment))
    advice = "or give the class of --grpo.env a get_reward; train.py trains on a file's own replies"
    require(rewards, f"name a reward with --grpo.reward FILE.py:NAME, {advice}")
    if grpo.overlong:
        penalty = rollout.Reward("--grpo.overlong", partial(_overlong_penalty, most, grpo.overlong))
        rewards |= beside(rewards, {"overlong": penalty})
    metrics = (*_METRICS, *rollout.pass_rates([], _for_validation(config)[1]), *(f"reward/{x}" for x in rewards))
    newer = [f"grpo.{name}" for name in ("tools", "overlong") if getattr(grpo, name)]  # older runs have neither
    objective = Objective(
        f"grpo ({grpo.loss})",
        partial(loss, grpo),
        is_sum=grpo.loss != "gspo",
        updates=grpo.updates,
        metrics=None if any(reward.logs_metrics for reward in rewards.values()) else metrics,
        ranked_by="reward",
        replies=grpo.group_size,
        reply_tokens=most,
        scoring=("grpo.reward", "grpo.reward_weights", "grpo.env", *newer),
        adds_pictures=bool(environment),
        float32_logits=grpo.float32_logits,
    )
    turns = grpo.max_turns if environment else 1
    return train.train(
        config,
        hooks,
        model=_with_entropies if grpo.entropy else decoder,
        encode=environment.reading if environment else prepare.PROMPTS,
        loss=objective,
        feed=partial(make_feed, config, rewards, environment),
        held=Held(config.sample, turns, reference=grpo.beta > 0, reward_models=rollout.reward_models(rewards)),
        on_plan=partial(rollout.check, environment),
    )


def evaluate(argv: Sequence[str]) -> None:
    """evaluate.py with this recipe's flags. Its own keep their meaning, so a row gets one greedy episode by default."""
    config = options.parse(Config, ["--val.only", *argv])
    val, grpo, sample = config.val, config.grpo, config.sample
    if val.reward:
        grpo = replace(grpo, reward=val.reward, reward_weights=())
    if val.max_new_tokens != options.ValConfig().max_new_tokens:
        sample = replace(sample, max_new_tokens=val.max_new_tokens)
    val = replace(val, reward=(), generate=0, max_rows=val.generate or val.max_rows, temperature=val.drawn_at)
    run(replace(config, val=val, grpo=grpo, sample=sample))


def main() -> None:
    train.main(run, Config)


if __name__ == "__main__":
    main()
