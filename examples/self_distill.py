"""Self-distillation: the teacher is a moving average of the model, and is shown the answer.

    python examples/self_distill.py --data.train examples/demo/sums.jsonl --sample.max-new-tokens 16 --out runs/self

The model replies to a row's prompt. The teacher scores that reply after a prompt which also has the row's `answer`.
A token's loss is (log p - log p_teacher)^2 / 2. On the model's own samples, its gradient is that of KL(p || p_teacher).
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
from puretune.grad import Batch, Objective, Params, Sums
from puretune.pack import Row, Tokens
from puretune.safeio import UserError, require
from torch import Tensor

from puretune import capacity, feeds, prepare, rollout, train
from puretune.decoding import SampleConfig
from puretune.job import Job


@dataclass(frozen=True)
class Config(train.Config):
    """Learn from a moving average of the model that is shown each row's `answer`."""

    sample: SampleConfig = SampleConfig()
    follow: float = 0.02
    """Before each step, the teacher moves this share of the way to the model."""
    hint: str = "\n\nThe right answer is: {answer}\nNow give it in your own words."
    """What the teacher sees after the prompt."""

    recipe = "self_distill"
    rates = (1e-5, 1e-4)


def as_the_teacher_sees(config: Config, job: Job, episode: rollout.Episode) -> Row:
    if isinstance(episode.prompt, str) or "answer" not in episode.columns:
        raise UserError(f"{episode.place}: the row needs a prompt with turns, and an `answer`")
    *earlier, last = episode.prompt.messages
    hinted = last | {"content": last["content"] + config.hint.format(answer=episode.columns["answer"])}
    context = rollout.encode_prompt(job, [*earlier, hinted], episode.prompt.tools)
    ids = np.array(context + episode.sampled_ids)
    return Row([Tokens(ids, np.arange(len(ids)) >= len(context))])


def make_feed(config: Config, job: Job) -> feeds.Feed:
    def feed(params: Params, prompts: list[Row], step: int, split: str, state: Params | None) -> feeds.Fed:
        teacher = {name: (state or params)[name].lerp(params[name], config.follow) for name in job.trained}
        episodes = rollout.play(job, params, prompts, rollout.seeds(config.seed, step, split, prompts), config.sample)
        scored = rollout.forward(job, params | teacher, [as_the_teacher_sees(config, job, one) for one in episodes])
        rows = [one.as_row()._replace(numbers={"teacher": its}) for one, its in zip(episodes, scored, strict=True)]
        return feeds.Fed(rows, {"truncated": [one.was_cut for one in episodes]}, state=teacher)

    return feed


def loss(logprobs: Tensor, batch: Batch) -> tuple[Tensor, int, Sums]:
    gaps = logprobs - batch["teacher"]
    return gaps.square().sum() / 2, len(gaps), {"kl": gaps.sum()}


def run(config: Config) -> None:
    require(config.sample.temperature == 1, "the loss holds only for samples at --sample.temperature 1")
    most = config.sample.max_new_tokens
    objective = Objective("self_distill", loss, is_sum=True, metrics=("kl", "truncated"), replies=1, reply_tokens=most)
    held = capacity.Held(config.sample, reference=True)
    train.train(config, encode=prepare.PROMPTS, loss=objective, feed=partial(make_feed, config), held=held)


if __name__ == "__main__":
    train.main(run, Config)
