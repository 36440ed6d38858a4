"""A tiny model of every family, with awkward sizes and its settings off their defaults: name -> (model_type, config)."""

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
    "gemma4_text": ("gemma4_text", _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 3}),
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
}
