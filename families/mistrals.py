"""The Mistrals: Llama with one sliding window for every layer."""

from dataclasses import replace
from functools import partial

from families import ORIGINAL_CONTEXT, Config, _rope, beside_towers, expert_counts, llama, rope_settings, setting
from layers.decoder import Arch, Block
from layers.experts import Experts
from layers.rope import RopeWithQueryGain

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_GROWTH = "llama_4_scaling_beta"
_YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}


def mistral(config: Config) -> Arch:
    config = _DEFAULTS | {"sliding_window": 4096} | config
    return replace(llama.plain(config), windows=llama.one_window(config))


def mixtral(config: Config) -> Arch:
    """Experts in every block."""
    config = _DEFAULTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2} | config

    def block(arch: Arch, i: int) -> Block:
        return replace(llama.block(arch, i), mlp=Experts(*expert_counts(config), arch.mlp_width, arch.activation))

    aliases = ((".mlp.", ".block_sparse_moe."),)
    return replace(llama.plain(config), windows=llama.one_window(config), block=block, aliases=aliases)


def ministral3(config: Config) -> Arch:
    """YaRN, and queries that grow beyond the original context."""
    config = _DEFAULTS | {"max_position_embeddings": 262144, "head_dim": 128, "rms_norm_eps": 1e-5} | config
    default_rope = _YARN | {ORIGINAL_CONTEXT: 16384, _GROWTH: 0.1}
    config["rope_parameters"] = setting(config, "rope_parameters", dict, default_rope)
    arch, given = llama.sizes(config), rope_settings(config)
    usual = {key: value for key, value in given.items() if key not in (_GROWTH, "max_position_embeddings")}
    growth, span = setting(given, _GROWTH, float), setting(given, ORIGINAL_CONTEXT, int)
    rope = RopeWithQueryGain(**vars(_rope.read(usual, arch)), growth=growth, span=span)
    return replace(arch, windows=llama.one_window(config), block=partial(llama.block, rope=rope))


def mistral3(config: Config) -> Arch:
    """Ministral 3, or Mistral Small 3, with its vision tower."""
    is_ministral = setting(config, "text_config", dict).get("model_type") == "ministral3"
    describe, kind = (ministral3, "ministral3") if is_ministral else (mistral, "mistral")
    return beside_towers(config, describe, llama.LLAVA_TOWERS, kind, aliases=llama.LLAVA_NAMES)
