"""Qwen3.5: the gated delta rule in three layers of four, and gated attention with a partial RoPE in the fourth."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, _towers, layer_types, llama, only, rope_settings, setting
from layers.decoder import Arch, Block
from layers.delta import GatedDelta
from layers.mlp import Mlp
from layers.norm import Norm
from layers.weight_names import TEXT_PREFIX
from safeio import require

NAMES = {
    **llama.NAMES,
    "delta": "linear_attn",
    "delta_qkv": "linear_attn.in_proj_qkv",
    "delta_gate": "linear_attn.in_proj_z",
    "delta_rate": "linear_attn.in_proj_b",
    "delta_decay": "linear_attn.in_proj_a",
    "delta_norm": "linear_attn.norm",
    "convolution": "linear_attn.conv1d",
}
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}


def _delta(config: Config, arch: Arch) -> GatedDelta:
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
    )


def _block(config: Config, kinds: list[str], arch: Arch, i: int) -> Block:
    norm, mlp = Norm(arch.eps, plus_one=True), Mlp(arch.mlp_width, arch.activation)
    if kinds[i] == "linear_attention":
        return Block(_delta(config, arch), mlp, norm, names=(("o", "linear_attn.out_proj"),))
    given, sections = rope_settings(config), [11, 11, 10]
    rope = _rope.read_with_axes(given, arch.head_size, arch.context, sections, interleaved=True, may_be_partial=True)
    return Block(replace(llama.attention(arch, i), rope=rope, qk_norm=norm, gated=True), mlp, norm)


def describe_text(config: Config) -> Arch:
    config = _DEFAULTS | config
    only(config, attn_output_gate=True, output_gate_type="swish", mlp_only_layers=[])
    kinds = layer_types(config, setting(config, "full_attention_interval", int, 4), local="linear_attention")
    return replace(
        llama.sizes(config),
        biased=llama.attention_biases(config),
        block=partial(_block, config, kinds),
        names=NAMES,
        carried=("mtp.*",),  # the head for multi-token prediction
        aliases=(("model.", TEXT_PREFIX),),
    )


def describe(config: Config) -> Arch:
    return _towers.text_decoder(config, describe_text, ("model.visual.*",))
