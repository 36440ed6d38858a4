"""Model families. The file that is named as a config's `model_type` has `describe(config) -> Arch`, and no mathematics.

Here is what they share: settings are read with their types checked, and whatever is not implemented is refused.
"""

import math
from typing import Any

from safeio.errors import require

Config = dict[str, Any]  # a config.json
MAX_LAYERS = 1024
_REQUIRED: Any = object()


def supported(condition: object, what: str) -> None:
    advice = "examples/any_model.py trains any transformers model"
    require(condition, f"the model's config.json has {what}, which model.py does not implement; {advice}")


def setting(config: Config, key: str, kind: type, default: Any = _REQUIRED, least: float = 1) -> Any:
    """A setting of this type; a number is finite and at least `least`. A null counts as missing."""
    value = config.get(key)
    if value is None:
        require(default is not _REQUIRED, f"the model's config.json lacks {key}")
        return default
    if kind is float:
        fits, wanted = type(value) in (int, float) and 0 <= value < math.inf, "a number of 0 or more"
    elif kind is int:
        fits, wanted = type(value) is int and least <= value < 2**31, f"a whole number from {least} to 2**31"
    else:
        fits, wanted = type(value) is kind, f"a {kind.__name__}"
    require(fits, f"the model's config.json: {key} should be {wanted}, not {value!r:.80}")
    return value


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    count = setting(config, key, int)
    require(count <= MAX_LAYERS, f"the model's config.json: {key} is {count:,}, and the limit is {MAX_LAYERS:,}")
    return count


def only(config: Config, **implemented: Any) -> None:
    """Refuse these settings at any other value."""
    for key, value in implemented.items():
        supported(config.get(key) in (None, value), f"{key} = {config.get(key)}")


def layer_types(config: Config, period: int, local: str = "sliding_attention") -> list[str]:
    """Each layer's kind. Unless the config lists them, the last of every `period` layers has full attention."""
    layers = layer_count(config)
    usual = [local if (i + 1) % period else "full_attention" for i in range(layers)]
    kinds = setting(config, "layer_types", list, usual)
    are_known = all(kind in (local, "full_attention") for kind in kinds)
    supported(are_known and len(kinds) == layers, f"layer_types = {kinds}")
    return kinds


def windows_of(config: Config, kinds: list[str]) -> tuple[int | None, ...]:
    return tuple(setting(config, "sliding_window", int) if kind == "sliding_attention" else None for kind in kinds)


def expert_counts(config: Config, chosen_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts a block has, and how many of them each token goes to."""
    count = setting(config, "num_local_experts" if "num_local_experts" in config else "num_experts", int)
    chosen = setting(config, chosen_key, int)
    require(chosen <= count, f"the model's config.json: {chosen_key} is more than its {count} experts")
    return count, chosen
