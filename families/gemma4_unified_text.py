"""The Gemma 4 that has no towers: its decoder has neither inputs for each layer nor experts."""

from families import Config, gemma4_text
from layers.decoder import Arch

_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024}


def describe(config: Config) -> Arch:
    return gemma4_text.describe(_DEFAULTS | config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})
