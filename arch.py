"""A Hugging Face config.json to an `Arch`, by its family's file. What would make a different model is refused."""

import importlib
import pkgutil
from typing import Any

import families
from _internal.config_json import rope_settings
from families import only, setting, supported
from layers.attention import Attention
from layers.decoder import Arch
from layers.mlp import ACTIVATIONS
from safeio.errors import UserError, require

# Settings that we implement at one value only.
_FIXED = {
    "quantization_config": None,
    "rope_interleaved": False,
    "is_causal": True,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}


def rope(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings, whether they are laid out for transformers 4 or 5."""
    return rope_settings(config)


def model_types() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(families.__path__) if not module.name.startswith("_")]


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
        arch: Arch = importlib.import_module(f"families.{family}").describe(config)
        mixers = [described.mixer for described in arch.blocks]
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
