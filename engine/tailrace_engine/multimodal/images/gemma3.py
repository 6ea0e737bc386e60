"""Gemma 3's processor, which squashes an image into a square. Pan and scan adds crops of a long image."""

import math
from functools import partial
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from tailrace_engine.checkpoint.vision.gemma3 import Gemma3Settings
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import too_large
from tailrace_engine.messages import CoreInfo
from tailrace_engine.multimodal.images.image_input import ImageInput
from tailrace_engine.multimodal.images.image_processor import (
    ImageProcessor,
    Media,
    Plan,
    Tile,
    read_options,
    resized,
)
from tailrace_engine.multimodal.images.mm_inputs import (
    TEXT_NAMES,
    as_pixels,
    given_inputs,
    invalid_input,
    read_rows,
)
from tailrace_engine.multimodal.images.parts import Kind, Part

_START, _IMAGE, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_USUAL_TILES = 5  # an image and the four crops that pan and scan makes at most by default


class _Options(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """As in transformers, the defaults for pan and scan take precedence over a checkpoint's own."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Annotated[int, msgspec.Meta(ge=1)] = 256
    pan_and_scan_max_num_crops: Annotated[int, msgspec.Meta(ge=1, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: Annotated[float, msgspec.Meta(ge=0)] = 1.2
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)]


class Gemma3Processor(ImageProcessor):
    slots: ClassVar[dict[Kind, tuple[str, ...]]] = {"image": (_START,)}
    size_option = "do_pan_and_scan"
    bidirectional = True

    def __init__(self, settings: Gemma3Settings, config: EngineConfig) -> None:
        self._settings, self.tokens = settings, {"image": (_IMAGE, settings.image_token_index)}
        self._max_tiles = _USUAL_TILES * config.max_images  # A tile takes megabytes, but few tokens.

    def plan(
        self, parts: list[Part], frames: list[list[ImageInput]], options: dict[str, Any], info: CoreInfo
    ) -> list[Plan]:
        given = {name: value for name, value in options.items() if value is not None}
        checked = read_options({"resample": self._settings.image_processor.resample} | given, _Options)
        plans = []
        for part, [image] in zip(parts, frames, strict=True):
            crops = 0 if part.low_detail else _num_crops(image, checked)
            process = partial(self._process, image, crops, checked.resample)
            plans.append(Plan(1 + crops, self._settings.mm_tokens_per_image, process))
        if (tiles := sum(plan.tiles for plan in plans)) > self._max_tiles:
            raise too_large(f"messages has {tiles} images and crops of them; the limit is {self._max_tiles}")
        return plans

    def read_mm_inputs(self, inputs: dict[str, Any], parts: list[Part] | None, info: CoreInfo) -> list[Media]:
        inputs = given_inputs(inputs, ("pixel_values", "num_crops"), TEXT_NAMES)
        if "pixel_values" not in inputs:
            raise invalid_input("", "must hold pixel_values")
        size = self._settings.vision_config.image_size
        most = min(self._max_tiles, info.context_limit // self._settings.mm_tokens_per_image)
        tiles = as_pixels(read_rows(inputs, "pixel_values", "f", (3, size, size), most), "pixel_values")
        crops = [0] * len(tiles)
        if "num_crops" in inputs:
            crops = read_rows(inputs, "num_crops", "iu", (), most).tolist()
        if min(crops) < 0 or sum(crops) + len(crops) != len(tiles):
            raise invalid_input(
                ".num_crops", f"must count each image's crops, which with the images make {len(tiles)} tiles"
            )
        return [self._media(list(own)) for own in np.split(tiles, np.cumsum(np.add(crops, 1))[:-1])]

    def _process(self, source: ImageInput, crops: int, resample: int) -> Media:
        image, size = source.decode(), self._settings.vision_config.image_size
        (width, height), tiles = image.size, [resized(image, size, size, resample)]
        for start, stop in _crop_spans(max(width, height), crops):
            box = (start, 0, stop, height) if width >= height else (0, start, width, stop)
            tiles.append(resized(image.crop(box), size, size, resample))
        return self._media(tiles)

    def _media(self, tiles: list[np.ndarray]) -> Media:
        length, patches = self._settings.mm_tokens_per_image, self._settings.vision_config.patches_across**2
        text = f"\n\n{_START}{_IMAGE * length}{_END}\n\n"
        if crops := [text] * (len(tiles) - 1):  # The model was trained with these words.
            text = f"Here is the original image {text} and here are some crops to help you see better "
            text += " ".join(crops)
        return Media("image", text, [Tile(tile, length, patches) for tile in tiles])


def _num_crops(image: ImageInput, options: _Options) -> int:
    """The crops divide the longer side, so that each is about square."""
    (short, long), least = sorted((image.width, image.height)), options.pan_and_scan_min_crop_size
    if not options.do_pan_and_scan or long / short < options.pan_and_scan_min_ratio_to_activate:
        return 0
    crops = max(2, min(math.floor(long / short + 0.5), long // least))
    crops = min(crops, options.pan_and_scan_max_num_crops)
    step = math.ceil(long / crops)
    # On a side of few pixels, the last crop could be empty.
    return crops if min(short, step) >= least and step * (crops - 1) < long else 0


def _crop_spans(side: int, crops: int) -> list[tuple[int, int]]:
    step = math.ceil(side / max(1, crops))
    return [(number * step, min(side, (number + 1) * step)) for number in range(crops)]
