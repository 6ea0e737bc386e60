"""transformers' own processors for Qwen's models, with Pillow doing the work that they give torchvision."""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor
from transformers.video_processing_utils import BaseVideoProcessor

from tests.support.qwen_vl import Video

_UNUSED = "torchvision", "torchvision.transforms", "torchvision.transforms.v2"
_UNUSED += ("torchvision.transforms.v2.functional",)


class _WithoutTorchvision(BaseVideoProcessor):
    def convert_to_rgb(self, video):
        return video

    def normalize(self, image, mean, std, **_):
        return (image - mean.view(3, 1, 1)) / std.view(3, 1, 1)

    def resize(self, image, size, resample):
        frames = (Image.fromarray(each.permute(1, 2, 0).numpy()) for each in image.flatten(0, 1))
        pixels = np.stack([each.resize((size.width, size.height), resample) for each in frames])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2).unflatten(0, image.shape[:2]).contiguous()


def _qwen2_video_processor():
    """Its module imports torchvision only for an annotation."""
    stand_ins = {name: mock.Mock() for name in _UNUSED if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        from transformers.models.qwen2_vl.video_processing_qwen2_vl import Qwen2VLVideoProcessor
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return Qwen2VLVideoProcessor


def qwen_processor(folder):
    def settings(name):
        return json.loads(Path(folder, f"{name}.json").read_text())

    kinds = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}
    kind = kinds.get(settings("config")["model_type"], "Qwen3VLProcessor")

    class Videos(_qwen2_video_processor() if "2" in kind else Qwen3VLVideoProcessor, _WithoutTorchvision):
        pass

    class Processor(getattr(transformers, kind)):
        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = Qwen2VLImageProcessorPil(**settings("preprocessor_config"))
    videos = Videos(**{"cap_pixels_per_frame": False} | settings("video_preprocessor_config"))
    return Processor(images, tokenizer, videos, chat_template=tokenizer.chat_template)


def qwen_inputs(processor, parts, **options):
    """The model inputs for a message of texts, Pillow images and `Video`s."""
    images, videos = ([part for part in parts if isinstance(part, kind)] for kind in (Image.Image, Video))
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "video" if isinstance(part, Video) else "image"}
        for part in parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    if videos:
        options |= {"videos": [np.stack(video.frames) for video in videos], "do_sample_frames": False}
        options["video_metadata"] = [
            {"fps": fps, "total_num_frames": len(frames), "frames_indices": list(range(len(frames)))}
            for frames, fps in videos
        ]
    return processor(
        text=text, images=images or None, add_special_tokens=False, return_tensors="pt", **options
    )
