"""PPO with a value head, which stands beside the language model's on the same hidden state.

    python examples/ppo.py --data.train examples/demo/sums.jsonl --reward examples/gsm8k_reward.py:reward \\
        --sample.max-new-tokens 16 --optim.lr 1e-5 --out runs/ppo
    python sample.py --model runs/ppo/export --build examples/ppo.py:with_value_head --prompt "What is 2 + 5?"

Each token's reward is -beta (log p - log p_start), and the last also gets the reply's. Advantages are GAE's, with no
discount, and are whitened over the step's tokens.
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from puretune.grad import Batch, Carry, Objective, Params, Sums
from puretune.pack import Row
from puretune.safeio import Address, require
from torch import Tensor

from puretune import feeds, hf, model, prepare, rollout, train
from puretune.decoding import SampleConfig
from puretune.job import Job, decoder


@dataclass(frozen=True)
class Config(train.Config):
    """Train on the model's own replies, by their rewards and a learned value."""

    sample: SampleConfig = SampleConfig()
    reward: tuple[Address, ...] = ()
    """Each is as --grpo.reward takes it."""
    beta: float = 0.05
    """Weight of the divergence from the starting model."""
    lam: float = 0.95
    """GAE's lambda."""
    clip: float = 0.2
    """How far from 1 a probability ratio may go."""
    value_weight: float = 0.1
    """Weight of the value's loss."""
    updates: int = 2
    """Updates on each step's samples."""

    recipe = "ppo"


def with_value_head(config: train.Config, source: hf.Source, device: torch.device) -> hf.Model:
    """The last stage gives two numbers for each target: its log-probability, and the value before it is drawn."""
    settings = source.json("config.json")
    width = settings.get("text_config", settings).get("hidden_size") or settings["n_embd"]
    net = decoder(config, source, device, fresh={"value_head.weight": torch.zeros(width)})
    *body, head = net.stages

    def both(p: Params, carry: Carry, batch: Batch) -> Tensor:
        assert net.arch
        values = model.final_hidden(net.arch, p, carry, batch).float() @ p["value"].float()
        return torch.stack([head.fn(p, carry, batch), values], 1)

    return net._replace(stages=[*body, head._replace(fn=both, names=head.names | {"value": "value_head.weight"})])


def gae(rewards: Tensor, values: Tensor, lam: float) -> Tensor:
    surprises = rewards + torch.cat([values[1:], torch.zeros(1)]) - values
    for t in reversed(range(len(surprises) - 1)):
        surprises[t] += lam * surprises[t + 1]
    return surprises


def make_feed(config: Config, rewards: dict[str, rollout.Reward], job: Job) -> feeds.Feed:
    start, score = rollout.reference(job), rollout.scorer(job, rewards)

    def feed(params: Params, prompts: list[Row], step: int, split: str) -> feeds.Fed:
        episodes = rollout.play(job, params, prompts, rollout.seeds(config.seed, step, split, prompts), config.sample)
        totals = [its.total or 0.0 for its in score(episodes, step - (split == "train"))[0]]
        tempered = {"temperature": config.sample.temperature}
        rows = [episode.as_row()._replace(numbers=tempered) for episode in episodes]
        now, then = rollout.forward(job, params, rows), rollout.forward(job, params | start, rows)
        kls = [ours[:, 0] - theirs[:, 0] for ours, theirs in zip(now, then, strict=True)]
        advantages = []
        for kl, total, outputs in zip(kls, totals, now, strict=True):
            token_rewards = -config.beta * kl
            token_rewards[-1] += total
            advantages.append(gae(token_rewards, outputs[:, 1], config.lam))
        variance, mean = torch.var_mean(torch.cat(advantages), correction=0)
        for i, own in enumerate(advantages):
            numbers = {"advantage": (own - mean) * (variance + 1e-8).rsqrt(), "returns": own + now[i][:, 1]}
            rows[i] = rows[i]._replace(numbers=tempered | numbers)
        cut = [episode.was_cut for episode in episodes]
        return feeds.Fed(rows, {"reward": totals, "kl": [float(kl.sum()) for kl in kls], "truncated": cut})

    return feed


def loss(config: Config, outputs: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    logprobs, values = outputs.unbind(1)
    ratios = (logprobs - batch.get("first_values", outputs.detach())[:, 0]).exp()
    clipped = ratios.clamp(1 - config.clip, 1 + config.clip)
    policy_loss = -torch.min(ratios * batch["advantage"], clipped * batch["advantage"]).sum()
    value_loss = (values - batch["returns"]).square().sum() / 2
    return policy_loss + config.value_weight * value_loss, len(outputs), {"value_loss": value_loss}


def run(config: Config) -> None:
    require(config.reward, "name a reward with --reward FILE.py:NAME")
    require(config.sample.temperature > 0, "--sample.temperature must be above 0")
    objective = Objective(
        "ppo",
        partial(loss, config),
        is_sum=True,
        updates=config.updates,
        metrics=("reward", "kl", "truncated", "value_loss"),
        ranked_by="reward",
        replies=1,
        reply_tokens=config.sample.max_new_tokens,
    )
    feed = partial(make_feed, config, rollout.load_rewards(config.reward, "--reward"))
    train.train(config, model=with_value_head, encode=prepare.PROMPTS, loss=objective, feed=feed)


if __name__ == "__main__":
    train.main(run, Config)
