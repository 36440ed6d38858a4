"""Qwen3-VL: Qwen3 with a vision tower, and a RoPE whose frequencies follow time, rows and columns in turn."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, _towers, llama, rope_settings
from layers.decoder import Arch

_DEFAULTS = {"max_position_embeddings": 128000, "num_key_value_heads": 32, "head_dim": 128, "rope_theta": 5e5}


def _text(config: Config) -> Arch:
    config = _DEFAULTS | config
    llama.refuse_other_layer_types(config, "full_attention")
    arch = llama.sizes(config)
    rope = _rope.read_with_axes(rope_settings(config), arch.head_size, arch.context, [24, 20, 20], interleaved=True)
    block = partial(llama.block_with_rope, rope)
    return replace(arch, biased=llama.attention_biases(config), qk_norm=True, block=block)


def describe(config: Config) -> Arch:
    config = {"tie_word_embeddings": False} | config  # text_config's own setting does not count
    return _towers.text_decoder(config, _text, ("model.visual.*",))
