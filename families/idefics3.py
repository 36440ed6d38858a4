"""SmolVLM and Idefics3: a Llama with a vision tower."""

from families import Config, _wrapper, llama
from layers.decoder import Arch

_TOWERS = ("model.vision_model.*", "model.connector.*")


def describe(config: Config) -> Arch:
    config = {"tie_word_embeddings": False} | config  # whatever the text's settings say
    return _wrapper.text_decoder(config, llama.describe, _TOWERS, kind="llama", prefix="model.text_model.")
