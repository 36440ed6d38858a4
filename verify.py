"""Compare with transformers on your own model, data and machine: token ids, loss and gradient, for a few rows.

python verify.py [train.py's flags]

The exit status is 1 if they differ. The two models are on the device one after the other, and nothing is trained.
"""

import sys
from dataclasses import dataclass

import train
from puretune import options
from puretune.verifying import compare
from safeio import say

_OF_A_RUN = ("out", "epochs", "max_steps", "batch_size", "hooks", "dryrun", "shard*", "memory_gb", "data.val*")
_GROUPS = ("optim.*", "val.*", "ckpt.*", "log.*", "profile.*")


@dataclass(frozen=True)
class _Config(options.Config):
    """Compare a few rows' token ids, loss and gradient with transformers'. It takes train.py's config files too."""

    first_flags = ("dtype",)
    unlisted = (*_OF_A_RUN, *_GROUPS, "model.balance_loss", "model.add_tokens", "model.learn_stop", "lora.adapter")


def _report(config: options.Config) -> None:
    checks = compare(config)
    say(f"{'':<10}{'puretune':>14}{'transformers':>14}{'difference':>12}{'limit':>8}")
    for name, ours, theirs, difference, limit in checks:
        verdict = "ok" if difference <= limit else "DIFFERENT"
        say(f"{name:<10}{ours:>14.7g}{theirs:>14.7g}{difference:>12.1e}{limit:>8g}  {verdict}")
    if not all(check.difference <= check.limit for check in checks):
        sys.exit(1)


def main() -> None:
    train.main(_report, _Config)


if __name__ == "__main__":
    main()
