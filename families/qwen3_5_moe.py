"""Qwen3.5 with experts in every block, and one shared expert beside them."""

from dataclasses import replace

from families import Config, _towers, expert_counts, qwen3_5, setting
from layers.decoder import Arch
from layers.experts import Experts
from layers.mlp import Mlp

_NAMES = {
    **qwen3_5.NAMES,
    "router": "mlp.gate",
    "experts": "mlp.experts",
    "gate": "mlp.shared_expert.gate_proj",
    "up": "mlp.shared_expert.up_proj",
    "down": "mlp.shared_expert.down_proj",
    "shared_gate": "mlp.shared_expert_gate",
}
_DEFAULTS = {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8}


def describe_text(config: Config) -> Arch:
    config = _DEFAULTS | config
    config["intermediate_size"] = setting(config, "shared_expert_intermediate_size", int, 512)
    dense = qwen3_5.describe_text(config)
    hidden, shared = setting(config, "moe_intermediate_size", int, 512), Mlp(dense.mlp_width, dense.activation)
    experts = Experts(*expert_counts(config), hidden, dense.activation, shared=shared)
    return replace(dense, block=lambda _, i: replace(dense.blocks[i], mlp=experts), names=_NAMES)


def describe(config: Config) -> Arch:
    return _towers.text_decoder(config, describe_text, ("model.visual.*",))
