"""Options that are left open, as None, until a run begins. The run settles them once, and then keeps them.

So a default may depend on the job, or change with a release, and no stored run is changed by that.
"""

from dataclasses import replace
from typing import Any, TypeVar

_C = TypeVar("_C")
# Each such option's value in the releases whose configs lack its key, and its value in a new run.
_CHANGED: dict[str, tuple[Any, Any]] = {
    "model.learn_stop": (False, True),
    "model.ignore_history": (True, False),
    "data.allow_hidden": (True, False),
    "data.split_by": ("row", "prompt"),
    "data.skip_test_files": (False, True),
}
# These depend on the job, so `job.plan` or a recipe settles them.
_OF_THE_JOB: tuple[str, ...] = ("optim.lr", "data.max_len", "data.window", "dpo.beta", "sample.max_new_tokens")
_OF_THE_JOB += ("grpo.max_turns", "data.date", "ckpt.higher_is_better", "ckpt.branch_from")


def with_earlier_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.toml that a run has written, with the options that its release did not have yet."""
    for name, (earlier, _) in _CHANGED.items():
        group, key = name.split(".")
        if isinstance(stored.get(group), dict):
            stored = stored | {group: {key: earlier} | stored[group]}
    return stored


def as_settled(config: _C, stored: dict[str, Any]) -> _C:
    """The config with a value for each option that is still open: the stored run's, or else that of a new run."""
    for name, (_, usual) in (dict.fromkeys(_OF_THE_JOB, (None, None)) | _CHANGED).items():
        group, key = name.split(".")
        options: Any = getattr(config, group, None)
        if getattr(options, key, False) is None:
            value = stored.get(group, {}).get(key, "None")
            options = replace(options, **{key: usual if value == "None" else value})
            config = replace(config, **{group: options})  # type: ignore[type-var]
    return config
