"""Model families. The file that is named as a config's `model_type` has `describe(config) -> Arch`, and no mathematics.

Here is what they share: settings are read with their types checked, and whatever is not implemented is refused.
"""

import importlib
import pkgutil
from typing import Any

from families._settings import Config, only, rope_settings, setting, supported
from layers.attention import Attention
from layers.decoder import Arch
from layers.mlp import ACTIVATIONS
from safeio import UserError, require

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


# Settings that we implement at one value only.
_FIXED = {
    "quantization_config": None,
    "rope_interleaved": False,
    "is_causal": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def model_types() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]


def from_config(config: dict[str, Any]) -> Arch:
    family = setting(config, "model_type", str, "")
    known = model_types()
    supported(family in known, f"the model_type {family!r} (not one of {', '.join(known)})")
    for name in setting(config, "architectures", list, []):
        supported(
            str(name).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")), f"the architecture {name}"
        )
    only(config, **_FIXED)
    only(setting(config, "text_config", dict, {}), **_FIXED)
    try:
        arch: Arch = importlib.import_module(f"{__name__}.{family}").describe(config)
        mixers = [parts.mixer for parts in arch.blocks]
    except ZeroDivisionError as error:
        raise UserError(f"the model's config.json has an unusable setting: {error}") from error
    supported(arch.activation in ACTIVATIONS, f"the activation {arch.activation!r}")
    are_grouped = all(mixer.heads % mixer.kv_heads == 0 for mixer in mixers if isinstance(mixer, Attention))
    require(are_grouped, "the model's config.json: its key heads do not divide its query heads")
    return arch


def dropouts(config: dict[str, Any]) -> list[str]:
    text = config.get("text_config") if isinstance(config.get("text_config"), dict) else config
    keys = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "router_jitter_noise")
    return [key for key in keys if text and text.get(key)]
