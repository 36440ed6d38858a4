"""Build a `Rope` from the RoPE settings in a config."""

import math
from dataclasses import replace

from families import ORIGINAL_CONTEXT, Config, only, rope_settings, setting, supported, with_rope_type
from layers.decoder import Arch
from layers.rope import Dynamic, Llama3, LongRope, Rope, Scaling, Stretched, Yarn
from safeio import require

# For each type of RoPE, the settings that it takes besides the common ones.
_KEYS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}


def read(given: Config, arch: Arch, may_be_partial: bool = False) -> Rope:
    kind, head_size = setting(given, "rope_type", str), arch.head_size
    supported(kind in _KEYS, f"RoPE of type {kind!r}")
    known = ("rope_type", "rope_theta", "partial_rotary_factor", ORIGINAL_CONTEXT, *_KEYS[kind])
    for key, value in given.items():
        supported(key in known, f"the RoPE setting {key} = {value}")
    base, share = float(setting(given, "rope_theta", float)), setting(given, "partial_rotary_factor", float, 1)
    is_allowed = share == 1 or (0 < share < 1 and (may_be_partial or kind == "proportional"))
    supported(is_allowed, f"partial_rotary_factor = {share}")
    size = int(head_size * share)
    if kind == "proportional":  # the frequencies are those of a whole head, but the lowest are set to 0
        factors = [setting(given, "factor", float, 1) if i < size // 2 else math.inf for i in range(head_size // 2)]
        return Rope(head_size, base, Stretched(tuple(factors)))
    supported(size > 0 and size % 2 == 0, f"RoPE over {size} channels")
    return Rope(size, base, None if kind == "default" else _scaling(given, kind, size // 2, arch.context))


def of_kind(config: Config, arch: Arch, kind: str, base: float) -> Rope:
    """For a model with a RoPE for each kind of layer. `rope_scaling` applies only to full attention."""
    by_kind = setting(config, "rope_parameters", dict, {})
    for key in by_kind:
        supported(key in ("full_attention", "sliding_attention"), f"the RoPE setting {key}, for no kind of layer")
    only(config, partial_rotary_factor=1)
    given = {"rope_theta": base, **setting(by_kind, kind, dict, {})}
    if kind == "full_attention":
        given.update(setting(config, "rope_scaling", dict, {}))
    only(given, truncate=True)  # transformers ignores this setting in such a model
    return read(with_rope_type(given), arch)


def with_axes(config: Config, arch: Arch, sections: list[int], interleaved: bool, may_be_partial: bool = False) -> Rope:
    """Qwen's multimodal RoPE. `mrope_section` says how many frequencies follow time, a picture's rows and its columns.

    The three axes take a run of frequencies each, or are `interleaved`. As in transformers, the family decides which,
    and `mrope_interleaved` is ignored.
    """
    given = rope_settings(config)
    sections = setting(given, "mrope_section", list, sections)
    given = {key: value for key, value in given.items() if key not in ("mrope_section", "mrope_interleaved")}
    if given["rope_type"] == "mrope":  # an older name
        given["rope_type"] = "default"
    rope = read(given, arch, may_be_partial)
    frequencies = rope.size // 2
    are_counts = len(sections) == 3 and all(type(count) is int and count >= 0 for count in sections)
    require(are_counts, "the model's config.json: mrope_section should be three whole numbers")
    if interleaved:
        return replace(rope, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(frequencies)))
    require(sum(sections) == frequencies, f"the model's config.json: mrope_section should add up to {frequencies}")
    return replace(rope, axes=tuple(axis for axis, count in enumerate(sections) for _ in range(count)))


def _scaling(given: Config, kind: str, frequencies: int, context: int) -> Scaling:
    if kind == "linear":
        return Stretched((setting(given, "factor", float),) * frequencies)
    if kind == "dynamic":
        return Dynamic(setting(given, "factor", float), context)
    original = setting(given, ORIGINAL_CONTEXT, float, context)
    factor = setting(given, "factor", float, context / original)
    if kind == "llama3":
        low, high = setting(given, "low_freq_factor", float), setting(given, "high_freq_factor", float)
        return Llama3(factor, low, high, original)
    if kind == "longrope":
        usual_gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 1)))
        short, long = _factors(given, "short_factor", frequencies), _factors(given, "long_factor", frequencies)
        return LongRope(short, long, int(original), setting(given, "attention_factor", float, usual_gain))
    low, high = setting(given, "beta_slow", float, 0) or 1, setting(given, "beta_fast", float, 0) or 32
    growth = 0.1 * math.log(max(factor, 1))
    above, below = setting(given, "mscale", float, 0), setting(given, "mscale_all_dim", float, 0)
    usual_gain = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    gain = setting(given, "attention_factor", float, usual_gain)
    return Yarn(factor, low, high, original, gain, setting(given, "truncate", bool, True))


def _factors(given: Config, key: str, frequencies: int) -> Stretched:
    factors = setting(given, key, list)
    fits = len(factors) == frequencies and all(type(factor) in (int, float) and factor > 0 for factor in factors)
    require(fits, f"the model's config.json: {key} should be {frequencies} numbers above 0")
    return Stretched(tuple(factors))
