"""What a request may ask of Qwen's processors, in transformers' words or in those of qwen-vl-utils."""

from typing import Annotated, Any

import msgspec

from tailrace_engine.frontend.errors import invalid
from tailrace_engine.multimodal.images.image_processor import read_options
from tailrace_engine.multimodal.images.parts import Part

_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
_Side = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
_Rate = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]
_USUAL_FPS = 2.0


class _Size(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class Options(msgspec.Struct, forbid_unknown_fields=True):
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    total_pixels: _Pixels | None = None  # over a video's groups of frames, of which each counts as one frame
    size: _Size | None = None
    resized_height: _Side | None = None
    resized_width: _Side | None = None
    fps: _Rate | None = None
    do_resize: bool | None = None
    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] | None = None
    do_sample_frames: bool | None = None

    def __post_init__(self) -> None:
        if self.do_sample_frames:
            raise ValueError("every frame is read, so do_sample_frames must be false")
        if (self.resized_height is None) != (self.resized_width is None):
            raise ValueError("resized_height and resized_width go together")

    @property
    def frame_rate(self) -> float:
        return self.fps or _USUAL_FPS

    def pixel_range(self, usual: tuple[int, int], frames: int = 1) -> tuple[int, int]:
        """`min_pixels` and `max_pixels` are for one frame, and take the place of `size`."""
        size = self.size or _Size()
        least, most = ((given or 0) * frames for given in (self.min_pixels, self.max_pixels))
        return least or size.shortest_edge or usual[0], most or size.longest_edge or usual[1]


def options_by_part(parts: list[Part], options: dict[str, Any]) -> list[Options]:
    """A part's own options take the place of the request's, whose `fps` may list a rate for each video."""
    videos = [number for number, part in enumerate(parts) if part.kind == "video"]
    own: list[dict[str, Any]] = [{} for _ in parts]
    if isinstance(rates := options.get("fps"), list | tuple):
        if len(rates) != len(videos):
            raise invalid(
                f"mm_processor_kwargs.fps lists {len(rates)} rates, but messages has {len(videos)} videos"
            )
        options = options | {"fps": None}
        for number, rate in zip(videos, rates, strict=True):
            own[number] = {"fps": rate}
    read_options(options, Options)
    # Qwen's examples write a part's numbers as text, too.
    return [
        read_options(options | rate | part.options, Options, f"the options beside {part.field}", strict=False)
        for part, rate in zip(parts, own, strict=True)
    ]
