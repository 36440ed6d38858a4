"""SmolVLM, SmolVLM2 and Idefics3: a Llama with a vision tower."""

from families import Config, _towers, llama
from layers.decoder import Arch

_TOWERS = ("model.vision_model.*", "model.connector.*")


def describe(config: Config) -> Arch:
    config = {"tie_word_embeddings": False} | config  # text_config's own setting does not count
    return _towers.text_decoder(config, llama.describe, _TOWERS, kind="llama", prefix="model.text_model.")
