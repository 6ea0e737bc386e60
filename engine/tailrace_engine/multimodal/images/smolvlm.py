"""SmolVLM's processor, which cuts an image into a grid of square tiles and adds a thumbnail."""

from functools import partial
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tailrace.safe_text import excerpt
from tailrace_engine.checkpoint.vision.smolvlm import SmolVLMSettings
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.messages import CoreInfo
from tailrace_engine.multimodal.images.image_input import ImageInput
from tailrace_engine.multimodal.images.image_processor import ImageProcessor, Media, Plan, Tile, read_options
from tailrace_engine.multimodal.images.mm_inputs import (
    as_pixels,
    check_count,
    described,
    given_inputs,
    invalid_input,
    split_items,
)
from tailrace_engine.multimodal.images.parts import Kind, Part

LONGEST_EDGE = 4096  # the processor's own ceiling

_IMAGE, _BORDER = "<image>", "<fake_token_around_image>"
_NAMES = "pixel_values", "pixel_attention_mask", "rows", "cols"
_AS_BYTES = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_row_col_info": True}


class _Grid(NamedTuple):
    """An image's tiles are those of its grid, row by row, and then a thumbnail of the whole image."""

    rows: int  # both are zero for an image of one tile
    columns: int

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1


class _Size(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_EDGE)]


