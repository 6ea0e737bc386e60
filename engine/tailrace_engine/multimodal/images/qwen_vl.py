"""The processors of Qwen's models, which keep an image's shape and read a video's frames in groups."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tailrace_engine.checkpoint.vision.qwen_vl import MOST_IMAGE_TOKENS, QwenVLSettings
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.messages import CoreInfo
from tailrace_engine.multimodal.images.image_input import ImageInput
from tailrace_engine.multimodal.images.image_processor import ImageProcessor, Media, Plan, Tile, resized
from tailrace_engine.multimodal.images.mm_inputs import TEXT_NAMES, given_inputs, invalid_input, read_rows
from tailrace_engine.multimodal.images.parts import Kind, Part
from tailrace_engine.multimodal.images.qwen_options import Options, options_by_part
from tailrace_engine.multimodal.images.qwen_tiles import GRID_NAMES, fit_grid, read_patches, smart_resize

LOW_DETAIL_TOKENS = 256
MAX_ASPECT_RATIO = 200

_START, _END, _IMAGE, _VIDEO = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_SECONDS, _MAX_SECONDS = "second_per_grid_ts", 2000


class Qwen2VLProcessor(ImageProcessor):
    slots: ClassVar[dict[Kind, tuple[str, ...]]] = {"image": (_IMAGE,), "video": (_VIDEO,)}
    slot_borders = _START, _END
    size_option = "max_pixels"
    tile_name = "images or groups of frames"

    def __init__(self, settings: QwenVLSettings, config: EngineConfig) -> None:
        self._settings, self._config = settings, config
        self.tokens = {"image": (_IMAGE, settings.image_token_id), "video": (_VIDEO, settings.video_token_id)}
        patch, self._group, self._merge = settings.image_processor.patch_shape
        self._side = patch * self._merge  # the pixels across one token

    def plan(
        self, parts: list[Part], frames: list[list[ImageInput]], options: dict[str, Any], info: CoreInfo
    ) -> list[Plan]:
        groups = [math.ceil(len(each) / self._group) for each in frames]
        video_groups = sum(count for part, count in zip(parts, groups, strict=True) if part.kind == "video")
        plans, limit, by_part = [], self._max_image_tokens(info), options_by_part(parts, options)
        for part, images, count, own in zip(parts, frames, groups, by_part, strict=True):
            if (own.min_pixels or 0) > (pixels := limit * self._side**2):
                raise too_large(f"min_pixels is {own.min_pixels}, and --max-image-tokens allows {pixels}")
            most = limit
            if part.kind == "video":
                asked = own.total_pixels // self._side**2 // count if own.total_pixels else limit
                most = max(1, min(limit, asked, self._config.max_video_tokens // video_groups))
            grid = self._grid(part, images, own, most)
            plans.append(Plan(count, math.prod(grid), partial(self._process, part.kind, images, grid, own)))
        return plans

    def read_mm_inputs(self, inputs: dict[str, Any], parts: list[Part] | None, info: CoreInfo) -> list[Media]:
        inputs = given_inputs(inputs, (*GRID_NAMES, *GRID_NAMES.values(), _SECONDS), TEXT_NAMES)
        if not inputs.keys() & GRID_NAMES:
            raise invalid_input("", f"must hold {' or '.join(GRID_NAMES)}")
        limits = self._config, self._max_image_tokens(info), info.context_limit
        read = partial(read_patches, inputs, self._settings.image_processor, *limits)
        images, videos = read("pixel_values"), read("pixel_values_videos")
        given = options_by_part([part for part in parts or () if part.kind == "video"], {})
        rates = [each.frame_rate for each in given + [Options()] * len(videos)][: len(videos)]
        if _SECONDS in inputs:
            seconds = read_rows(inputs, _SECONDS, "iuf", (), self._config.max_images).tolist()
            if len(seconds) != len(videos) or not all(0 < each <= _MAX_SECONDS for each in seconds):
                raise invalid_input(
                    f".{_SECONDS}", f"must have a number above 0 and up to {_MAX_SECONDS} for each video"
                )
            rates = [self._group / each for each in seconds]
        return [self._image(tile) for [tile] in images] + [
            self._video(tiles, fps, len(tiles) * self._group)
            for tiles, fps in zip(videos, rates, strict=True)
        ]

    def _max_image_tokens(self, info: CoreInfo) -> int:
        usual = self._settings.cpu_image_tokens if info.device == "cpu" else MOST_IMAGE_TOKENS
        return self._config.max_image_tokens or usual

    def _grid(self, part: Part, frames: list[ImageInput], options: Options, most: int) -> tuple[int, int]:
        """The rows and columns of at most `most` tokens, for the first frame as it is stored."""
        height, width = options.resized_height or frames[0].height, options.resized_width or frames[0].width
        side = self._side
        found, is_video = f"{part.field} is {width} x {height} pixels", part.kind == "video"
        processor = self._settings.video_processor if is_video else self._settings.image_processor
        if not (processor.do_resize if options.do_resize is None else options.do_resize):
            if height % side or width % side:
                raise invalid(f"{found}, but with do_resize off its sides must be multiples of {side}")
            if height * width > most * side**2:
                raise too_large(f"{found}, and with do_resize off the limit is {most * side**2} in all")
            return height // side, width // side
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise invalid(f"{found}, but one side may be at most {MAX_ASPECT_RATIO} times the other")
        if is_video:
            grid = self._video_grid(height, width, len(frames), options)
        else:
            grid = smart_resize(height, width, side, options.pixel_range(processor.pixel_range))
        return fit_grid(grid, height, width, side, min(most, LOW_DETAIL_TOKENS) if part.low_detail else most)

    def _video_grid(self, height: int, width: int, frames: int, options: Options) -> tuple[int, int]:
        processor = self._settings.video_processor
        least, most = options.pixel_range(processor.pixel_range)
        if processor.cap_pixels_per_frame:
            share = int(processor.max_video_tokens * self._side**2 * 0.9) * self._group // frames
            most = max(min(most, share), int(least * 1.05))
        return smart_resize(height, width, self._side, (least, most))

    def _process(
        self, kind: Kind, frames: list[ImageInput], grid: tuple[int, int], options: Options
    ) -> Media:
        processor = self._settings.video_processor if kind == "video" else self._settings.image_processor
        resample, pixels = processor.resample if options.resample is None else options.resample, []
        for number, frame in enumerate(frames):
            image = frame.decode()
            if not (number or options.resized_width) and image.width != frame.width:  # EXIF has turned it.
                grid = grid[1], grid[0]
            pixels.append(resized(image, grid[0] * self._side, grid[1] * self._side, resample))
        length = math.prod(grid)
        tile = partial(Tile, length=length, patches=length * self._merge**2, grid=grid)
        if kind == "image":
            return self._image(tile(pixels[0][None]))
        pixels += pixels[-1:] * (-len(pixels) % self._group)
        tiles = [tile(np.stack(pixels[n : n + self._group])) for n in range(0, len(pixels), self._group)]
        return self._video(tiles, options.frame_rate, len(frames))

    def _image(self, tile: Tile) -> Media:
        return Media("image", _IMAGE * tile.length, [tile])

    def _video(self, tiles: list[Tile], fps: float, frames: int) -> Media:
        times = (np.arange(1, len(tiles), dtype=np.float32) * self._time_step(fps)).astype(np.int64).tolist()
        later = [tile._replace(frame_time=time) for tile, time in zip(tiles[1:], times, strict=True)]
        return Media("video", _VIDEO * (tiles[0].length * len(tiles)), [tiles[0], *later])

    def _time_step(self, fps: float) -> np.float32:
        """The positions from one group of frames to the next. transformers rounds as float32 does."""
        return np.float32(1)


class Qwen2_5VLProcessor(Qwen2VLProcessor):
    def _time_step(self, fps: float) -> np.float32:
        return np.float32(self._settings.tokens_per_second) * np.float32(self._group / fps)


class Qwen3VLProcessor(Qwen2VLProcessor):
    """Each group of frames is placed like an image, after its time in words. Qwen3.5 does the same."""

    slots: ClassVar[dict[Kind, tuple[str, ...]]] = {
        "image": (_IMAGE,),
        "video": (_START + _VIDEO + _END, _VIDEO),
    }

    def _video_grid(self, height: int, width: int, frames: int, options: Options) -> tuple[int, int]:
        """Here `size` counts the pixels of all the frames together."""
        processor, side = self._settings.video_processor, self._side
        padded = frames + -frames % self._group
        least, most = options.pixel_range(processor.pixel_range, padded)
        if processor.cap_pixels_per_frame and not options.max_pixels:
            most = frames * max(min(processor.max_video_tokens * side**2, most // frames), int(least * 1.05))
        if min(height, width) < side:
            scale = side / min(height, width)
            height, width = int(height * scale), int(width * scale)
        return smart_resize(height, width, side, (least, most), padded)

    def _video(self, tiles: list[Tile], fps: float, frames: int) -> Media:
        text = ""
        for number, tile in enumerate(tiles):
            first, last = number * self._group, min(frames, (number + 1) * self._group) - 1
            text += f"<{(first / fps + last / fps) / 2:.1f} seconds>{_START}{_VIDEO * tile.length}{_END}"
        return Media("video", text, tiles)
