"""Qwen3.5 and Qwen3-Next: the gated delta rule in three layers of four, and gated attention in the fourth."""

from dataclasses import replace

from families import Config, _rope, beside_towers, expert_counts, layer_types, llama, only, qwens, setting
from layers.decoder import Arch, Block
from layers.delta import GatedDelta
from layers.experts import Experts
from layers.mlp import Mlp
from layers.norm import Norm
from layers.weight_names import TEXT_PREFIX
from safeio import require

_NAMES = {
    **llama.NAMES,
    "delta": "linear_attn",
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_rate": "linear_attn.in_proj_b",
    "delta_decay": "linear_attn.in_proj_a",
    "delta_qkvz": "linear_attn.in_proj_qkvz",
    "delta_ba": "linear_attn.in_proj_ba",
    "delta_norm": "linear_attn.norm",
    "convolution": "linear_attn.conv1d",
    "shared_gate": "mlp.shared_expert_gate",
}
_SHARED_NAMES = tuple((name, f"mlp.shared_expert.{name}_proj") for name in ("gate", "up", "down"))
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}


def _delta(config: Config, arch: Arch, by_key_head: bool) -> GatedDelta:
    heads = setting(config, "linear_num_value_heads", int, 32)
    key_heads = setting(config, "linear_num_key_heads", int, 16)
    require(heads % key_heads == 0, "the model's config.json: linear_num_key_heads does not divide the value heads")
    return GatedDelta(
        heads,
        key_heads,
        key_size=setting(config, "linear_key_head_dim", int, 128),
        value_size=setting(config, "linear_value_head_dim", int, 128),
        convolution=setting(config, "linear_conv_kernel_dim", int, 4),
        norm=Norm(arch.eps),
        activation=arch.activation,
        by_key_head=by_key_head,
    )


def qwen3_5_text(config: Config, by_key_head: bool = False) -> Arch:
    config = _DEFAULTS | config
    only(config, attn_output_gate=True, output_gate_type="swish", mlp_only_layers=[])
    kinds = layer_types(config, setting(config, "full_attention_interval", int, 4), local="linear_attention")

    def block(arch: Arch, i: int) -> Block:
        norm, mlp = Norm(arch.eps, plus_one=True), Mlp(arch.mlp_width, arch.activation)
        if kinds[i] == "linear_attention":
            return Block(_delta(config, arch, by_key_head), mlp, norm, names=(("o", "linear_attn.out_proj"),))
        rope = _rope.with_axes(config, arch, [11, 11, 10], interleaved=True, may_be_partial=True)
        return Block(llama.attention(arch, i, rope=rope, qk_norm=norm, gated=True), mlp, norm)

    return replace(
        llama.sizes(config),
        biased=llama.attention_biases(config),
        block=block,
        names=_NAMES,
        carried=("mtp.*",),  # the head for multi-token prediction
        aliases=(("model.", TEXT_PREFIX),),
    )


def qwen3_5(config: Config) -> Arch:
    return beside_towers(config, qwen3_5_text, ("model.visual.*",))


def _with_experts(config: Config, dense: Arch, i: int, renormalized: bool = True) -> Block:
    """Block i with routed experts in place of its MLP, and one shared expert beside them."""
    shared = Mlp(setting(config, "shared_expert_intermediate_size", int, 512), dense.activation)
    hidden = setting(config, "moe_intermediate_size", int, 512)
    experts = Experts(*expert_counts(config), hidden, dense.activation, renormalized, shared=shared)
    return replace(dense.blocks[i], mlp=experts, names=dense.blocks[i].names + _SHARED_NAMES)


def qwen3_5_moe_text(config: Config) -> Arch:
    config = {"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8} | config
    dense = qwen3_5_text(config | {"intermediate_size": setting(config, "shared_expert_intermediate_size", int, 512)})
    return replace(dense, block=lambda _, i: _with_experts(config, dense, i))


def qwen3_5_moe(config: Config) -> Arch:
    return beside_towers(config, qwen3_5_moe_text, ("model.visual.*",))


def qwen3_next(config: Config) -> Arch:
    """Experts in all blocks or in some, and the delta rule's projections joined into two."""
    config = {"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10} | config
    dense = qwen3_5_text(config | {"mlp_only_layers": []}, by_key_head=True)
    renormalized = setting(config, "norm_topk_prob", bool, True)

    def block(_: Arch, i: int) -> Block:
        return _with_experts(config, dense, i, renormalized) if qwens.has_experts(config, i) else dense.blocks[i]

    return replace(dense, block=block, aliases=())
