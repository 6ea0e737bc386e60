"""Splits images into tiles with transformers' image processor, under a request's `mm_processor_kwargs`."""

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tailrace.safe_text import excerpt
from tailrace_engine.checkpoint.vision.smolvlm import SmolVLMSettings
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.multimodal.images.image_input import ImageInput

LONGEST_EDGE = 4096  # the processor's own ceiling

# Tiles stay uint8 until they are on the device, because floats are four times the size.
_AS_BYTES = {"do_rescale": False, "do_normalize": False, "do_pad": False, "return_row_col_info": True}


class Grid(NamedTuple):
    """An image's tiles are those of its grid, row by row, and then a thumbnail of the whole image."""

    rows: int  # both are zero for an image of one tile
    columns: int

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1


class Size(msgspec.Struct, forbid_unknown_fields=True):
    longest_edge: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_EDGE)]


class ProcessorOptions(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    do_image_splitting: bool | None = None
    do_resize: bool | None = None
    size: Size | None = None
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None


def read_processor_options(given: dict[str, Any] | None) -> dict[str, Any]:
    try:
        options: dict[str, Any] = msgspec.to_builtins(msgspec.convert(given or {}, ProcessorOptions))
    except msgspec.ValidationError as error:
        allowed = ", ".join(ProcessorOptions.__struct_fields__)
        raise invalid(f"mm_processor_kwargs may set {allowed}: {excerpt(str(error), 160)}") from None
    return options


class ImageProcessor:
    def __init__(self, settings: SmolVLMSettings) -> None:
        self._processor: Any = Idefics3ImageProcessorPil.from_dict(settings.image_processor)

    def num_tiles(self, image: ImageInput, options: dict[str, Any]) -> int:
        """How many tiles `split` will give, from the image's size alone."""
        if not options.get("do_resize", self._processor.do_resize):
            if (longest := max(image.height, image.width)) > LONGEST_EDGE:
                raise too_large(f"with do_resize off, a side may have {LONGEST_EDGE} pixels, not {longest}")
            options = options | {"size": {"longest_edge": longest}}
        tiles: int = self._processor.get_number_of_image_patches(image.height, image.width, options)[0]
        return max(1, tiles)

    def split(self, image: ImageInput, options: dict[str, Any]) -> tuple[Grid, list[np.ndarray]]:
        """Each tile is uint8 `[3, size, size]`."""
        output = self._processor([[image.decode()]], **options, **_AS_BYTES)
        tiles = [np.ascontiguousarray(tile, np.uint8) for tile in output["pixel_values"][0]]
        return Grid(output["rows"][0][0], output["cols"][0][0]), tiles
