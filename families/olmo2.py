"""OLMo 2: Llama with its norms after attention and the MLP, and with query and key norms that span all heads."""

from dataclasses import replace

from families import Config, llama
from layers.decoder import Arch, Block
from layers.norm import Norm

NAMES = {**llama.NAMES, "attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}


def block(arch: Arch, i: int) -> Block:
    attention = replace(llama.attention(arch, i), qk_norm=Norm(arch.eps), norm_spans_heads=True)
    return replace(llama.block(arch, i), mixer=attention, norms=("attn_out_norm", "mlp_out_norm"))


def describe(config: Config) -> Arch:
    config = DEFAULTS | config
    llama.refuse_other_layer_types(config, "full_attention")
    return replace(llama.plain(config), biased=llama.attention_biases(config), block=block, names=NAMES)
