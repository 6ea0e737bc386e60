"""Models with recurrent layers."""

from pathlib import Path

DELTA_NETS = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE = DELTA_NETS | EXPERTS | {"shared_expert_intermediate_size": 48}
GRANITE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "num_local_experts": 6,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
NEMOTRON = {
    "hybrid_override_pattern": "M-*ME",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 32,
    "n_routed_experts": 8,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "routed_scaling_factor": 2.5,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "pad_token_id": None}

CONFIGS = {
    "qwen3_5_text": DELTA_NETS,
    "qwen3_5_moe_text": QWEN_MOE | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen3_next": QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    "granitemoehybrid": GRANITE | {"tie_word_embeddings": True},
    "granitemoehybrid dense": GRANITE
    | NO_EXPERTS
    | {
        "layer_types": ["full_attention", "linear_attention", "linear_attention"],
        "mamba_n_groups": 4,
        "mamba_proj_bias": True,
        "mamba_conv_bias": False,
        "time_step_limit": (0.4, 1.5),
    },
    "granitemoehybrid rotary": GRANITE
    | NO_EXPERTS
    | {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope", "attention_bias": True},
    "nemotron_h": NEMOTRON,
    "nemotron_h latent": NEMOTRON
    | {
        "hybrid_override_pattern": "ME*-",
        "moe_latent_size": 32,
        "n_group": 4,
        "topk_group": 2,
        "mlp_bias": True,
        "use_bias": True,
    },
    "lfm2": LFM2 | {"block_multiple_of": 32, "conv_bias": True},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}


def lengthen_memory(folder):
    """Make a saved model's states fade over tens of tokens. transformers starts them fading within one."""
    import torch
    from safetensors.torch import load_file, save_file

    generator = torch.Generator().manual_seed(0)
    for path in sorted(Path(folder).glob("*.safetensors")):
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in sorted(weights.items()):
            if name.endswith(".A_log"):
                tensor.uniform_(-5, -3, generator=generator)
            elif name.endswith(".dt_bias"):
                tensor.uniform_(-1, 1, generator=generator)
        save_file(weights, path, {"format": "pt"})
    return folder
