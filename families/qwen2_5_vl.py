"""Qwen2.5-VL: Qwen2 with a vision tower, and a RoPE that follows a picture's rows and columns."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, _towers, llama, qwen2, rope_settings
from layers.decoder import Arch
from layers.weight_names import TEXT_PREFIX

_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_PUBLISHED_NAMES = ((TEXT_PREFIX, "model."), ("model.visual.", "visual."))


def _text(config: Config) -> Arch:
    config = qwen2.DEFAULTS | _DEFAULTS | config
    arch = llama.sizes(config)
    rope = _rope.read_with_axes(rope_settings(config), arch.head_size, arch.context, [16, 24, 24], interleaved=False)
    block = partial(llama.block_with_rope, rope)
    return replace(arch, windows=qwen2.windows(config), biased=("q", "k", "v"), block=block)


def describe(config: Config) -> Arch:
    if config.get("text_config") is None:  # the published configs have the decoder's settings at the top level
        config = config | {"text_config": config | {"model_type": "qwen2_5_vl_text"}}
    arch = _towers.text_decoder(config, _text, ("model.visual.*", "visual.*"))
    is_tied = arch.tied or config["text_config"].get("tie_word_embeddings") is True  # either setting ties them
    return replace(arch, tied=is_tied, aliases=_PUBLISHED_NAMES)
