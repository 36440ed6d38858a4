"""Qwen3-Next: Qwen3.5 with experts, but with the delta rule's projections joined into two."""

from dataclasses import replace
from functools import partial

from families import Config, expert_counts, qwen3_5, setting
from layers.decoder import Arch, Block
from layers.delta import GatedDelta
from layers.experts import Experts
from layers.mlp import Mlp

_NAMES = {
    **qwen3_5.NAMES,
    "delta_qkvz": "linear_attn.in_proj_qkvz",
    "delta_ba": "linear_attn.in_proj_ba",
    "router": "mlp.gate",
    "experts": "mlp.experts",
    "shared_gate": "mlp.shared_expert_gate",
}
_SHARED_NAMES = tuple((name, f"mlp.shared_expert.{name}_proj") for name in ("gate", "up", "down"))
_DEFAULTS = {"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}


def _block(config: Config, dense: Arch, _: Arch, i: int) -> Block:
    block = dense.blocks[i]
    if isinstance(block.mixer, GatedDelta):
        block = replace(block, mixer=replace(block.mixer, by_key_head=True))
    if i in setting(config, "mlp_only_layers", list, []) or (i + 1) % setting(config, "decoder_sparse_step", int, 1):
        return block
    shared = Mlp(setting(config, "shared_expert_intermediate_size", int, 512), dense.activation)
    hidden = setting(config, "moe_intermediate_size", int, 512)
    renormalized = setting(config, "norm_topk_prob", bool, True)
    experts = Experts(*expert_counts(config), hidden, dense.activation, renormalized, shared=shared)
    return replace(block, mlp=experts, names=block.names + _SHARED_NAMES)


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    dense = qwen3_5.describe_text(config | {"mlp_only_layers": []})
    return replace(dense, block=partial(_block, config, dense), names=_NAMES, aliases=())
