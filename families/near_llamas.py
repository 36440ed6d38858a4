"""The families that are Llama with a few changes: Granite, OLMo, Phi, SmolLM3 and SmolVLM."""

from dataclasses import replace
from typing import Any

import families
from families import ORIGINAL_CONTEXT, Config, beside_towers, layer_count, layer_types, llama, setting, supported
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm

_OLMO_NAMES = llama.NAMES | {"attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
_OLMO_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}
_PHI_NAMES = llama.NAMES | {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
_PHI_DEFAULTS = {"max_position_embeddings": 4096, ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000}
_SMOL_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "pad_token_id": 128004,
    "tie_word_embeddings": True,
}


def granite(config: Config) -> Arch:
    """Multipliers on the embeddings, the attention scores, each residual branch and the logits."""

    def block(arch: Arch, i: int) -> Block:
        usual = llama.block(arch, i, scale=setting(config, "attention_multiplier", float, 1.0))
        return replace(usual, branch_scale=setting(config, "residual_multiplier", float, 1.0))

    embed_scale = setting(config, "embedding_multiplier", float, 1.0)
    logit_scale = 1 / setting(config, "logits_scaling", float, 1.0)
    return replace(llama.describe(config), embed_scale=embed_scale, logit_scale=logit_scale, block=block)


def _olmo_block(arch: Arch, i: int, **changes: Any) -> Block:
    """Its norms come after attention and the MLP, and its query and key norms span all heads."""
    block = llama.block(arch, i, qk_norm=Norm(arch.eps), norm_spans_heads=True, **changes)
    return replace(block, norms=("attn_out_norm", "mlp_out_norm"))


def olmo2(config: Config) -> Arch:
    config = _OLMO_DEFAULTS | config
    llama.refuse_other_layer_types(config, "full_attention")
    return replace(llama.plain(config), biased=llama.attention_biases(config), block=_olmo_block, names=_OLMO_NAMES)


def olmo3(config: Config) -> Arch:
    """A sliding window in three layers of four. RoPE is scaled only in the layers without one."""
    config = _OLMO_DEFAULTS | {"sliding_window": 4096} | config
    kinds = layer_types(config, 4)

    def block(arch: Arch, i: int) -> Block:
        # For layers with a window, transformers ignores a rope_theta at the config's top level.
        base = 5e5 if arch.windows[i] else config.get("rope_theta", 5e5)
        return _olmo_block(arch, i, rope=families.rope_of_kind(config, arch, kinds[i], base))

    windows, biased = llama.windows_by_kind(config, kinds), llama.attention_biases(config)
    return replace(llama.sizes(config), windows=windows, biased=biased, block=block, names=_OLMO_NAMES)


def phi3(config: Config) -> Arch:
    """Phi-3 and Phi-4: fused projections, and a RoPE that may rotate only a part of each head."""
    config = _PHI_DEFAULTS | config
    given = families.rope_settings(config)
    if given["rope_type"] in ("su", "yarn"):  # older names, in Phi's first releases
        given["rope_type"] = "longrope"

    def block(arch: Arch, i: int) -> Block:
        usual = llama.block(arch, i, rope=families.read_rope(given, arch, may_be_partial=True), fused=True)
        return replace(usual, mlp=Mlp(arch.mlp_width, arch.activation, fused=True))

    return replace(llama.sizes(config), windows=llama.one_window(config), block=block, names=_PHI_NAMES)


def smollm3(config: Config) -> Arch:
    """No RoPE in every fourth layer."""
    config = _SMOL_DEFAULTS | config
    layers, period = layer_count(config), setting(config, "no_rope_layer_interval", int, 4)
    # Despite its name, the list has a 1 for a layer with RoPE.
    has_rope = setting(config, "no_rope_layers", list, [int((i + 1) % period > 0) for i in range(layers)])
    supported(len(has_rope) >= layers and all(flag in (0, 1) for flag in has_rope), f"no_rope_layers = {has_rope}")
    slides = setting(config, "use_sliding_window", bool, False) and config.get("sliding_window")
    usual = ["sliding_attention" if slides and not has_rope[i] else "full_attention" for i in range(layers)]
    windows = llama.windows_by_kind(config, layer_types(config, 1) if config.get("layer_types") else usual)

    def block(arch: Arch, i: int) -> Block:
        return llama.block(arch, i) if has_rope[i] else llama.block(arch, i, rope=None)

    return replace(llama.plain(config), biased=llama.biases(config), windows=windows, block=block)


def smolvlm(config: Config) -> Arch:
    """A Llama with a vision tower."""
    config = {"tie_word_embeddings": False} | config  # text_config's own setting does not count
    towers = ("model.vision_model.*", "model.connector.*")
    return beside_towers(config, llama.describe, towers, kind="llama", prefix="model.text_model.")


idefics3 = smolvlm
