"""A small random Gemma 3 with its vision tower and transformers' own processor."""

import json
from pathlib import Path

import torch
import transformers

from tests.support.checkpoints import BOS, END_OF_TURN, EOS, VOCABULARY, save_tokenizer

IMAGE_PIXELS, IMAGE_TOKENS = 48, 9
SPECIAL = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
START_ID, END_ID, IMAGE_ID = range(VOCABULARY, VOCABULARY + 3)
# Like Gemma's own template, this one trims each part.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:\n{% if m.content is string %}{{ m.content | trim }}"
    "{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

_LAYERS = {"intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.15}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY + 8, "hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
_TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 512, "query_pre_attn_scalar": 16}
_TEXT |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_TEXT |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_TOWER = _LAYERS | {"hidden_size": 32, "num_attention_heads": 2, "image_size": IMAGE_PIXELS, "patch_size": 8}


def save_random_gemma3(folder, text=(), vision=()):
    """`text` and `vision` override settings. `AutoProcessor` loads the result."""
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(SPECIAL.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=SPECIAL)
    images = Gemma3ImageProcessorPil(
        size={"height": IMAGE_PIXELS, "width": IMAGE_PIXELS},
        image_mean=[0.48, 0.45, 0.4],
        image_std=[0.2, 0.25, 0.3],
    )
    transformers.Gemma3Processor(images, tokenizer, TEMPLATE, IMAGE_TOKENS).save_pretrained(folder)
    config = transformers.Gemma3Config(
        text_config=_TEXT | dict(text),
        vision_config=_TOWER | {"vision_use_head": False} | dict(vision),
        mm_tokens_per_image=IMAGE_TOKENS,
        boi_token_index=START_ID,
        eoi_token_index=END_ID,
        image_token_index=IMAGE_ID,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in model.parameters():  # The projector starts as zeros, which would hide every image.
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    generation = {"bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
    Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return Path(folder)
