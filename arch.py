"""A Hugging Face config.json to an `Arch`. Whatever would make a different model is refused, never ignored."""

from typing import Any

from model import ACTIVATIONS, Arch
from safeio.errors import UserError, require

_OTHER_MODELS = "examples/any_model.py trains any transformers model"
# What transformers assumes where a config is silent, if it is not the same for every family.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128},
    "gpt2": {"n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257},
}
# Settings that we implement at one value only.
_FIXED = {
    **{"quantization_config": None, "partial_rotary_factor": 1, "rope_interleaved": False, "is_causal": True},
    **{"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
}
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _supported(condition: object, what: str) -> None:
    require(condition, f"the model's config.json has {what}, which model.py does not implement; {_OTHER_MODELS}")


def rope(config: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings, whether they are laid out for transformers 4 or 5."""
    settings = {"rope_theta": config.get("rope_theta", 10000.0), **(config.get("rope_parameters") or {})}
    settings |= config.get("rope_scaling") or {}
    return {"rope_type": settings.pop("type", "default"), **settings}


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    layers, family = config["num_hidden_layers"], config["model_type"]
    window = config["sliding_window"] if family == "mistral" or config.get("use_sliding_window") else None
    first = 0 if family == "mistral" else config.get("max_window_layers", 28)
    usual = ["sliding_attention" if window and i >= first else "full_attention" for i in range(layers)]
    kinds = config.get("layer_types") or usual
    free = family.startswith("qwen") and set(kinds) <= {"full_attention", "sliding_attention"} and len(kinds) == layers
    _supported(free or kinds == usual, f"layer_types = {kinds}")
    return tuple(window if kind == "sliding_attention" and family != "llama" else None for kind in kinds)


def _llama_like(config: dict[str, Any]) -> Arch:
    family, heads, settings = config["model_type"], config["num_attention_heads"], rope(config)
    _supported(settings["rope_type"] in ("default", "llama3"), f"RoPE of type {settings['rope_type']!r}")
    for key in settings.keys() - {"rope_type", "rope_theta", *_LLAMA3}:
        _supported(key == "partial_rotary_factor" and settings[key] == 1, f"the RoPE setting {key} = {settings[key]}")
    biased = ("q", "k", "v") if family == "qwen2" else ()
    biased += ("q", "k", "v", "o") if family in ("llama", "qwen3") and config.get("attention_bias") else ()  # type: ignore[assignment]
    biased += ("gate", "up", "down") if family == "llama" and config.get("mlp_bias") else ()  # type: ignore[assignment]
    pad = config.get("pad_token_id")
    return Arch(
        vocab=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_size=config.get("head_dim") or config["hidden_size"] // heads,
        windows=_windows(config),
        context=config["max_position_embeddings"],
        eps=config.get("rms_norm_eps", 1e-6),
        activation=config.get("hidden_act", "silu"),
        tied=config.get("tie_word_embeddings", False),
        biased=biased,
        qk_norm=family == "qwen3",
        rope_base=float(settings["rope_theta"]),
        rope_llama3=tuple(settings[key] for key in _LLAMA3) if settings["rope_type"] == "llama3" else None,
        padding_id=None if pad is None else pad % config["vocab_size"],
    )


def _gpt2(config: dict[str, Any]) -> Arch:
    return Arch(
        vocab=config["vocab_size"],
        width=config["n_embd"],
        mlp_width=config.get("n_inner") or 4 * config["n_embd"],
        heads=config["n_head"],
        kv_heads=config["n_head"],
        head_size=config["n_embd"] // config["n_head"],
        windows=(None,) * config["n_layer"],
        context=config["n_positions"],
        eps=config.get("layer_norm_epsilon", 1e-5),
        activation=config.get("activation_function", "gelu_new"),
        tied=config.get("tie_word_embeddings", True),
        gpt2=True,
        biased=("qkv", "o", "up", "down"),
    )


def from_config(config: dict[str, Any]) -> Arch:
    family = config.get("model_type", "")
    _supported(family in _DEFAULTS, f"the model_type {family!r} (not one of {', '.join(_DEFAULTS)})")
    for name in config.get("architectures") or []:
        _supported(name.endswith(("ForCausalLM", "LMHeadModel")), f"the architecture {name}")
    for key, value in _FIXED.items():
        _supported(config.get(key) in (None, value), f"{key} = {config.get(key)}")
    try:
        arch = (_gpt2 if family == "gpt2" else _llama_like)(_DEFAULTS[family] | config)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"the model's config.json has a missing or unusable setting: {error}") from error
    _supported(arch.activation in ACTIVATIONS, f"the activation {arch.activation!r}")
    return arch


def dropouts(config: dict[str, Any]) -> list[str]:
    return [key for key in ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop") if config.get(key)]
