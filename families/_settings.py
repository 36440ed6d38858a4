"""Reading a model's config.json: a setting with its type checked, and RoPE's as transformers 4 and 5 lay them out."""

import math
from typing import Any

from safeio import require

Config = dict[str, Any]  # a config.json
ORIGINAL_CONTEXT = "original_max_position_embeddings"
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


def only(config: Config, **implemented: Any) -> None:
    """Refuse these settings at any other value."""
    for key, value in implemented.items():
        supported(config.get(key) in (None, value), f"{key} = {config.get(key)}")


def _with_type(given: Config) -> Config:
    given = dict(given)
    return {"rope_type": given.pop("type", "default"), **given}


def rope_settings(config: Config) -> Config:
    """For a model with one RoPE. As in transformers, `rope_scaling` comes first."""
    parameters, scaling = setting(config, "rope_parameters", dict, {}), setting(config, "rope_scaling", dict, {})
    found = _with_type({"rope_theta": config.get("rope_theta", 10000.0), **(scaling or parameters)})
    base = parameters.get("rope_theta", found["rope_theta"])
    require(
        base == found["rope_theta"],
        f"the model's config.json has rope_theta = {base} in rope_parameters, but beside rope_scaling transformers "
        f"takes {found['rope_theta']}; move the scaling into rope_parameters",
    )
    if config.get("partial_rotary_factor") is not None:
        found.setdefault("partial_rotary_factor", config["partial_rotary_factor"])
    if config.get(ORIGINAL_CONTEXT) is not None and found["rope_type"] != "default":
        found[ORIGINAL_CONTEXT] = config[ORIGINAL_CONTEXT]
    return found


def layer_rope_settings(config: Config, kind: str, base: float) -> Config:
    """For a model with a RoPE for each kind of layer. `rope_scaling` is for full attention alone."""
    by_kind = setting(config, "rope_parameters", dict, {})
    for key in by_kind:
        supported(key in ("full_attention", "sliding_attention"), f"the RoPE setting {key}, for no kind of layer")
    only(config, partial_rotary_factor=1)
    found = {"rope_theta": base, **setting(by_kind, kind, dict, {})}
    if kind == "full_attention":
        found.update(setting(config, "rope_scaling", dict, {}))
    only(found, truncate=True)  # transformers does not read it here
    return _with_type(found)
