"""Model families. The file that is named as a config's `model_type` has `describe(config) -> Arch`, and no mathematics.

Here is what they share: settings are read with their types checked, and whatever is not implemented is refused.
"""

import math
from typing import Any

from layers.rope import Llama3, Scaling, Yarn
from safeio.errors import require

Config = dict[str, Any]  # a config.json
MAX_LAYERS = 1024
_REQUIRED: Any = object()
_ROPE_KEYS = {
    "default": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}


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


def rope_settings(config: Config) -> Config:
    """The RoPE settings, whether they are laid out for transformers 4 or 5. As there, `rope_scaling` comes first."""
    parameters, scaling = setting(config, "rope_parameters", dict, {}), setting(config, "rope_scaling", dict, {})
    settings = {"rope_theta": config.get("rope_theta", 10000.0), **(scaling or parameters)}
    old_type = settings.pop("type", "default")
    base = parameters.get("rope_theta", settings["rope_theta"])
    require(
        base == settings["rope_theta"],
        f"the model's config.json has rope_theta = {base} in rope_parameters, but beside rope_scaling transformers "
        f"takes {settings['rope_theta']}; move the scaling into rope_parameters",
    )
    return {"rope_type": old_type, **settings}


def rope_scaling(settings: Config, context: int) -> Scaling | None:
    kind = setting(settings, "rope_type", str)
    supported(kind in _ROPE_KEYS, f"RoPE of type {kind!r}")
    known = {"rope_type", "rope_theta", "original_max_position_embeddings", *_ROPE_KEYS[kind]}
    for key in settings.keys() - known:
        supported(key == "partial_rotary_factor" and settings[key] == 1, f"the RoPE setting {key} = {settings[key]}")
    if kind == "default":
        return None
    original = setting(settings, "original_max_position_embeddings", float, context)
    factor = setting(settings, "factor", float, context / original)
    if kind == "llama3":
        low, high = setting(settings, "low_freq_factor", float), setting(settings, "high_freq_factor", float)
        return Llama3(factor, low, high, original)
    low, high = setting(settings, "beta_slow", float, 0) or 1, setting(settings, "beta_fast", float, 0) or 32
    gain = setting(settings, "attention_factor", float, _yarn_gain(settings, factor))
    return Yarn(factor, low, high, original, gain, setting(settings, "truncate", bool, True))


def _yarn_gain(settings: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = setting(settings, "mscale", float, 0), setting(settings, "mscale_all_dim", float, 0)
    return (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
