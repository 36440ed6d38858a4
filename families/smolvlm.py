"""SmolVLM2: for text and pictures, it is the first SmolVLM under another name."""

from families import Config, idefics3
from layers.decoder import Arch


def describe(config: Config) -> Arch:
    return idefics3.describe(config)
