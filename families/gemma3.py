"""Gemma 3: Gemma 2 with norms on queries and keys in place of the caps, and another RoPE for layers with a window."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, _towers, gemma2, layer_rope_settings, layer_types, llama, only, setting
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm

_DEFAULTS = {**gemma2.DEFAULTS, "vocab_size": 262208, "max_position_embeddings": 131072}


def _block(config: Config, arch: Arch, i: int) -> Block:
    if arch.windows[i]:
        given = layer_rope_settings(config, "sliding_attention", config.get("rope_local_base_freq", 1e4))
    else:
        given = layer_rope_settings(config, "full_attention", config.get("rope_theta", 1e6))
    norm = Norm(arch.eps, plus_one=True)
    attention = replace(
        llama.attention(arch, i),
        rope=_rope.read(given, arch.head_size, arch.context),
        qk_norm=norm,
        scale=setting(config, "query_pre_attn_scalar", float) ** -0.5,
    )
    return Block(attention, Mlp(arch.mlp_width, arch.activation), norm, norms=gemma2.NORMS)


def describe_text(config: Config) -> Arch:
    config = _DEFAULTS | config
    only(config, use_bidirectional_attention=False, attn_logit_softcapping=None)
    kinds = layer_types(config, setting(config, "sliding_window_pattern", int, 6))
    return replace(gemma2.shared(config, llama.sizes(config), kinds), block=partial(_block, config))


def describe(config: Config) -> Arch:
    arch = _towers.text_decoder(config, describe_text, _towers.LLAVA_TOWERS)
    only(config["text_config"], final_logit_softcapping=None)  # beside a tower, transformers leaves the cap out
    return replace(arch, aliases=_towers.LLAVA_NAMES)
