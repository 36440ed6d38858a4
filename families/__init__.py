"""Model families. The file that is named as a config's `model_type` has `describe(config) -> Arch`, and no mathematics.

Here is what they share: settings are read with their types checked, and whatever is not implemented is refused.
"""

from _internal.config_json import Config, only, setting, supported
from safeio.errors import require

MAX_LAYERS = 1024


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    count = setting(config, key, int)
    require(count <= MAX_LAYERS, f"the model's config.json: {key} is {count:,}, and the limit is {MAX_LAYERS:,}")
    return count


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
