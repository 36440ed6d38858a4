"""The Gemma 4 that has no towers, with the projections by which it takes in pictures and sound."""

from families import Config, _wrapper, gemma4_unified_text
from layers.decoder import Arch

_OTHER_INPUTS = ("model.embed_vision.*", "model.vision_embedder.*", "model.embed_audio.*")


def describe(config: Config) -> Arch:
    return _wrapper.text_decoder(config, gemma4_unified_text.describe, _OTHER_INPUTS)