class _Options(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    do_image_splitting: bool | None = None
    do_resize: bool | None = None
    size: _Size | None = None
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None


class SmolVLMProcessor(ImageProcessor):
    slots: ClassVar[dict[Kind, tuple[str, ...]]] = {"image": (_IMAGE,)}
    size_option = "size"

    def __init__(self, settings: SmolVLMSettings, config: EngineConfig) -> None:
        self._settings, self.tokens = settings, {"image": (_IMAGE, settings.image_token_id)}
        self._processor: Any = Idefics3ImageProcessorPil.from_dict(settings.image_processor)

    def plan(
        self, parts: list[Part], frames: list[list[ImageInput]], options: dict[str, Any], info: CoreInfo
    ) -> list[Plan]:
        options, plans = msgspec.to_builtins(read_options(options, _Options)), []
        for part, [image] in zip(parts, frames, strict=True):
            own = options | {"do_image_splitting": False} if part.low_detail else options
            split = partial(self._split, image, own)
            plans.append(Plan(self._num_tiles(image, own), self._settings.tile_tokens, split))
        return plans

    def read_mm_inputs(self, inputs: dict[str, Any], parts: list[Part] | None, info: CoreInfo) -> list[Media]:
        size, media = self._settings.vision_config.image_size, []
        for tiles, grids in _read_items(inputs, size, info.context_limit // self._settings.tile_tokens):
            if grids is None and parts is not None and len(tiles) > 1:
                raise invalid("with messages, mm_inputs must give rows and cols for images of several tiles")
            for grid in grids or [_Grid(0, 0)] * len(tiles):
                media.append(self._media(grid, tiles[: grid.tiles]))
                tiles = tiles[grid.tiles :]
        return media

    def _num_tiles(self, image: ImageInput, options: dict[str, Any]) -> int:
        if not options.get("do_resize", self._processor.do_resize):
            if (longest := max(image.height, image.width)) > LONGEST_EDGE:
                raise too_large(f"with do_resize off, a side may have {LONGEST_EDGE} pixels, not {longest}")
            options = options | {"size": {"longest_edge": longest}}
        tiles: int = self._processor.get_number_of_image_patches(image.height, image.width, options)[0]
        return max(1, tiles)

    def _split(self, image: ImageInput, options: dict[str, Any]) -> Media:
        output = self._processor([[image.decode()]], **options, **_AS_BYTES)
        tiles = [np.ascontiguousarray(tile, np.uint8) for tile in output["pixel_values"][0]]
        return self._media(_Grid(output["rows"][0][0], output["cols"][0][0]), tiles)

    def _media(self, grid: _Grid, tiles: list[np.ndarray]) -> Media:
        length, patches = self._settings.tile_tokens, self._settings.vision_config.patches_across**2
        run = _IMAGE * length
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{run}" for column in range(grid.columns))
            for row in range(grid.rows)
        ]
        whole = f"{_BORDER}<global-img>{run}{_BORDER}"
        text = "\n".join([*lines, "", whole]) if lines else whole
        return Media("image", text, [Tile(tile, length, patches) for tile in tiles])


class _Item(NamedTuple):
    """One item of the processor's batch, which holds one or more images."""

    tiles: list[np.ndarray]  # float32 `[3, size, size]`
    grids: list[_Grid] | None  # if the producer gave them


def _read_items(inputs: dict[str, Any], size: int, max_tiles: int) -> list[_Item]:
    """Slices may overlap, so `max_tiles` is checked before any pixel is read."""
    inputs = given_inputs(inputs, _NAMES, ())
    if "pixel_values" not in inputs or ("rows" in inputs) != ("cols" in inputs):
        raise invalid_input("", "must hold pixel_values, and either both of rows and cols or neither")
    fields = {name: split_items(value, f".{name}", max_tiles) for name, value in inputs.items()}
    counts = {name: len(parts) for name, parts in fields.items() if isinstance(parts, list)}
    if len({*counts.values()}) > 1:
        raise invalid_input("", f"must have the same number of items under each name, not {counts}")
    count = max(counts.values(), default=1)
    columns = {name: parts if isinstance(parts, list) else [parts] * count for name, parts in fields.items()}
    columns["pixel_values"] = [_as_tiles(pixels, size) for pixels in columns["pixel_values"]]
    check_count(sum(map(len, columns["pixel_values"])), "tiles", max_tiles)
    return [_item(**{name: parts[n] for name, parts in columns.items()}) for n in range(count)]


def _as_tiles(pixels: np.ndarray, size: int) -> np.ndarray:
    if pixels.dtype.kind != "f" or pixels.ndim > 4 or pixels.shape[-3:] != (3, size, size):
        raise invalid_input(
            ".pixel_values",
            f"must give each item floats with shape [tiles, 3, {size}, {size}], not {described(pixels)}",
        )
    return pixels.reshape(-1, 3, size, size)


def _item(
    pixel_values: np.ndarray,
    pixel_attention_mask: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    cols: np.ndarray | None = None,
) -> _Item:
    is_real = np.asarray(pixel_values.any(axis=(1, 2, 3)))  # The processor pads with tiles of zeros.
    if not is_real.any():
        raise invalid_input(
            ".pixel_values", "must give each item a tile that is not all zeros, which is padding"
        )
    tiles = list(as_pixels(pixel_values[is_real], "pixel_values"))
    if pixel_attention_mask is not None:
        _check_mask(pixel_attention_mask, is_real, pixel_values.shape[-1])
    return _Item(tiles, None if rows is None or cols is None else _grids(rows, cols, len(tiles)))


def _check_mask(mask: np.ndarray, is_real: np.ndarray, size: int) -> None:
    shape = len(is_real), size, size
    if mask.dtype.kind not in "biuf" or mask.shape not in (shape, shape[1:]):
        raise invalid_input(
            ".pixel_attention_mask",
            f"must give an item numbers of shape {list(shape)} or {list(shape[1:])}, not {described(mask)}",
        )
    if not (np.broadcast_to(mask, shape)[is_real] == 1).all():
        raise invalid_input(".pixel_attention_mask", "must be all ones on a tile that is not padding")


def _grids(rows: np.ndarray, cols: np.ndarray, tiles: int) -> list[_Grid]:
    if {rows.dtype.kind, cols.dtype.kind} - {*"iu"} or not rows.size == cols.size <= tiles:
        raise invalid_input(
            "",
            f"must have an integer in rows and in cols for each image, not {described(rows)} and "
            f"{described(cols)}",
        )
    grids = list(map(_Grid, rows.ravel().tolist(), cols.ravel().tolist()))
    if any(min(grid) < 1 and any(grid) for grid in grids) or sum(grid.tiles for grid in grids) != tiles:
        raise invalid_input(
            "",
            f"has an item of {tiles} tiles with rows and cols {excerpt(str([*map(list, grids)]))}: an image "
            "must have rows * cols + 1 tiles, and both are 0 if it has one",
        )
    return grids
