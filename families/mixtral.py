"""Mixtral: Mistral with experts in every block."""

from dataclasses import replace
from functools import partial

from families import Config, expert_counts, llama, mistral
from layers.decoder import Arch, Block
from layers.experts import Experts

_NAMES = {**llama.NAMES, "router": "mlp.gate", "experts": "mlp.experts"}
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}


def _block(config: Config, arch: Arch, i: int) -> Block:
    return replace(llama.block(arch, i), mlp=Experts(*expert_counts(config), arch.mlp_width, arch.activation))


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    return replace(
        llama.plain(config),
        windows=mistral.windows(config),
        block=partial(_block, config),
        names=_NAMES,
        aliases=((".mlp.", ".block_sparse_moe."),),
    )
