"""Gemma 4 with its towers for images and sound."""

from families import Config, _wrapper, gemma4_text
from layers.decoder import Arch

_TOWERS = ("model.vision_tower.*", "model.embed_vision.*", "model.audio_tower.*", "model.embed_audio.*")


def describe(config: Config) -> Arch:
    return _wrapper.text_decoder(config, gemma4_text.describe, _TOWERS)
