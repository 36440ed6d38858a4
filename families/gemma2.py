"""Gemma 2: norms around attention and the MLP, windows in every other layer, and caps on scores and logits."""

from dataclasses import replace
from functools import partial

from families import Config, layer_types, llama, only, setting, windows_of
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm

NAMES = {
    **llama.NAMES,
    "attn_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
NORMS = ("attn_norm", "attn_out_norm", "mlp_norm", "mlp_out_norm")
# Gemma's configs leave out every setting that has its default value, even the sizes.
DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_CAPS = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}


def shared(config: Config, arch: Arch, kinds: list[str]) -> Arch:
    """The changes to Llama that all Gemmas have in common."""
    return replace(
        arch,
        windows=windows_of(config, kinds),
        activation=setting(config, "hidden_activation", str, "gelu_pytorch_tanh"),
        biased=llama.attention_biases(config),
        embed_scale=arch.width**0.5,
        logit_cap=setting(config, "final_logit_softcapping", float, None),
        names=NAMES,
    )


def _block(config: Config, arch: Arch, i: int) -> Block:
    scale = setting(config, "query_pre_attn_scalar", float) ** -0.5
    cap = setting(config, "attn_logit_softcapping", float, None)
    attention = replace(llama.attention(arch, i), scale=scale, cap=cap)
    return Block(attention, Mlp(arch.mlp_width, arch.activation), Norm(arch.eps, plus_one=True), norms=NORMS)


def describe(config: Config) -> Arch:
    config = DEFAULTS | _CAPS | config
    only(config, use_bidirectional_attention=False)
    return replace(shared(config, llama.plain(config), layer_types(config, 2)), block=partial(_block, config))
