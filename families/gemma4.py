"""Gemma 4: larger heads for full attention, an input for each layer, and upper layers that borrow keys and values."""

from dataclasses import replace
from functools import partial

from families import (
    Config,
    _rope,
    _towers,
    expert_counts,
    gemma2,
    layer_rope_settings,
    layer_types,
    llama,
    only,
    setting,
    supported,
)
from layers.decoder import Arch, Block
from layers.experts import ExpertsBesideMlp
from layers.inputs import LayerInputs
from layers.mlp import Mlp
from layers.norm import Norm

_NAMES = {
    **gemma2.NAMES,
    "layer_embed": "model.embed_tokens_per_layer",
    "layer_project": "model.per_layer_model_projection",
    "layer_norm": "model.per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    "whole": "",
    "router": "router.proj",
    "router_gains": "router",
    "experts": "experts",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "dense_out_norm": "post_feedforward_layernorm_1",
}
_DEFAULTS = {
    **gemma2.DEFAULTS,
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_TOWERS = ("model.vision_tower.*", "model.embed_vision.*", "model.audio_tower.*", "model.embed_audio.*")
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _heads(config: Config, arch: Arch, i: int) -> tuple[int, int]:
    """A layer's key heads and head size. Newer configs list them by layer, and older ones by the kind of layer."""
    own: Config = {}
    if "per_layer_config" in config:
        by_layer = setting(config, "per_layer_config", dict, {})
        own = next((setting(by_layer, key, dict) for key in by_layer if key.isdecimal() and int(key) == i), {})
        supported(own.keys() <= {"head_dim", "num_key_value_heads"}, f"per_layer_config = {own}")
    elif not arch.windows[i]:
        own["head_dim"] = setting(config, "global_head_dim", int, 512)
        if setting(config, "attention_k_eq_v", bool, False):
            own["num_key_value_heads"] = setting(config, "num_global_key_value_heads", int, None)
    return setting(own, "num_key_value_heads", int, arch.kv_heads), setting(own, "head_dim", int, arch.head_size)


def _with_experts(config: Config, dense: Mlp, block: Block) -> Block:
    counts, hidden = expert_counts(config, "top_k_experts"), setting(config, "moe_intermediate_size", int)
    experts = ExpertsBesideMlp(*counts, hidden, dense.activation, dense=dense, norm=block.norm)
    return replace(block, mlp=experts, norms=("attn_norm", "attn_out_norm", "mlp_out_norm"))


def _block(config: Config, kinds: list[str], first_borrower: int, arch: Arch, i: int) -> Block:
    kind, norm, borrows = kinds[i], Norm(arch.eps), i >= first_borrower
    lends = not borrows and kind not in kinds[i + 1 : first_borrower] and kind in kinds[first_borrower:]
    kv_heads, head_size = _heads(config, arch, i)
    rope = _rope.read(layer_rope_settings(config, kind, 1e4), head_size, arch.context)
    attention = replace(llama.attention(arch, i), kv_heads=kv_heads, head_size=head_size, rope=rope)
    attention = replace(attention, qk_norm=norm, value_eps=arch.eps, scale=1.0)
    if borrows:
        attention = replace(attention, makes="q")
    elif kind == "full_attention" and setting(config, "attention_k_eq_v", bool, False):
        attention = replace(attention, makes="qk")

    is_wide = borrows and setting(config, "use_double_wide_mlp", bool, False)
    size = setting(config, "hidden_size_per_layer_input", int, 0, least=0)
    vocab = setting(config, "vocab_size_per_layer_input", int, 262144, least=arch.vocab if size else 0)
    mlp = Mlp(2 * arch.mlp_width if is_wide else arch.mlp_width, arch.activation)
    block = Block(
        attention,
        mlp,
        norm,
        norms=gemma2.NORMS,
        layer_inputs=LayerInputs(size, vocab, len(kinds), arch.activation, norm) if size else None,
        scaled=True,
        lends=kind if lends else None,
        borrows=kind if borrows else None,
    )
    return _with_experts(config, mlp, block) if setting(config, "enable_moe_block", bool, False) else block


def describe_text(config: Config) -> Arch:
    config = _DEFAULTS | config
    config["rope_parameters"] = setting(config, "rope_parameters", dict, _ROPES)
    only(config, use_bidirectional_attention="vision", rope_scaling=None)
    kinds = [*layer_types(config, 6)[:-1], "full_attention"]
    first = max(len(kinds) - setting(config, "num_kv_shared_layers", int, 0, least=0), 0)
    supported(set(kinds[:first]) == set(kinds), "so many num_kv_shared_layers that some have no layer to borrow from")
    unused = [f"model.layers.{i}.self_attn.[kv]_*" for i in range(first, len(kinds))]  # published, but never read
    arch = gemma2.shared(config, llama.sizes(config), kinds)
    block = partial(_block, config, kinds, first)
    return replace(arch, block=block, names=_NAMES, buffers=("*.layer_scalar",), carried=tuple(unused))


def describe(config: Config) -> Arch:
    return _towers.text_decoder(config, describe_text, _TOWERS)


def describe_unified_text(config: Config) -> Arch:
    """The decoder of the unified models has neither per-layer inputs nor experts."""
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    return describe_text(defaults | config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def describe_unified(config: Config) -> Arch:
    """A unified model has no towers, only projections for pictures and sound."""
    projections = ("model.embed_vision.*", "model.vision_embedder.*", "model.embed_audio.*")
    return _towers.text_decoder(config, describe_unified_text, projections)
