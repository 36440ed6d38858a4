"""Phi-3 and Phi-4: Llama with fused projections, and a RoPE that may rotate only a part of each head."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, llama, mistral, rope_settings
from layers.decoder import Arch, Block
from layers.mlp import Mlp
from layers.norm import Norm

_NAMES = {**llama.NAMES, "qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 32000,
}


def _block(config: Config, arch: Arch, i: int) -> Block:
    given = rope_settings(config)
    if given["rope_type"] in ("su", "yarn"):  # older names, in Phi's first releases
        given["rope_type"] = "longrope"
    rope = _rope.read(given, arch.head_size, arch.context, may_be_partial=True)
    attention = replace(llama.attention(arch, i), rope=rope, fused=True)
    return Block(attention, Mlp(arch.mlp_width, arch.activation, fused=True), Norm(arch.eps))


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    return replace(llama.sizes(config), windows=mistral.windows(config), block=partial(_block, config), names=_NAMES)
