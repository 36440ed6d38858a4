"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, and perhaps a window in the upper layers."""

from dataclasses import replace

from families import Config, layer_count, layer_types, llama, setting
from layers.decoder import Arch

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def windows(config: Config) -> tuple[int | None, ...]:
    window = None
    if setting(config, "use_sliding_window", bool, False):
        window = setting(config, "sliding_window", int, None)
    if setting(config, "layer_types", list, None):
        return tuple(window if kind == "sliding_attention" else None for kind in layer_types(config, 1))
    first = setting(config, "max_window_layers", int, 28, least=0)
    return tuple(window if i >= first else None for i in range(layer_count(config)))


def describe(config: Config) -> Arch:
    config = DEFAULTS | config
    return replace(llama.plain(config), windows=windows(config), biased=("q", "k", "v"))
