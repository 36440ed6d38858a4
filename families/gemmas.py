"""The Gemmas: Llama with norms on both sides of attention and the MLP, scaled embeddings, and windows."""

from dataclasses import replace
from functools import partial
from typing import Any

from families import Config, _rope, beside_towers, expert_counts, layer_types, llama, only, setting, supported
from layers.decoder import Arch, Block
from layers.experts import ExpertsBesideMlp
from layers.inputs import LayerInputs
from layers.mlp import Mlp
from layers.norm import Norm

_NAMES = {
    **llama.NAMES,
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
    # The rest are Gemma 4's.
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
_NORMS = ("attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm")
# Gemma's configs leave out every setting that has its default value, even the sizes.
_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}


def _as_gemma(config: Config, arch: Arch, kinds: list[str]) -> Arch:
    """The changes to Llama that all Gemmas have in common."""
    return replace(
        arch,
        windows=llama.windows_by_kind(config, kinds),
        activation=setting(config, "hidden_activation", str, "gelu_pytorch_tanh"),
        biased=llama.attention_biases(config),
        embed_scale=arch.width**0.5,
        logit_cap=setting(config, "final_logit_softcapping", float, None),
        names=_NAMES,
    )


# Gemma 2 and 3


def _block(config: Config, arch: Arch, i: int, **changes: Any) -> Block:
    attention = llama.attention(arch, i, scale=setting(config, "query_pre_attn_scalar", float) ** -0.5, **changes)
    return Block(attention, Mlp(arch.mlp_width, arch.activation), Norm(arch.eps, plus_one=True), norms=_NORMS)


def gemma2(config: Config) -> Arch:
    """A window in every other layer, and caps on scores and logits."""
    defaults = {"max_position_embeddings": 8192, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
    config = _DEFAULTS | defaults | config
    only(config, use_bidirectional_attention=False)
    block = partial(_block, config, cap=setting(config, "attn_logit_softcapping", float, None))
    return replace(_as_gemma(config, llama.plain(config), layer_types(config, 2)), block=block)


def gemma3_text(config: Config) -> Arch:
    """Norms on queries and keys in place of the caps, and another RoPE for layers with a window."""
    config = _DEFAULTS | {"vocab_size": 262208} | config
    only(config, use_bidirectional_attention=False, attn_logit_softcapping=None)
    kinds = layer_types(config, setting(config, "sliding_window_pattern", int, 6))

    def block(arch: Arch, i: int) -> Block:
        base = config.get("rope_local_base_freq", 1e4) if arch.windows[i] else config.get("rope_theta", 1e6)
        rope = _rope.of_kind(config, arch, kinds[i], base)
        return _block(config, arch, i, rope=rope, qk_norm=Norm(arch.eps, plus_one=True))

    return replace(_as_gemma(config, llama.sizes(config), kinds), block=block)


def gemma3(config: Config) -> Arch:
    arch = beside_towers(config, gemma3_text, llama.LLAVA_TOWERS, aliases=llama.LLAVA_NAMES)
    only(config["text_config"], final_logit_softcapping=None)  # beside a tower, transformers leaves the cap out
    return arch


# Gemma 4

_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _with_layers_heads(config: Config, arch: Arch, i: int) -> Arch:
    """With a layer's key heads and head size. Newer configs list them by layer, and older ones by the kind of layer."""
    own: Config = {}
    if "per_layer_config" in config:
        by_layer = setting(config, "per_layer_config", dict, {})
        own = next((setting(by_layer, key, dict) for key in by_layer if key.isdecimal() and int(key) == i), {})
        supported(own.keys() <= {"head_dim", "num_key_value_heads"}, f"per_layer_config = {own}")
    elif not arch.windows[i]:
        own["head_dim"] = setting(config, "global_head_dim", int, 512)
        if setting(config, "attention_k_eq_v", bool, False):
            own["num_key_value_heads"] = setting(config, "num_global_key_value_heads", int, None)
    kv_heads = setting(own, "num_key_value_heads", int, arch.kv_heads)
    return replace(arch, kv_heads=kv_heads, head_size=setting(own, "head_dim", int, arch.head_size))


def _gemma4_block(config: Config, kinds: list[str], first_borrower: int, arch: Arch, i: int) -> Block:
    arch = _with_layers_heads(config, arch, i)
    kind, norm, borrows = kinds[i], Norm(arch.eps), i >= first_borrower
    lends = not borrows and kind not in kinds[i + 1 : first_borrower] and kind in kinds[first_borrower:]
    rope = _rope.of_kind(config, arch, kind, 1e4)
    attention = llama.attention(arch, i, rope=rope, qk_norm=norm, value_eps=arch.eps, scale=1.0)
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
        norms=_NORMS,
        layer_inputs=LayerInputs(size, vocab, len(kinds), arch.activation, norm) if size else None,
        scaled=True,
        lends=kind if lends else None,
        borrows=kind if borrows else None,
    )
    if not setting(config, "enable_moe_block", bool, False):
        return block
    counts, hidden = expert_counts(config, "top_k_experts"), setting(config, "moe_intermediate_size", int)
    experts = ExpertsBesideMlp(*counts, hidden, arch.activation, dense=mlp, norm=norm)
    return replace(block, mlp=experts, norms=("attn_norm", "attn_out_norm", "mlp_out_norm"))


def gemma4_text(config: Config) -> Arch:
    """Larger heads for full attention, an input for each layer, and upper layers that borrow keys and values."""
    sizes = {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256}
    config = _DEFAULTS | sizes | config
    config["rope_parameters"] = setting(config, "rope_parameters", dict, _ROPES)
    only(config, use_bidirectional_attention="vision", rope_scaling=None)
    kinds = [*layer_types(config, 6)[:-1], "full_attention"]
    first = max(len(kinds) - setting(config, "num_kv_shared_layers", int, 0, least=0), 0)
    supported(set(kinds[:first]) == set(kinds), "so many num_kv_shared_layers that some have no layer to borrow from")
    unused = [f"model.layers.{i}.self_attn.[kv]_*" for i in range(first, len(kinds))]  # published, but never read
    arch, block = _as_gemma(config, llama.sizes(config), kinds), partial(_gemma4_block, config, kinds, first)
    return replace(arch, block=block, buffers=("*.layer_scalar",), carried=tuple(unused))


def gemma4(config: Config) -> Arch:
    towers = ("model.vision_tower.*", "model.embed_vision.*", "model.audio_tower.*", "model.embed_audio.*")
    return beside_towers(config, gemma4_text, towers)


def gemma4_unified_text(config: Config) -> Arch:
    """The decoder of the unified models has neither per-layer inputs nor experts."""
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    return gemma4_text(defaults | config | {"hidden_size_per_layer_input": 0, "enable_moe_block": False})


def gemma4_unified(config: Config) -> Arch:
    """A unified model has no towers, only projections for pictures and sound."""
    projections = ("model.embed_vision.*", "model.vision_embedder.*", "model.embed_audio.*")
    return beside_towers(config, gemma4_unified_text, projections)
