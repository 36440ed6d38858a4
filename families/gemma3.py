"""Gemma 3 with its vision tower."""

from dataclasses import replace

from families import Config, _wrapper, gemma3_text, only
from layers.decoder import Arch


def describe(config: Config) -> Arch:
    arch = _wrapper.text_decoder(config, gemma3_text.describe, _wrapper.LLAVA_TOWERS)
    only(config["text_config"], final_logit_softcapping=None)  # beside a tower, transformers leaves the cap out
    return replace(arch, aliases=_wrapper.LLAVA_NAMES)
