"""The grid of tokens that Qwen's processors give an image, and the tiles in a producer's own patches."""

import math
from typing import Any

import numpy as np

from tailrace_engine.checkpoint.vision.qwen_vl import QwenProcessor
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import too_large
from tailrace_engine.multimodal.images.image_processor import Tile
from tailrace_engine.multimodal.images.mm_inputs import as_pixels, invalid_input, read_rows

GRID_NAMES = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}


def smart_resize(
    height: int, width: int, side: int, pixels: tuple[int, int], frames: int = 1
) -> tuple[int, int]:
    """The nearest rows and columns of squares of `side`, with the frames' `pixels` between two bounds.

    The order of the divisions decides how they round, and is that of transformers.
    """
    (least, most), rows, columns = pixels, round(height / side), round(width / side)
    area = frames * rows * columns * side**2
    if area > most:
        return _scaled_down(height, width, side, most, frames)
    if area < least:
        scale = math.sqrt(least / (frames * height * width))
        return math.ceil(height * scale / side), math.ceil(width * scale / side)
    return rows, columns


def fit_grid(grid: tuple[int, int], height: int, width: int, side: int, most: int) -> tuple[int, int]:
    """A grid of over `most` tokens becomes what `max_pixels` would make it, and a thin one is also cut."""
    if math.prod(grid) <= most:
        return grid
    rows, columns = _scaled_down(height, width, side, most * side**2, 1)
    return min(rows, most), min(columns, most)


def _scaled_down(height: int, width: int, side: int, pixels: int, frames: int) -> tuple[int, int]:
    scale = math.sqrt(frames * height * width / pixels)
    return max(1, math.floor(height / scale / side)), max(1, math.floor(width / scale / side))


def read_patches(
    inputs: dict[str, Any],
    processor: QwenProcessor,
    config: EngineConfig,
    image_tokens: int,
    max_tokens: int,
    name: str,
) -> list[list[Tile]]:
    """The tiles of each image, or of each video, in `mm_inputs`. No pixel is read before the sizes pass."""
    grid_name, (patch, group, merge) = GRID_NAMES[name], processor.patch_shape
    if (name in inputs) != (grid_name in inputs):
        raise invalid_input("", f"must hold either both of {name} and {grid_name} or neither")
    if name not in inputs:
        return []
    is_video = name != "pixel_values"
    grids = read_rows(inputs, grid_name, "iu", (3,), config.max_images).tolist()
    for groups, rows, columns in grids:
        if min(groups, rows, columns) < 1 or rows % merge or columns % merge or (groups > 1 and not is_video):
            raise invalid_input(
                f".{grid_name}",
                f"has {[groups, rows, columns]}, but must have {'a count' if is_video else 1} and two "
                f"multiples of {merge}, all positive",
            )
        if (tokens := rows * columns // merge**2) > image_tokens:
            raise too_large(
                f"mm_inputs.{grid_name} has a picture of {tokens} tokens, and --max-image-tokens is "
                f"{image_tokens}: give the processor a smaller size"
            )
    patches = sum(map(math.prod, grids))
    if patches // merge**2 > (most := min(max_tokens, config.max_video_tokens) if is_video else max_tokens):
        raise too_large(f"mm_inputs.{grid_name} makes {patches // merge**2} tokens; the limit is {most}")
    values = read_rows(inputs, name, "f", (3 * group * patch**2,), 2 * patches)
    if len(values) != patches:
        raise invalid_input(f".{name}", f"has {len(values)} patches, but {grid_name} counts {patches}")
    values, media = as_pixels(values, name), []
    for groups, rows, columns in grids:
        own, values = np.split(values, [groups * rows * columns])
        grid = rows // merge, columns // merge
        media.append([Tile(each, math.prod(grid), rows * columns, grid) for each in np.split(own, groups)])
    return media
