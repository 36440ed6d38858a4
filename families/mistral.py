"""Mistral: Llama with one sliding window for every layer."""

from dataclasses import replace

from families import Config, layer_count, llama, setting
from layers.decoder import Arch

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def windows(config: Config) -> tuple[int | None, ...]:
    window = setting(config, "sliding_window", int, None)
    llama.refuse_other_layer_types(config, "sliding_attention" if window else "full_attention")
    return (window,) * layer_count(config)


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    return replace(llama.plain(config), windows=windows(config))
