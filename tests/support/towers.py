"""Turns a text model's checkpoint into one that also has a vision or audio tower."""

import torch
import transformers

from tests.support.checkpoints import VOCABULARY

_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = _SIZES | {"image_size": 16, "patch_size": 4}
_QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
_TOWERS = {
    "gemma3": {"vision_config": _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
        "audio_config": _SIZES | {"output_proj_dims": 16},
    },
    "gemma4_unified": {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}, "audio_config": {}},
    "llava": {"vision_config": _PATCHES | {"model_type": "clip_vision_model"}},
    "mistral3": {"vision_config": _PATCHES | {"model_type": "pixtral", "head_dim": 8}},
    "qwen2_5_vl": {"vision_config": _QWEN},
    "qwen3_vl": {"vision_config": _QWEN | {"deepstack_visual_indexes": [0]}},
}


def add_towers(folder, model_type):
    """Save a model of `model_type` over the text model in `folder`, and return it, with eager attention."""
    text = transformers.AutoConfig.from_pretrained(folder)
    assert text.vocab_size == VOCABULARY  # Every placeholder's ID then lies outside the vocabulary.
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.to_dict(),
        tie_word_embeddings=getattr(text, "tie_word_embeddings", False),
        **_TOWERS[model_type],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    body = transformers.AutoModel.from_pretrained(folder)
    model.get_decoder().load_state_dict(body.state_dict())
    generation = (folder / "generation_config.json").read_text()
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text(generation)
    return model.eval().requires_grad_(False)
