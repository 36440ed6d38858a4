"""Options that are left open, as None, until a run begins. The run settles them once, and then keeps them.

So a default may depend on the job, or change with a release, and no stored run is changed by that.
"""

from dataclasses import replace
from typing import Any, TypeVar

_C = TypeVar("_C")
# Each such option, with the value that it had in the releases whose configs lack its key. None: no config lacks it.
KEPT: dict[str, Any] = {
    "model.learn_stop": False,
    "model.ignore_history": True,
    "optim.lr": None,
    "data.max_len": None,
    "data.allow_hidden": True,
    "data.window": None,  # left open, it follows the stored length
    "data.split_by": "row",
    "data.skip_test_files": False,
    "dpo.beta": None,
    "sample.max_new_tokens": None,
    "grpo.max_turns": None,
    "ckpt.higher_is_better": None,
    "ckpt.branch_from": None,
}


def with_earlier_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.toml that a run has written, with the options that its release did not have yet."""
    for name, earlier in KEPT.items():
        group, key = name.split(".")
        if earlier is not None and isinstance(stored.get(group), dict):
            stored = stored | {group: {key: earlier} | stored[group]}
    return stored


def as_settled(config: _C, stored: dict[str, Any]) -> _C:
    """The config with the stored run's value for each option that is still open."""
    for name in KEPT:
        group, key = name.split(".")
        options: Any = getattr(config, group, None)
        value = stored.get(group, {}).get(key, "None")
        if getattr(options, key, False) is None and value != "None":
            config = replace(config, **{group: replace(options, **{key: value})})  # type: ignore[type-var]
    return config
