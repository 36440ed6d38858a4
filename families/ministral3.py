"""Ministral 3: Mistral with YaRN, and with queries that grow beyond the original context."""

from dataclasses import replace
from functools import partial

from families import ORIGINAL_CONTEXT, Config, _rope, llama, mistral, rope_settings, setting
from layers.decoder import Arch
from layers.query_gain import RopeWithQueryGain

_DEFAULTS = {"max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_GROWTH = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEFAULT_ROPE = _YARN | {ORIGINAL_CONTEXT: 16384, _GROWTH: 0.1}


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    config["rope_parameters"] = setting(config, "rope_parameters", dict, _DEFAULT_ROPE)
    arch, given = llama.sizes(config), rope_settings(config)
    usual = {key: value for key, value in given.items() if key not in (_GROWTH, "max_position_embeddings")}
    plain = _rope.read(usual, arch.head_size, arch.context)
    growth, span = setting(given, _GROWTH, float), setting(given, ORIGINAL_CONTEXT, int)
    rope = RopeWithQueryGain(plain.size, plain.base, plain.scaling, growth=growth, span=span)
    return replace(arch, windows=mistral.windows(config), block=partial(llama.block_with_rope, rope))
