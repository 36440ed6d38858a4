"""Evaluate a model without training it. puretune/validation/ does the work, as it does between a run's steps.

python evaluate.py --model.source MODEL --data.val [NAME=]FILE ... [train.py's flags]
"""

import sys
from dataclasses import dataclass
from typing import NoReturn

from puretune import launch, options
from puretune.job import decoder
from puretune.options import parsing
from puretune.validation import alone
from recipes import grpo
from safeio import UserError, exit_on_user_error


def load(*arguments: object, **options: object) -> NoReturn:
    """In a checkout, a reward that imports Hugging Face's `evaluate` gets this file instead. Tell it what to write."""
    way = 'sys.modules.pop("evaluate", None); sys.path.insert(0, sysconfig.get_path("purelib")); import evaluate'
    raise UserError(f"`import evaluate` gives puretune's {__file__}. To get Hugging Face's, write: {way}")


@dataclass(frozen=True)
class _Config(options.Config):
    """Evaluate --model.source on --data.val, without training. With no data, use the demo's validation rows.

    It takes train.py's flags and config files; those that only concern training have no effect. With --grpo.env,
    --grpo.tools or --grpo.reward, it plays episodes and takes the flags of `python -m recipes.grpo`.
    """

    build: str | None = None
    """FILE.py:NAME, a function that builds a model with weights or stages of your own, as `train`'s `model` does."""


def main() -> None:
    with exit_on_user_error():
        if parsing.mentions(sys.argv[1:], "grpo"):  # that recipe knows how to play episodes
            grpo.evaluate(sys.argv[1:])
            return
        config = options.parse(_Config, ["--val.only", *sys.argv[1:]])
        alone(config, model=launch.load_function(config.build, "--build") if config.build else decoder)


if __name__ == "__main__":
    main()
