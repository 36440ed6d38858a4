"""The OLMos: Llama with its norms after attention and the MLP, and with query and key norms that span all heads."""

from dataclasses import replace
from typing import Any

from families import Config, _rope, layer_types, llama
from layers.decoder import Arch, Block
from layers.norm import Norm

_NAMES = {**llama.NAMES, "attn_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"}
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1}


def _block(arch: Arch, i: int, **changes: Any) -> Block:
    block = llama.block(arch, i, qk_norm=Norm(arch.eps), norm_spans_heads=True, **changes)
    return replace(block, norms=("attn_out_norm", "mlp_out_norm"))


def olmo2(config: Config) -> Arch:
    config = _DEFAULTS | config
    llama.refuse_other_layer_types(config, "full_attention")
    return replace(llama.plain(config), biased=llama.attention_biases(config), block=_block, names=_NAMES)


def olmo3(config: Config) -> Arch:
    """A sliding window in three layers of four. RoPE is scaled only in the layers without one."""
    config = _DEFAULTS | {"sliding_window": 4096} | config
    kinds = layer_types(config, 4)

    def block(arch: Arch, i: int) -> Block:
        # For layers with a window, transformers ignores a rope_theta at the config's top level.
        base = 5e5 if arch.windows[i] else config.get("rope_theta", 5e5)
        return _block(arch, i, rope=_rope.of_kind(config, arch, kinds[i], base))

    windows, biased = llama.windows_by_kind(config, kinds), llama.attention_biases(config)
    return replace(llama.sizes(config), windows=windows, biased=biased, block=block, names=_NAMES)
