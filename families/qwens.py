"""The Qwens that have attention in every layer: Qwen2, Qwen2.5 and Qwen3, with experts or a vision tower too."""

from dataclasses import replace
from functools import partial

from families import Config, _rope, beside_towers, expert_counts, layer_count, layer_types, llama, setting
from layers.decoder import Arch, Block
from layers.experts import Experts
from layers.weight_names import TEXT_PREFIX

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


def _windows(config: Config) -> tuple[int | None, ...]:
    window = None
    if setting(config, "use_sliding_window", bool, False):
        window = setting(config, "sliding_window", int, None)
    if setting(config, "layer_types", list, None):
        return tuple(window if kind == "sliding_attention" else None for kind in layer_types(config, 1))
    first = setting(config, "max_window_layers", int, 28, least=0)
    return tuple(window if i >= first else None for i in range(layer_count(config)))


def qwen2(config: Config) -> Arch:
    """Llama with biases on queries, keys and values, and perhaps a window in the upper layers."""
    config = _DEFAULTS | config
    return replace(llama.plain(config), windows=_windows(config), biased=("q", "k", "v"))


def qwen3(config: Config) -> Arch:
    """A norm on each head's queries and keys, in place of the biases."""
    config = _DEFAULTS | {"head_dim": 128} | config
    return replace(llama.plain(config), windows=_windows(config), biased=llama.attention_biases(config), qk_norm=True)


def has_experts(config: Config, i: int) -> bool:
    is_in_step = (i + 1) % setting(config, "decoder_sparse_step", int, 1) == 0
    return is_in_step and i not in setting(config, "mlp_only_layers", list, [])


def qwen3_moe(config: Config) -> Arch:
    """Qwen3 with experts, in all of its blocks or in some."""
    config = _DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8} | config
    if not setting(config, "use_sliding_window", bool, False):
        config["sliding_window"] = None

    def block(arch: Arch, i: int) -> Block:
        if not has_experts(config, i):
            return llama.block(arch, i)
        hidden = setting(config, "moe_intermediate_size", int, 768)
        renormalized = setting(config, "norm_topk_prob", bool, False)
        return replace(llama.block(arch, i), mlp=Experts(*expert_counts(config), hidden, arch.activation, renormalized))

    windows, biased = llama.one_window(config), llama.attention_biases(config)
    return replace(llama.plain(config), windows=windows, biased=biased, qk_norm=True, block=block)


def _qwen2_5_vl_text(config: Config) -> Arch:
    defaults = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
    config = _DEFAULTS | defaults | config
    arch = llama.sizes(config)
    block = partial(llama.block, rope=_rope.with_axes(config, arch, [16, 24, 24], interleaved=False))
    return replace(arch, windows=_windows(config), biased=("q", "k", "v"), block=block)


def qwen2_5_vl(config: Config) -> Arch:
    """Qwen2 with a vision tower, and a RoPE that follows a picture's rows and columns."""
    if config.get("text_config") is None:  # the published configs have the decoder's settings at the top level
        config = config | {"text_config": config | {"model_type": "qwen2_5_vl_text"}}
    published_names = ((TEXT_PREFIX, "model."), ("model.visual.", "visual."))
    arch = beside_towers(config, _qwen2_5_vl_text, ("model.visual.*", "visual.*"), aliases=published_names)
    is_tied = arch.tied or config["text_config"].get("tie_word_embeddings") is True  # either setting ties them
    return replace(arch, tied=is_tied)


def _qwen3_vl_text(config: Config) -> Arch:
    config = _DEFAULTS | {"max_position_embeddings": 128000, "head_dim": 128, "rope_theta": 5e5} | config
    llama.refuse_other_layer_types(config, "full_attention")
    arch = llama.sizes(config)
    block = partial(llama.block, rope=_rope.with_axes(config, arch, [24, 20, 20], interleaved=True))
    return replace(arch, biased=llama.attention_biases(config), qk_norm=True, block=block)


def qwen3_vl(config: Config) -> Arch:
    """Qwen3 with a vision tower, and a RoPE whose frequencies follow time, rows and columns in turn."""
    config = {"tie_word_embeddings": False} | config  # text_config's own setting does not count
    return beside_towers(config, _qwen3_vl_text, ("model.visual.*",))
