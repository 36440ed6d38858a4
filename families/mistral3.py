"""Ministral 3, or Mistral Small 3, with its vision tower."""

from dataclasses import replace

from families import Config, _towers, ministral3, mistral, setting
from layers.decoder import Arch


def describe(config: Config) -> Arch:
    is_ministral = setting(config, "text_config", dict).get("model_type") == "ministral3"
    text, kind = (ministral3, "ministral3") if is_ministral else (mistral, "mistral")
    arch = _towers.text_decoder(config, text.describe, _towers.LLAVA_TOWERS, kind)
    return replace(arch, aliases=_towers.LLAVA_NAMES)
