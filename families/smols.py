"""The Smol models that are more than a plain Llama."""

from dataclasses import replace

from families import Config, beside_towers, layer_count, layer_types, llama, setting, supported
from layers.decoder import Arch, Block

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "pad_token_id": 128004,
    "tie_word_embeddings": True,
}


def smollm3(config: Config) -> Arch:
    """No RoPE in every fourth layer."""
    config = _DEFAULTS | config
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
