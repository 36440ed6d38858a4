"""Qwen2.5-VL: Qwen2 with a vision tower, and a RoPE that follows a picture's rows and columns."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, _wrapper, llama, qwen2
from families._settings import rope_settings
from layers.decoder import Arch, Block
from layers.rope import Rope
from layers.weight_names import TEXT_PREFIX

_DEFAULTS = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
_PUBLISHED_NAMES = ((TEXT_PREFIX, "model."), ("model.visual.", "visual."))


def block(rope: Rope, arch: Arch, i: int) -> Block:
    return replace(llama.block(arch, i), mixer=replace(llama.attention(arch, i), rope=rope))


def _text(config: Config) -> Arch:
    config = qwen2.DEFAULTS | _DEFAULTS | config
    arch = llama.sizes(config)
    rope = _rope.read_with_axes(rope_settings(config), arch.head_size, arch.context, [16, 24, 24], interleaved=False)
    return replace(arch, windows=qwen2.windows(config), biased=("q", "k", "v"), block=partial(block, rope))


def describe(config: Config) -> Arch:
    if config.get("text_config") is None:  # the published configs have the text's settings at the top
        config = config | {"text_config": config | {"model_type": "qwen2_5_vl_text"}}
    arch = _wrapper.text_decoder(config, _text, ("model.visual.*", "visual.*"))
    is_tied = arch.tied or config["text_config"].get("tie_word_embeddings") is True  # either place will do
    return replace(arch, tied=is_tied, aliases=_PUBLISHED_NAMES)
