"""Gemma 3 with its vision tower."""

from dataclasses import replace

from _internal.weight_names import TEXT_PREFIX
from families import Config, _wrapper, gemma3_text, only
from layers.decoder import Arch

_TOWERS = ("vision_tower.*", "multi_modal_projector.*", "model.vision_tower.*", "model.multi_modal_projector.*")
_PUBLISHED_NAMES = ((TEXT_PREFIX, "language_model.model."), ("lm_head", "language_model.lm_head"))


def describe(config: Config) -> Arch:
    arch = _wrapper.text_decoder(config, gemma3_text.describe, _TOWERS)
    only(config["text_config"], final_logit_softcapping=None)  # beside a tower, transformers leaves the cap out
    return replace(arch, aliases=_PUBLISHED_NAMES)
