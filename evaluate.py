"""Evaluate a model without training it. puretune/validation/ does the work, as it does between a run's steps.

python evaluate.py --model.source MODEL --data.val [NAME=]FILE ... [train.py's flags]
"""

import sys
from dataclasses import dataclass, replace
from typing import NoReturn

from puretune import launch, options
from puretune.job import decoder
from puretune.options import parsing
from puretune.validation import alone
from recipes import grpo
from safeio import UserError, exit_on_user_error

# GRPO's options that have no effect on an evaluation
_FOR_GRPO: options.Keys = ("sample.temperature", "grpo.group_size", "grpo.beta", "grpo.loss", "grpo.updates")
_FOR_GRPO += ("grpo.clip", "grpo.scale", "grpo.average", "grpo.cap", "grpo.entropy", "grpo.mask_*", "grpo.refill")
_FOR_GRPO += ("data.train_on", "data.overlong", "data.window")


def load(*arguments: object, **options: object) -> NoReturn:
    """In a checkout, a reward that imports Hugging Face's `evaluate` gets this file instead. Tell it what to write."""
    way = 'sys.modules.pop("evaluate", None); sys.path.insert(0, sysconfig.get_path("purelib")); import evaluate'
    raise UserError(f"`import evaluate` gives puretune's {__file__}. To get Hugging Face's, write: {way}")


@dataclass(frozen=True)
class _Config(options.Config):
    """Evaluate --model.source on --data.val, without training. With no data, use the demo's validation rows.

    It also takes train.py's config files, whose options for training have no effect. With --grpo.env,
    --grpo.tools or --grpo.reward, it plays episodes and takes the flags of `python -m recipes.grpo`.
    """

    build: str | None = None
    """FILE.py:NAME, a function that builds a model with weights or stages of your own, as `train`'s `model` does."""

    first_flags = ("val.reward", "val.generate", "val.max_new_tokens", "val.samples", "val.worst")
    unlisted = options.FOR_TRAINING


@dataclass(frozen=True)
class _EpisodesConfig(grpo.Config):
    """Evaluate --model.source by playing episodes on --data.val. A row gets one greedy episode by default."""

    unlisted = options.FOR_TRAINING + _FOR_GRPO  # type: ignore[assignment]

    def ignored(self) -> dict[str, str]:
        found = super().ignored()
        found.pop("val.max_new_tokens", None)
        if self.val.only:  # and so not in a training run's config file
            found["sample.temperature"] = "an evaluation samples at --val.temperature"
            found["grpo.group_size"] = "an evaluation plays --val.samples episodes for each row"
        return found


def _play(argv: list[str]) -> None:
    """GRPO's validation. This command's own flags for replies and rewards take the place of that recipe's."""
    config = options.parse(_EpisodesConfig, argv)
    val, scoring, sample = config.val, config.grpo, config.sample
    if val.reward:
        scoring = replace(scoring, reward=val.reward, reward_weights=())
    if val.max_new_tokens != options.ValConfig.max_new_tokens or "val.max_new_tokens" in parsing.named(argv):
        sample = replace(sample, max_new_tokens=val.max_new_tokens)
    val = replace(val, reward=(), generate=0, max_rows=val.generate or val.max_rows, temperature=val.drawn_at)
    grpo.run(replace(config, val=val, grpo=scoring, sample=sample))


def main() -> None:
    argv = ["--val.only", *sys.argv[1:]]
    with exit_on_user_error():
        if parsing.mentions(argv, "grpo"):  # that recipe knows how to play episodes
            _play(argv)
            return
        config = options.parse(_Config, argv)
        alone(config, model=launch.load_function(config.build, "--build") if config.build else decoder)


if __name__ == "__main__":
    main()
