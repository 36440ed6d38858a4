"""Qwen3 with experts, in all of its blocks or in some."""

from dataclasses import replace
from functools import partial

from families import Config, expert_counts, llama, mistral, setting
from layers.decoder import Arch, Block
from layers.experts import Experts

_NAMES = {**llama.NAMES, "router": "mlp.gate", "experts": "mlp.experts"}
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def _block(config: Config, arch: Arch, i: int) -> Block:
    dense = llama.block(arch, i)
    if i in setting(config, "mlp_only_layers", list, []) or (i + 1) % setting(config, "decoder_sparse_step", int, 1):
        return dense
    hidden = setting(config, "moe_intermediate_size", int, 768)
    renormalized = setting(config, "norm_topk_prob", bool, False)
    return replace(dense, mlp=Experts(*expert_counts(config), hidden, arch.activation, renormalized))


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    if not setting(config, "use_sliding_window", bool, False):
        config["sliding_window"] = None
    return replace(
        llama.plain(config),
        windows=mistral.windows(config),
        biased=llama.attention_biases(config),
        qk_norm=True,
        block=partial(_block, config),
        names=_NAMES,
    )
