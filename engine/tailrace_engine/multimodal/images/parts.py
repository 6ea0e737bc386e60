"""Reads the image and video parts of a chat, and checks their number and size without decoding any."""

import re
from typing import Any, Literal, NamedTuple

import numpy as np

from tailrace.wire.tensors import as_numpy
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.multimodal.images.image_input import ImageInput

Kind = Literal["image", "video"]

_FRAMES_URL = re.compile(r"data:(image/[^,;]{1,20}|video/(jpe?g|png|webp|bmp));base64,", re.IGNORECASE)
_OWN_OPTIONS = "fps", "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width"


class Part(NamedTuple):
    kind: Kind
    field: str
    source: object  # None if the pixels are in `mm_inputs`.
    low_detail: bool
    options: dict[str, Any]  # These take the place of the request's, in a family that has them.


def read_part(part: dict[str, Any], field: str) -> Part:
    kind: Kind = "video" if part["type"].startswith("video") else "image"
    options = {name: part[name] for name in _OWN_OPTIONS if part.get(name) is not None}
    if part.get("sample_fps") is not None:  # This is qwen-vl-utils' name for the rate of a list of frames.
        options["fps"] = part["sample_fps"]
    if part["type"] == kind:
        # `url` and `path` are transformers' keys.
        key = next((key for key in ("url", "path") if part.get(key) is not None), kind)
        return Part(kind, f"{field}.{key}", part.get(key), False, options)
    field, given = f"{field}.{kind}_url", part.get(f"{kind}_url")
    given = given if isinstance(given, dict) else {"url": given}
    detail = given.get("detail")
    if not isinstance(given.get("url"), str):
        raise invalid(f'{field} must be {{"url": a data URL}}')
    if not (detail is None or (isinstance(detail, str) and detail in ("auto", "low", "high"))):
        raise invalid(f"{field}.detail must be auto, low or high")
    if given.get("fps") is not None:
        options["fps"] = given["fps"]
    return Part(kind, f"{field}.url", given["url"], detail == "low", options)


def open_parts(parts: list[Part], config: EngineConfig) -> list[list[ImageInput]]:
    """Each part's frames, of which an image has one."""
    opened, frames_left = [], config.max_video_frames
    pixels_left = most_pixels = config.max_images * config.max_image_pixels
    for part in parts:
        if part.kind == "image":
            frames = [ImageInput(part.source, part.field, config.max_image_pixels)]
        else:
            frames = _open_video(part, frames_left, config)
            frames_left -= len(frames)
        if (pixels_left := pixels_left - sum(frame.width * frame.height for frame in frames)) < 0:
            raise too_large(
                f"{part.field} takes the request past {most_pixels} pixels: send fewer or smaller frames"
            )
        opened.append(frames)
    return opened


def _open_video(part: Part, frames_left: int, config: EngineConfig) -> list[ImageInput]:
    sources = as_numpy(part.source)
    if isinstance(sources, str) and (header := _FRAMES_URL.match(sources)):
        sources = sources[header.end() :].split(",", frames_left)
    is_frames = sources.ndim == 4 if isinstance(sources, np.ndarray) else isinstance(sources, list | tuple)
    if not is_frames or not len(sources):
        raise invalid(
            f"{part.field} must hold a video's frames, as a list of images, a tensor [frames, height, width, "
            "3] or data:video/jpeg;base64,FRAME,FRAME: a video file, a URL or a path is never opened"
        )
    if len(sources) > frames_left:
        raise too_large(f"{part.field} takes the request past the limit of {config.max_video_frames} frames")
    if isinstance(sources, np.ndarray) and _holds_bytes_as_floats(sources):
        sources = sources.astype(np.uint8)
    return [
        ImageInput(source, f"{part.field}[{number}]", config.max_image_pixels)
        for number, source in enumerate(sources)
    ]


def _holds_bytes_as_floats(frames: np.ndarray) -> bool:
    """qwen-vl-utils gives frames so. All are looked at together, because a dark one has no value above 1."""
    if frames.dtype.kind != "f" or not frames.size or not (frames.min() >= 0 and 1 < frames.max() <= 255):
        return False
    return all((frame == np.floor(frame)).all() for frame in frames)
