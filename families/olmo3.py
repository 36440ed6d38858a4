"""OLMo 3: OLMo 2 with a sliding window in three layers of four. RoPE is scaled only in the layers without one."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, layer_rope_settings, layer_types, llama, olmo2, windows_of
from layers.decoder import Arch, Block

_DEFAULTS = {**olmo2.DEFAULTS, "sliding_window": 4096}
_BASE = 500000.0


def _block(config: Config, arch: Arch, i: int) -> Block:
    if arch.windows[i]:  # for these layers, transformers ignores a rope_theta at the config's top level
        given = layer_rope_settings(config, "sliding_attention", _BASE)
    else:
        given = layer_rope_settings(config, "full_attention", config.get("rope_theta", _BASE))
    rope = _rope.read(given, arch.head_size, arch.context)
    return olmo2.block(replace(arch, rope_base=rope.base, rope_scaling=rope.scaling), i)


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    return replace(
        llama.sizes(config),
        windows=windows_of(config, layer_types(config, 4)),
        biased=llama.attention_biases(config),
        block=partial(_block, config),
        names=olmo2.NAMES,
    )
