"""SmolLM3: Llama with no RoPE in every fourth layer."""

from dataclasses import replace
from functools import partial

from families import Config, layer_count, layer_types, llama, setting, supported, windows_of
from layers.decoder import Arch, Block

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "pad_token_id": 128004,
    "tie_word_embeddings": True,
}


def _block(has_rope: list[int], arch: Arch, i: int) -> Block:
    usual = llama.block(arch, i)
    return usual if has_rope[i] else replace(usual, mixer=replace(llama.attention(arch, i), rope=None))


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    layers, period = layer_count(config), setting(config, "no_rope_layer_interval", int, 4)
    # Despite its name, the list has a 1 for a layer with RoPE.
    has_rope = setting(config, "no_rope_layers", list, [int((i + 1) % period > 0) for i in range(layers)])
    supported(len(has_rope) >= layers and all(flag in (0, 1) for flag in has_rope), f"no_rope_layers = {has_rope}")
    slides = setting(config, "use_sliding_window", bool, False) and config.get("sliding_window")
    usual = ["sliding_attention" if slides and not has_rope[i] else "full_attention" for i in range(layers)]
    kinds = layer_types(config, 1) if config.get("layer_types") else usual
    arch = replace(llama.plain(config), biased=llama.biases(config))
    return replace(arch, windows=windows_of(config, kinds), block=partial(_block, has_rope))
