"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from families import Config, expert_counts, layer_types, llama, setting
from layers.decoder import Arch, Block
from layers.experts import ClampedGate, Experts

_NAMES = {**llama.NAMES, "attention": "self_attn", "router": "mlp.router"}
_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    config["rope_parameters"] = setting(config, "rope_parameters", dict, _YARN)
    gate = ClampedGate(setting(config, "swiglu_alpha", float, 1.702), setting(config, "swiglu_limit", float, 7.0))

    def block(arch: Arch, i: int) -> Block:
        experts = Experts(*expert_counts(config), arch.mlp_width, gate, biased=True, transposed=True)
        return replace(llama.block(arch, i, sinks=True), mlp=experts)

    windows, biased = llama.windows_by_kind(config, layer_types(config, 2)), llama.attention_biases(config)
    return replace(llama.plain(config), windows=windows, biased=biased, block=block, names=_NAMES)
