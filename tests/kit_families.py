"""A tiny model of each family, with awkward sizes and settings off their defaults: name -> (model_type, config)."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_ODD = {"hidden_size": 36, "num_attention_heads": 6, "num_hidden_layers": 3, "rms_norm_eps": 3e-3, "pad_token_id": 5}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 6, "beta_slow": 2}
_GEMMA = _ODD | {"head_dim": 10, "sliding_window": 6, "attention_bias": True, "hidden_activation": "gelu"}
_GEMMA3 = _GEMMA | {
    "query_pre_attn_scalar": 7,
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0},
        SLIDING: {"rope_theta": 40.0},
    },
}
_GEMMA4 = _GEMMA | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "global_head_dim": 12,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": 301,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0, "rope_theta": 90.0},
        SLIDING: {"rope_type": "default", "rope_theta": 40.0},
    },
}
_UNIFIED = {key: value for key, value in _GEMMA4.items() if "per_layer_input" not in key}
_MINISTRAL = _ODD | {"head_dim": 10, "rope_parameters": _YARN | {"rope_theta": 90.0, "llama_4_scaling_beta": 0.6}}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 9}
_QWEN3_5 = _ODD | {
    "head_dim": 12,
    "attention_bias": True,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 5,
    "linear_value_head_dim": 7,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 70.0, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 13}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 36,
    "patch_size": 2,
}
_SMOLVLM = {
    "text_config": _ODD | {"rope_theta": 70.0, "attention_bias": True},
    "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
}
_QWEN_VL = _ODD | {"hidden_size": 72, "rope_parameters": {"rope_theta": 70.0, "mrope_section": [3, 2, 1]}}
_QWEN_VL_TOWER = _QWEN_TOWER | {"depth": 3, "out_hidden_size": 72}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 60.0,
    "partial_rotary_factor": 0.67,
    "short_factor": [1.1, 1.7],
    "long_factor": [2.5, 6.0],
}

NEWER = {
    "dynamic": (
        "llama",
        _ODD | {"max_position_embeddings": 80, "rope_scaling": {"rope_type": "dynamic", "factor": 3.0}},
    ),
    "gemma2": (
        "gemma2",
        _GEMMA | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 4.0, "attn_logit_softcapping": 2.0},
    ),
    "gemma3_text": ("gemma3_text", _GEMMA3 | {"final_logit_softcapping": 5.0, "tie_word_embeddings": False}),
    "gemma3": ("gemma3", {"text_config": _GEMMA3, "vision_config": _TOWER | {"image_size": 8, "patch_size": 4}}),
    "gemma4_text": (
        "gemma4_text",
        _GEMMA4 | _GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 3},
    ),
    "gemma4": (
        "gemma4",
        {
            "text_config": _GEMMA4,
            "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 4, "use_clipped_linears": True},
        },
    ),
    "phi3": (
        "phi3",
        _ODD | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 80, "sliding_window": 9},
    ),
    "olmo2": ("olmo2", _ODD | {"attention_bias": True, "rope_theta": 90.0, "tie_word_embeddings": True}),
    "olmo3": ("olmo3", _ODD | {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 5, "rope_scaling": _YARN}),
    "smollm3": (
        "smollm3",
        _ODD | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "mlp_bias": True},
    ),
    "granite": (
        "granite",
        _ODD
        | {"embedding_multiplier": 3.0, "logits_scaling": 1.7, "residual_multiplier": 0.4, "attention_multiplier": 0.2},
    ),
    "mixtral": (
        "mixtral",
        _ODD | {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 8, "head_dim": 8},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        _ODD | _EXPERTS | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 7, "head_dim": 8},
    ),
    "gpt_oss": (
        "gpt_oss",
        _ODD
        | {"hidden_size": 64, "intermediate_size": 32, "num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 10}
        | {"sliding_window": 6, "swiglu_alpha": 1.2, "swiglu_limit": 1.5, "rope_scaling": _YARN | {"truncate": False}},
    ),
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5", {"text_config": _QWEN3_5, "vision_config": _QWEN_TOWER}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN3_5_MOE),
    "qwen3_5_moe": ("qwen3_5_moe", {"text_config": _QWEN3_5_MOE, "vision_config": _QWEN_TOWER}),
    "qwen3_next": (
        "qwen3_next",
        _QWEN3_5_MOE
        | {"rope_parameters": {"rope_theta": 70.0, "partial_rotary_factor": 0.5}}
        | {"mlp_only_layers": [0], "norm_topk_prob": False},
    ),
    "gemma4_unified_text": (
        "gemma4_unified_text",
        _UNIFIED | {"attention_k_eq_v": True, "num_global_key_value_heads": 3},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        {"text_config": _UNIFIED, "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8}},
    ),
    "ministral3": ("ministral3", _MINISTRAL | {"sliding_window": 9}),
    "mistral3": (
        "mistral3",
        {
            "text_config": _MINISTRAL | {"model_type": "ministral3"},
            "vision_config": _TOWER | {"head_dim": 4, "patch_size": 2},
        },
    ),
    "lfm2": (
        "lfm2",
        _ODD
        | {"full_attn_idxs": [1], "conv_L_cache": 4, "conv_bias": True, "norm_eps": 2e-3, "rope_theta": 80.0}
        | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3},
    ),
    "idefics3": ("idefics3", _SMOLVLM),
    "smolvlm": ("smolvlm", _SMOLVLM | {"tie_word_embeddings": True}),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {"text_config": _QWEN_VL, "vision_config": _QWEN_VL_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}},
    ),
    "qwen3_vl": (
        "qwen3_vl",
        {
            "text_config": _QWEN_VL | {"head_dim": 12, "attention_bias": True},
            "vision_config": _QWEN_VL_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25},
            "tie_word_embeddings": True,
        },
    ),
}


def _sized(kind, vocab, width, hidden, layers, heads, kv_heads, **more):
    keys = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    sizes = dict(zip(keys, [vocab, width, hidden, layers, heads], strict=True))
    return {"model_type": kind, **sizes, "num_key_value_heads": kv_heads, **more}


def _wrapped(text, tied):
    return {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "tie_word_embeddings": tied}


_TEXT = "model.language_model."
_QWEN_ROPE = {"rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25}}
_OLMO_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.208}
_E2B = {"layer_types": [*[SLIDING] * 4, FULL] * 7, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_31B = {"attention_k_eq_v": True, "num_global_key_value_heads": 4, "hidden_size_per_layer_input": 0}
# Real checkpoints: their sizes and main settings, and the shapes of some tensors as their files list them.
PUBLISHED = {
    "Qwen3.5-0.8B": (
        _wrapped(_sized("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, linear_num_value_heads=16, **_QWEN_ROPE), True),
        {},
    ),
    "Qwen3.5-27B": (
        _wrapped(
            _sized("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, linear_num_value_heads=48, **_QWEN_ROPE), False
        ),
        {
            f"{_TEXT}layers.0.linear_attn.in_proj_qkv.weight": (10240, 5120),
            f"{_TEXT}layers.0.linear_attn.in_proj_z.weight": (6144, 5120),
            f"{_TEXT}layers.0.linear_attn.in_proj_a.weight": (48, 5120),
            f"{_TEXT}layers.0.linear_attn.conv1d.weight": (10240, 1, 4),
            f"{_TEXT}layers.0.linear_attn.A_log": (48,),
            f"{_TEXT}layers.0.linear_attn.norm.weight": (128,),
            f"{_TEXT}layers.3.self_attn.q_proj.weight": (12288, 5120),
            "lm_head.weight": (248320, 5120),
            "mtp.fc.weight": (5120, 10240),
            "model.visual.blocks.0.attn.qkv.weight": (3456, 1152),
        },
    ),
    "Qwen3.8-27B": (
        _wrapped(
            _sized("qwen3_5_text", 248320, 5120, 17408, 64, 24, 4, linear_num_value_heads=48, **_QWEN_ROPE)
            | {"output_gate_type": "swish", "attn_output_gate": True, "mtp_num_hidden_layers": 1, "pad_token_id": None},
            False,
        ),
        {},
    ),
    "gemma-4-E2B": (
        _wrapped(_sized("gemma4_text", 262144, 1536, 6144, 35, 8, 1, **_E2B), True),
        {
            f"{_TEXT}embed_tokens_per_layer.weight": (262144, 8960),
            f"{_TEXT}per_layer_model_projection.weight": (8960, 1536),
            f"{_TEXT}layers.0.layer_scalar": (1,),
            f"{_TEXT}layers.0.per_layer_input_gate.weight": (256, 1536),
            f"{_TEXT}layers.4.self_attn.q_proj.weight": (4096, 1536),
            f"{_TEXT}layers.14.mlp.up_proj.weight": (6144, 1536),
            f"{_TEXT}layers.15.mlp.up_proj.weight": (12288, 1536),
            f"{_TEXT}layers.34.self_attn.k_proj.weight": (512, 1536),
            f"{_TEXT}layers.34.self_attn.k_norm.weight": (512,),
        },
    ),
    "gemma-4-31B": (
        _wrapped(
            _sized("gemma4_text", 262144, 5376, 21504, 60, 32, 16, use_bidirectional_attention="vision", **_31B), True
        ),
        {
            f"{_TEXT}layers.5.self_attn.q_proj.weight": (16384, 5376),
            f"{_TEXT}layers.5.self_attn.k_proj.weight": (2048, 5376),
            f"{_TEXT}layers.34.self_attn.k_proj.weight": (4096, 5376),
        },
    ),
    "gemma-3-1b": (_sized("gemma3_text", 262144, 1152, 6912, 26, 4, 1, sliding_window=512, rope_theta=1e6), {}),
    "Olmo-3-7B": (_sized("olmo3", 100278, 4096, 11008, 32, 32, 32, rope_theta=5e5, rope_scaling=_OLMO_YARN), {}),
    "SmolLM3-3B": (_sized("smollm3", 128256, 2048, 11008, 36, 16, 4, max_position_embeddings=65536), {}),
    "granite-3.1-2b": (
        _sized("granite", 49152, 2048, 8192, 40, 32, 8, logits_scaling=8.0, tie_word_embeddings=True),
        {},
    ),
    "Phi-4-mini": (
        _sized("phi3", 200064, 3072, 8192, 32, 24, 8, partial_rotary_factor=0.75, tie_word_embeddings=True),
        {},
    ),
    "Mixtral-8x7B": (_sized("mixtral", 32000, 4096, 14336, 32, 32, 8, num_local_experts=8), {}),
    "gpt-oss-20b": (
        _sized("gpt_oss", 201088, 2880, 2880, 24, 64, 8, num_local_experts=32),
        {"model.layers.0.mlp.experts.gate_up_proj_bias": (32, 5760)},
    ),
}
