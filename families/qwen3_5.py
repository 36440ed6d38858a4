"""Qwen3.5 with its vision tower."""

from families import Config, _wrapper, qwen3_5_text
from layers.decoder import Arch


def describe(config: Config) -> Arch:
    return _wrapper.text_decoder(config, qwen3_5_text.describe, ("model.visual.*",))
