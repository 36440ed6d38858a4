"""Model families. Each file turns a config.json into an `Arch` with its `describe(config)`, and has no mathematics.

A family's file is named after the config's `model_type`, unless it is shared by close relatives. This file has what all
families use: functions that read a setting and check its type, and that refuse whatever is not implemented.
"""

import math
import pkgutil
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from layers.attention import Attention
from layers.decoder import Arch
from layers.mlp import ACTIVATIONS
from layers.weight_names import TEXT_PREFIX
from safeio import UserError, as_user_error, require

Config = dict[str, Any]  # a config.json
MAX_LAYERS = 1024
ORIGINAL_CONTEXT = "original_max_position_embeddings"
_REQUIRED: Any = object()

# The files that close relatives share. There, each model_type is described by the function of its name.
_RELATIVES = {
    "gemmas": ["gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    "hybrid_qwens": ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"],
    "mistrals": ["mistral", "mixtral", "ministral3", "mistral3"],
    "olmos": ["olmo2", "olmo3"],
    "qwens": ["qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl"],
    "smols": ["smollm3", "smolvlm", "idefics3"],
}
# Settings that we implement at one value only.
_FIXED = {
    "quantization_config": None,
    "rope_interleaved": False,
    "is_causal": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def model_types() -> dict[str, str]:
    """Each model_type that we know, and its function as FILE:NAME. A file is imported only when a config names it."""
    files = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    relatives = {kind: f"{file}:{kind}" for file, kinds in _RELATIVES.items() for kind in kinds}
    return relatives | {file: f"{file}:describe" for file in files if file not in _RELATIVES}


def from_config(config: Config) -> Arch:
    family, known = setting(config, "model_type", str, ""), model_types()
    supported(family in known, f"the model_type {family!r} (not one of {', '.join(sorted(known))})")
    for name in setting(config, "architectures", list, []):
        is_language_model = str(name).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        supported(is_language_model, f"the architecture {name}")
    only(config, **_FIXED)
    only(setting(config, "text_config", dict, {}), **_FIXED)
    describe = pkgutil.resolve_name(f"{__name__}.{known[family]}")
    with as_user_error("the model's config.json has an unusable setting", ZeroDivisionError):
        arch: Arch = describe(config)
        mixers = [block.mixer for block in arch.blocks]
    supported(arch.activation in ACTIVATIONS, f"the activation {arch.activation!r}")
    are_grouped = all(mixer.heads % mixer.kv_heads == 0 for mixer in mixers if isinstance(mixer, Attention))
    require(are_grouped, "the model's config.json: its key heads do not divide its query heads")
    return arch


def dropouts(config: Config) -> list[str]:
    """The settings that ask for dropout, which puretune never applies."""
    text = config.get("text_config") if isinstance(config.get("text_config"), dict) else config
    keys = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "router_jitter_noise")
    return [key for key in keys if text and text.get(key)]


def beside_towers(
    config: Config,
    describe: Callable[[Config], Arch],
    towers: tuple[str, ...],
    kind: str = "",
    prefix: str = TEXT_PREFIX,
    aliases: tuple[tuple[str, str], ...] = (),
) -> Arch:
    """The text decoder of a model that also has towers for images or sound. An export keeps those towers.

    `describe` reads the text_config, whose model_type must be `kind`. `towers` match the towers' tensor names.
    """
    text = setting(config, "text_config", dict)
    kind = kind or f"{config['model_type']}_text"
    supported(setting(text, "model_type", str, kind) == kind, f"a text_config of type {text.get('model_type')!r}")
    arch = describe(text)
    names = {local: re.sub(r"^model\.", prefix, name) for local, name in arch.names.items()}
    carried = (*(re.sub(r"^model\.", prefix, name) for name in arch.carried), *towers)
    tied = setting(config, "tie_word_embeddings", bool, arch.tied)
    return replace(arch, tied=tied, names=names, carried=carried, aliases=aliases)


# Reading settings


def supported(condition: object, what: str) -> None:
    advice = "examples/any_model.py trains any transformers model"
    require(condition, f"the model's config.json has {what}, which model.py does not implement; {advice}")


def setting(config: Config, key: str, kind: type, default: Any = _REQUIRED, least: float = 1) -> Any:
    """Read a setting and check its type. A null counts as missing, and a whole number must be at least `least`."""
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


def expert_counts(config: Config, chosen_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts a block has, and how many of them each token goes to."""
    count = setting(config, "num_local_experts" if "num_local_experts" in config else "num_experts", int)
    chosen = setting(config, chosen_key, int)
    require(chosen <= count, f"the model's config.json: {chosen_key} is more than its {count} experts")
    return count, chosen


# RoPE's settings, which transformers 4 and 5 lay out differently


def with_rope_type(given: Config) -> Config:
    """Older configs say `type` for `rope_type`."""
    given = dict(given)
    return {"rope_type": given.pop("type", "default"), **given}


def rope_settings(config: Config) -> Config:
    """For a model with one RoPE. As in transformers, `rope_scaling` overrides `rope_parameters`."""
    parameters, scaling = setting(config, "rope_parameters", dict, {}), setting(config, "rope_scaling", dict, {})
    found = with_rope_type({"rope_theta": config.get("rope_theta", 10000.0), **(scaling or parameters)})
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
