"""A small random SmolVLM, and pictures and requests for it."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from tailrace.wire.messages import Request, Sampling
from tailrace_engine.messages import CoreInfo
from tests.support.checkpoints import BOS, EOS, VOCABULARY, save_tokenizer

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_PIXELS, TILE_PATCHES, TILE_TOKENS = 48, 36, 9

# Like most vision models' chat templates, this one takes content only as a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_random_smolvlm(folder):
    import torch
    from transformers import (
        AutoTokenizer,
        Idefics3Config,
        Idefics3ForConditionalGeneration,
        Idefics3Processor,
    )
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<global-img>", *(f"<row_{r}_col_{c}>" for r in "123" for c in "123")], True)
    images = Idefics3ImageProcessorPil(
        size={"longest_edge": 2 * TILE_PIXELS},
        max_image_size={"longest_edge": TILE_PIXELS},
        image_mean=[0.48, 0.45, 0.4],
        image_std=[0.2, 0.25, 0.3],
    )
    processor = Idefics3Processor(images, tokenizer, image_seq_len=TILE_TOKENS, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    layers = {"intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.15}
    text = {"vocab_size": VOCABULARY + 16, "hidden_size": 64, "num_attention_heads": 4, "pad_token_id": None}
    vision = {"hidden_size": 32, "num_attention_heads": 2, "image_size": TILE_PIXELS, "patch_size": 8}
    config = Idefics3Config(
        text_config=text
        | layers
        | {"bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 512},
        vision_config=vision | layers,
        image_token_id=processor.image_token_id,
        pad_token_id=EOS,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    return str(save_random_smolvlm(tmp_path_factory.mktemp("tiny-smolvlm")))


def noise(seed, width=70, height=50):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def chat(*parts):
    """One user's message. Text is a text part, a dict stays as it is, and anything else is an image."""

    def as_part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if isinstance(part, dict):
            return part
        return {"type": "image", "image": file_of(part) if isinstance(part, Image.Image) else part}

    return [{"role": "user", "content": [as_part(part) for part in parts]}]


def greedy(max_tokens=6, **more):
    return Sampling(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **more)


def look(*parts, **fields):
    return Request(**{"messages": chat(*parts), "sampling": greedy()} | fields)


def opened(rig, request, core=None):
    """The request as the frontend passes it to the engine core."""
    info = (core or rig.default_core).info
    return rig.frontend.process_inputs(
        request, info, seed=0, priority=0, arrival_ms=1, progress=[]
    ).core_request


def processed(processor, parts, **options):
    """transformers' model inputs for a message of texts and Pillow images."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)] or None
    return processor(text=text, images=images, add_special_tokens=False, return_tensors="pt", **options)


def prompt_of(rig, request, context_limit=512):
    """A request's token IDs and placeholders, for which no model is loaded."""
    sizes = {"block_size": 16, "kv_blocks": 64, "swap_blocks": 0}
    info = CoreInfo("cpu", "cpu", 2**18, context_limit, 64, 512, **sizes)
    return rig.frontend.prompts.process(request, info, 1, False)
