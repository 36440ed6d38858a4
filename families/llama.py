"""Llama and SmolLM2. Most other families are this one with a few changes."""

from dataclasses import replace
from typing import Any

from families import Config, _rope, layer_count, rope_settings, setting, supported
from layers.attention import Attention
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm
from layers.rope import Llama3, Rope
from layers.weight_names import TEXT_PREFIX

NAMES = {
    "embed": "model.embed_tokens",
    "block": "model.layers",
    "attn_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "o": "self_attn.o_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "router": "mlp.gate",
    "experts": "mlp.experts",
    "norm": "model.norm",
    "head": "lm_head",
}
# For the models that are published in LLaVA's layout: the towers' tensors, and what the files call the decoder's.
LLAVA_TOWERS = ("vision_tower.*", "multi_modal_projector.*", "model.vision_tower.*", "model.multi_modal_projector.*")
LLAVA_NAMES = ((TEXT_PREFIX, "language_model.model."), ("lm_head", "language_model.lm_head"))


def attention(arch: Arch, i: int, **changes: Any) -> Attention:
    scaling = Llama3(*arch.rope_llama3) if arch.rope_llama3 else arch.rope_scaling
    rope, qk_norm = Rope(arch.head_size, arch.rope_base, scaling), Norm(arch.eps) if arch.qk_norm else None
    usual = Attention(arch.heads, arch.kv_heads, arch.head_size, arch.windows[i], rope, qk_norm, biased=arch.biased)
    return replace(usual, **changes)


def block(arch: Arch, i: int, **changes: Any) -> Block:
    """The changes are to its attention."""
    mlp = Mlp(arch.mlp_width, arch.activation, biased=arch.biased)
    return Block(attention(arch, i, **changes), mlp, Norm(arch.eps))


def sizes(config: Config) -> Arch:
    """The settings that all of Llama's relatives share. Biases, windows and RoPE are left to each family."""
    vocab, width = setting(config, "vocab_size", int), setting(config, "hidden_size", int)
    heads, context = setting(config, "num_attention_heads", int), setting(config, "max_position_embeddings", int)
    pad = setting(config, "pad_token_id", int, None, least=-vocab)
    return Arch(
        vocab=vocab,
        width=width,
        mlp_width=setting(config, "intermediate_size", int),
        heads=heads,
        kv_heads=setting(config, "num_key_value_heads", int, heads),
        head_size=setting(config, "head_dim", int, width // heads),
        windows=(None,) * layer_count(config),
        context=context,
        eps=setting(config, "rms_norm_eps", float, 1e-6),
        activation=setting(config, "hidden_act", str, "silu"),
        tied=setting(config, "tie_word_embeddings", bool, False),
        padding_id=None if pad is None else pad % vocab,
        block=block,
        names=NAMES,
    )


def plain(config: Config) -> Arch:
    """`sizes`, and the config's RoPE in every layer."""
    arch = sizes(config)
    rope = _rope.read(rope_settings(config), arch)
    return replace(arch, rope_base=rope.base, rope_scaling=rope.scaling)


def refuse_other_layer_types(config: Config, kind: str) -> None:
    kinds = setting(config, "layer_types", list, [])
    supported(all(given == kind for given in kinds), f"layer_types = {kinds}")


def one_window(config: Config) -> tuple[int | None, ...]:
    """The same window for every layer, or none."""
    window = setting(config, "sliding_window", int, None)
    refuse_other_layer_types(config, "sliding_attention" if window else "full_attention")
    return (window,) * layer_count(config)


def windows_by_kind(config: Config, kinds: list[str]) -> tuple[int | None, ...]:
    return tuple(setting(config, "sliding_window", int) if kind == "sliding_attention" else None for kind in kinds)


def attention_biases(config: Config) -> tuple[str, ...]:
    return ("q", "k", "v", "o") if setting(config, "attention_bias", bool, False) else ()


def biases(config: Config) -> tuple[str, ...]:
    return attention_biases(config) + (("gate", "up", "down") if setting(config, "mlp_bias", bool, False) else ())


def describe(config: Config) -> Arch:
    config = {"max_position_embeddings": 2048} | config
    refuse_other_layer_types(config, "full_attention")
    return replace(plain(config), biased=biases(config))
