"""What each family's processor does: it turns an image or a video into tiles, and the text around them."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np
from PIL import Image

from tailrace.safe_text import excerpt
from tailrace_engine.frontend.errors import invalid
from tailrace_engine.messages import CoreInfo
from tailrace_engine.multimodal.images.image_input import ImageInput
from tailrace_engine.multimodal.images.parts import Kind, Part

Options = TypeVar("Options", bound=msgspec.Struct)


class Tile(NamedTuple):
    """What the tower reads at once, and so one `Placeholder`. Bytes are normalized only on the device."""

    content: np.ndarray
    length: int
    patches: int
    grid: tuple[int, int] = (0, 0)
    frame_time: int | None = None


class Media(NamedTuple):
    """One image or video."""

    kind: Kind
    text: str  # what stands for it in a prompt, with a run of the kind's token for each tile
    tiles: list[Tile]


class Plan(NamedTuple):
    """What a part will cost, known from its headers, and the function that decodes it."""

    tiles: int
    tile_tokens: int
    process: Callable[[], Media]


class ImageProcessor(Protocol):
    """A family's class is made from its settings and the `EngineConfig`."""

    slots: ClassVar[dict[Kind, tuple[str, ...]]]  # what a chat template may write for a part, longest first
    slot_borders: ClassVar[tuple[str, str]] = "", ""  # what it writes around the shortest of them
    size_option: ClassVar[str]  # the one of `mm_processor_kwargs` that saves tokens
    tile_name: ClassVar[str] = "tiles"  # for errors
    bidirectional: ClassVar[bool] = False
    tokens: dict[Kind, tuple[str, int]]  # the name and ID of the token that a tile's embeddings replace

    def plan(
        self, parts: list[Part], frames: list[list[ImageInput]], options: dict[str, Any], info: CoreInfo
    ) -> list[Plan]:
        """`options` are the request's `mm_processor_kwargs`, unchecked."""

    def read_mm_inputs(self, inputs: dict[str, Any], parts: list[Part] | None, info: CoreInfo) -> list[Media]:
        """Each kind is in its own order. Without a chat there are no `parts`, and only the tiles are used."""


def read_options(
    given: dict[str, Any], kind: type[Options], field: str = "mm_processor_kwargs", *, strict: bool = True
) -> Options:
    try:
        return msgspec.convert(given, kind, strict=strict)
    except msgspec.ValidationError as error:
        allowed = ", ".join(kind.__struct_fields__)
        raise invalid(f"{field} may set {allowed}: {excerpt(str(error), 160)}") from None


def resized(image: Image.Image, height: int, width: int, resample: int) -> np.ndarray:
    """uint8 `[3, height, width]`."""
    return np.ascontiguousarray(np.asarray(image.resize((width, height), resample)).transpose(2, 0, 1))
