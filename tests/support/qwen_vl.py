"""Small random checkpoints of Qwen's vision models, and transformers' inputs and logprobs for them."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

from tests.support import images
from tests.support.checkpoints import BOS, END_OF_TURN, EOS, VOCABULARY, save_tokenizer
from tests.support.families import hybrids

PATCH, TOKEN_PIXELS = 4, 8
SPECIAL = START, END, IMAGE, VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
START_ID, END_ID, IMAGE_ID, VIDEO_ID = range(VOCABULARY, VOCABULARY + 4)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}"
    "{% if part.type == 'image' or 'image' in part or 'image_url' in part %}" + START + IMAGE + END + ""
    "{% elif part.type == 'video' or 'video' in part %}" + START + VIDEO + END + ""
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
PROCESSOR = {"patch_size": PATCH, "image_mean": [0.48, 0.45, 0.4], "image_std": [0.2, 0.25, 0.3]}
PROCESSOR |= {"size": {"shortest_edge": TOKEN_PIXELS**2, "longest_edge": 80 * TOKEN_PIXELS**2}}
_VIDEO_SIZE = {"size": {"shortest_edge": TOKEN_PIXELS**2, "longest_edge": 400 * TOKEN_PIXELS**2}}

_TEXT = {"vocab_size": VOCABULARY + 8, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_TEXT |= {"initializer_range": 0.15, "bos_token_id": BOS, "eos_token_id": EOS}
# With so low a theta, even the last frequency turns far enough that following the wrong axis shows.
_ROPE = {"rope_type": "default", "rope_theta": 20.0}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
_SECTIONS, _INTERLEAVED = (
    {"mrope_section": [2, 3, 3]},
    {"mrope_section": [4, 3, 1], "mrope_interleaved": True},
)
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _ROPE | _INTERLEAVED}
_QWEN3_5 = {"rope_parameters": _ROPE | _INTERLEAVED | {"partial_rotary_factor": 0.5}}

_TOWER = {"depth": 3, "num_heads": 2, "patch_size": PATCH, "initializer_range": 0.15}
_WIDTHS = {"hidden_size": 24, "intermediate_size": 44, "out_hidden_size": 64}
_WINDOWS = {"window_size": 3 * TOKEN_PIXELS, "fullatt_block_indexes": [1], "tokens_per_second": 3}
_LEARNED = _WIDTHS | {"num_position_embeddings": 25}
_DEEPSTACK = _LEARNED | {"deepstack_visual_indexes": [0, 2]}

CONFIGS = {  # the text model's settings, and the tower's
    "qwen2_vl": (
        {"rope_parameters": _ROPE | _SECTIONS},
        {"embed_dim": 24, "hidden_size": 64, "mlp_ratio": 2},
    ),
    "qwen2_5_vl": ({"rope_parameters": _ROPE | _SECTIONS | _YARN}, _WIDTHS | _WINDOWS),
    "qwen3_vl": (_QWEN3, _DEEPSTACK),
    "qwen3_vl_moe": (_QWEN3 | hybrids.EXPERTS | {"moe_intermediate_size": 48}, _DEEPSTACK),
    "qwen3_5": (hybrids.DELTA_NETS | _QWEN3_5, _LEARNED),
    "qwen3_5_moe": (hybrids.QWEN_MOE | {"rope_parameters": _QWEN3_5["rope_parameters"] | _YARN}, _LEARNED),
}


def save_random_qwen_vl(folder, model_type, text=(), vision=()):
    """`text` and `vision` override settings. The processors' files are laid out as Qwen publishes them."""
    folder, (own_text, own_vision) = Path(folder), CONFIGS[model_type]
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(SPECIAL), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(PROCESSOR | _VIDEO_SIZE))

    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=json.loads(
            json.dumps(_TEXT | own_text | dict(text))
        ),  # transformers changes nested dicts.
        vision_config=_TOWER | own_vision | dict(vision),
        image_token_id=IMAGE_ID,
        video_token_id=VIDEO_ID,
        vision_start_token_id=START_ID,
        vision_end_token_id=END_ID,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for tensor in model.parameters():  # Ones and zeros would hide a term that is left out.
            if tensor.ndim == 1 or tensor.min() == tensor.max():
                tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    generation = {"bos_token_id": BOS, "eos_token_id": [EOS, END_OF_TURN]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return hybrids.lengthen_memory(folder)


@pytest.fixture(scope="session")
def qwen_vl(tmp_path_factory):
    """From a `model_type` to the folder of its checkpoint, which tests share and must not change."""
    return functools.cache(lambda name: save_random_qwen_vl(tmp_path_factory.mktemp(name), name))


class Video(NamedTuple):
    frames: list  # of Pillow images
    fps: float = 2.0

    @property
    def part(self):
        return {"type": "video", "video": [images.file_of(frame) for frame in self.frames], "fps": self.fps}


def clip(seed, frames, columns, rows, fps=2.0):
    """A video of so many tokens across and down, which no processor resizes."""
    size = columns * TOKEN_PIXELS, rows * TOKEN_PIXELS
    return Video([images.noise(1000 * seed + number, *size) for number in range(frames)], fps)


def watch(*parts, **fields):
    """A request for texts, Pillow images and `Video`s."""
    return images.look(*(part.part if isinstance(part, Video) else part for part in parts), **fields)


def reference_inputs(folder, parts):
    """transformers' model inputs for one message of such parts.

    Its video processors need torchvision, so each frame goes through its image processor instead.
    """
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    process = functools.partial(Qwen2VLImageProcessorPil(**PROCESSOR), return_tensors="pt")
    has_timestamps = json.loads(Path(folder, "config.json").read_text())["model_type"].startswith("qwen3")
    text, inputs = "", {}

    def add(**tensors):
        for name, tensor in tensors.items():
            inputs[name] = torch.cat([inputs[name], tensor]) if name in inputs else tensor

    for part in parts:
        if isinstance(part, str):
            text += part
        elif isinstance(part, Video):
            numbers = [*range(len(part.frames)), *[len(part.frames) - 1] * (len(part.frames) % 2)]
            stills, groups = process([part.frames[number] for number in numbers]), len(numbers) // 2
            _, height, width = stills.image_grid_thw[0].tolist()
            frames = stills.pixel_values.view(groups, 2, height * width, 3, 2, PATCH**2)[:, :, :, :, 0]
            add(pixel_values_videos=frames.permute(0, 2, 3, 1, 4).flatten(2).flatten(0, 1))
            add(video_grid_thw=torch.tensor([[groups, height, width]]))
            pads = VIDEO * (height * width // 4)
            if has_timestamps:
                times = [
                    (a / part.fps + b / part.fps) / 2
                    for a, b in zip(numbers[::2], numbers[1::2], strict=True)
                ]
                text += "".join(f"<{time:.1f} seconds>{START}{pads}{END}" for time in times)
            else:
                add(second_per_grid_ts=torch.tensor([2 / part.fps]))
                text += START + pads * groups + END
        else:
            add(**(still := process([part])))
            text += START + IMAGE * (len(still.pixel_values) // 4) + END
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    token_ids = tokenizer.encode(f"user: {text}<|end|>assistant:", add_special_tokens=False)
    return inputs | {"input_ids": torch.tensor([token_ids])}


def reference_model(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options).requires_grad_(False)


def reference_logprobs(model, inputs, tokens):
    """Of each of the `tokens` that follow the prompt, none of which may stand for an image."""
    token_ids = torch.cat([inputs["input_ids"], torch.tensor([tokens])], dim=1)
    kinds = ((token_ids == IMAGE_ID) + 2 * (token_ids == VIDEO_ID)).int()
    model.base_model.rope_deltas = None  # It keeps the last prompt's.
    logits = model(**inputs | {"input_ids": token_ids, "mm_token_type_ids": kinds}).logits[0]
    return logits[-len(tokens) - 1 : -1].log_softmax(dim=1)[range(len(tokens)), tokens]
