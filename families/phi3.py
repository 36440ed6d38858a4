"""Phi-3 and Phi-4: Llama with fused projections, and a RoPE that may rotate only a part of each head."""

from dataclasses import replace

from families import ORIGINAL_CONTEXT, Config, _rope, llama, rope_settings
from layers.decoder import Arch, Block
from layers.mlp import Mlp

_NAMES = {**llama.NAMES, "qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
_DEFAULTS = {"max_position_embeddings": 4096, ORIGINAL_CONTEXT: 4096, "rms_norm_eps": 1e-5, "pad_token_id": 32000}


def describe(config: Config) -> Arch:
    config = _DEFAULTS | config
    given = rope_settings(config)
    if given["rope_type"] in ("su", "yarn"):  # older names, in Phi's first releases
        given["rope_type"] = "longrope"

    def block(arch: Arch, i: int) -> Block:
        usual = llama.block(arch, i, rope=_rope.read(given, arch, may_be_partial=True), fused=True)
        return replace(usual, mlp=Mlp(arch.mlp_width, arch.activation, fused=True))

    return replace(llama.sizes(config), windows=llama.one_window(config), block=block, names=_NAMES)
