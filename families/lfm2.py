"""LFM2: a short convolution in most layers, and attention with normed queries and keys in the others."""

import math
from dataclasses import replace
from functools import partial

from families import Config, layer_count, layer_types, llama, setting
from layers.convolution import ShortConvolution
from layers.decoder import Arch, Block

_NAMES = {
    **llama.NAMES,
    "attn_norm": "operator_norm",
    "o": "self_attn.out_proj",
    "q_norm": "self_attn.q_layernorm",
    "k_norm": "self_attn.k_layernorm",
    "in": "conv.in_proj",
    "convolution": "conv.conv",
    "mlp_norm": "ffn_norm",
    "gate": "feed_forward.w1",
    "up": "feed_forward.w3",
    "down": "feed_forward.w2",
    "norm": "model.embedding_norm",
}
_DEFAULTS = {"max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6, "pad_token_id": 0}


def _mlp_width(config: Config) -> int:
    width = setting(config, "block_ff_dim", int, None) or setting(config, "intermediate_size", int)
    if not setting(config, "block_auto_adjust_ff_dim", bool, True):
        return width
    if config.get("block_ffn_dim_multiplier", 1) is None:
        return 2 * width // 3
    width = int(2 * width // 3 * setting(config, "block_ffn_dim_multiplier", float, 1))
    multiple = setting(config, "block_multiple_of", int, 256)
    return multiple * math.ceil(width / multiple)


def _kinds(config: Config) -> list[str]:
    layers = range(layer_count(config))
    attending = setting(config, "full_attn_idxs", list, layers)
    listed = setting(config, "layer_types", list, ["full_attention" if i in attending else "conv" for i in layers])
    return layer_types(config | {"layer_types": listed}, 1, local="conv")


def _block(config: Config, kinds: list[str], arch: Arch, i: int) -> Block:
    if kinds[i] == "full_attention":
        return llama.block(arch, i)
    size, biased = setting(config, "conv_L_cache", int, 3), setting(config, "conv_bias", bool, False)
    mixer = ShortConvolution(arch.width, size, biased)
    return replace(llama.block(arch, i), mixer=mixer, names=(("o", "conv.out_proj"),))


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    return replace(
        llama.plain(config | {"intermediate_size": _mlp_width(config), "hidden_act": "silu"}),
        eps=setting(config, "norm_eps", float, 1e-5),
        tied=setting(config, "tie_embedding", bool, setting(config, "tie_word_embeddings", bool, True)),
        qk_norm=True,
        block=partial(_block, config, _kinds(config)),
        names=_NAMES,
    )
