"""Gemma 3 and Gemma 4."""

from tests.support.checkpoints import VOCABULARY

_SLIDING, _FULL = "sliding_attention", "full_attention"
_BOTH = {"head_dim": 16, "sliding_window": 21, "layer_types": [_SLIDING, _FULL]}
_GEMMA4 = _BOTH | {"global_head_dim": 32, "final_logit_softcapping": 4.0}
_SHARED_KV = {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

CONFIGS = {
    "gemma3_text": _BOTH
    | {
        "query_pre_attn_scalar": 24,
        "rope_parameters": {
            _FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "gemma4_text small": _GEMMA4
    | _SHARED_KV
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "gemma4_text experts": _GEMMA4
    | _KEYS_AS_VALUES
    | {
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gemma4_unified_text": _GEMMA4 | _KEYS_AS_VALUES | {"attention_bias": True, "tie_word_embeddings": False},
}
