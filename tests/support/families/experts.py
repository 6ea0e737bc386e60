"""Mixtures of experts over attention."""

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_QWEN = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 3,
    "attention_bias": True,
}

CONFIGS = {
    "mixtral": {"num_local_experts": 4, "intermediate_size": 96, "sliding_window": 21},
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 64, "use_sliding_window": True, "sliding_window": 21},
    "qwen3_moe": _QWEN | {"head_dim": 24, "norm_topk_prob": True},
    "qwen3_moe partly dense": _QWEN
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "attention_bias": True},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 48,
        "head_dim": 16,
        "sliding_window": 21,
        "swiglu_limit": 1.5,  # This is low enough to clamp a random model's activations.
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": _DEEPSEEK
    | {
        "q_lora_rank": 24,
        "first_k_dense_replace": 1,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
    },
    "deepseek_v3 full queries": _DEEPSEEK
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "first_k_dense_replace": 0,
        "n_routed_experts": 6,
        "n_shared_experts": 2,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
    },
}
