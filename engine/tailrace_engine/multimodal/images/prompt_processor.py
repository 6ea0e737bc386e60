"""Builds the prompt of a model that reads images: its tokens, and a placeholder for each tile."""

import hashlib
import itertools
import secrets
from typing import Any, NamedTuple

import numpy as np

from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.vision.smolvlm import SmolVLMSettings
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.chat.template import ChatPrompt
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.input_processor import PromptProcessor, TokenizedPrompt, check_fits
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo, Placeholder
from tailrace_engine.multimodal.images.image_input import ImageInput
from tailrace_engine.multimodal.images.image_processor import Grid, ImageProcessor, read_processor_options
from tailrace_engine.multimodal.images.mm_inputs import Item, read_items

IMAGE_TOKEN, BORDER_TOKEN = "<image>", "<fake_token_around_image>"


class _Part(NamedTuple):
    field: str
    source: object  # None if the image is in `mm_inputs`.
    low_detail: bool


class ImagePromptProcessor(PromptProcessor):
    def __init__(
        self, checkpoint: Checkpoint, settings: SmolVLMSettings, config: EngineConfig, tokenizer: Tokenizer
    ) -> None:
        super().__init__(tokenizer)
        self._settings, self._config = settings, config
        if self._encode(IMAGE_TOKEN) != [settings.image_token_id]:
            raise TailraceError(f"{IMAGE_TOKEN} is not token {settings.image_token_id}, as config.json says")
        if template := checkpoint.read_json("chat_template.json").get("chat_template"):
            tokenizer.pretrained.chat_template = template  # The processor's template takes precedence.
        self._image_processor = ImageProcessor(settings)

    def process(self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool) -> TokenizedPrompt:
        has_mm_inputs, is_chat = request.mm_inputs is not None, request.messages is not None
        if has_mm_inputs and not is_chat and request.prompt_token_ids is None:
            raise invalid("mm_inputs goes with messages or prompt_token_ids")
        if request.mm_processor_kwargs and (has_mm_inputs or not is_chat):
            raise invalid("mm_processor_kwargs goes with images in messages, and not with mm_inputs")
        token_ids, placeholders = super().process(request, info, arrival_ms, verbatim)
        if has_mm_inputs and not is_chat:  # The producer's processor has put the image tokens in the prompt.
            tiles = [tile for item in self._read_items(request, info) for tile in item.tiles]
            placeholders = self._placeholders(tiles, token_ids, request)
        return token_ids, placeholders

    def _process_chat(
        self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool
    ) -> TokenizedPrompt:
        # A random mark tells the template's image tokens from any in the user's own text.
        mark, parts = f"m{secrets.token_hex(16)}", list[_Part]()

        def for_template(part: dict[str, Any], field: str) -> list[dict[str, str]]:
            parts.append(_read_part(part, field))
            return [{"type": "image"}, {"type": "text", "text": mark}]

        chat = ChatPrompt(self.tokenizer, request, arrival_ms, for_template, verbatim=verbatim)
        self._check_text_fits(chat.text().replace(mark, ""), "messages", info)
        texts = chat.escaped_text().split(IMAGE_TOKEN + mark)
        if len(texts) != len(parts) + 1:
            raise unsupported("this model's chat template has no place for one of the images")
        token_lists = [self._encode_text(text, chat) for text in texts]
        grids, tiles = self._read_images(parts, request, info, sum(map(len, token_lists)))
        token_ids = token_lists[0]
        for grid, following in zip(grids, token_lists[1:], strict=True):
            token_ids += self._encode(self._image_text(grid)) + following
        return token_ids, self._placeholders(tiles, token_ids, request)

    def _read_images(
        self, parts: list[_Part], request: Request, info: CoreInfo, text_tokens: int
    ) -> tuple[list[Grid], list[np.ndarray]]:
        if len(parts) > self._config.max_images:
            raise too_large(f"messages has {len(parts)} images; the limit is {self._config.max_images}")
        for part in parts:
            if part.source is None and request.mm_inputs is None:
                raise invalid(f"{part.field} is missing, and so is mm_inputs")
            if part.source is not None and request.mm_inputs is not None:
                raise invalid(f'with mm_inputs, send {{"type": "image"}} and no {part.field}')
        if request.mm_inputs is not None:
            return _match(self._read_items(request, info), len(parts))

        options = read_processor_options(request.mm_processor_kwargs)
        pending = [
            (
                ImageInput(part.source, part.field, self._config.max_image_pixels),
                options | {"do_image_splitting": False} if part.low_detail else options,
            )
            for part in parts
        ]
        count = sum(itertools.starmap(self._image_processor.num_tiles, pending))
        advice = f": its images make {count} tiles, which mm_processor_kwargs.size can lower" if parts else ""
        check_fits(text_tokens + count * self._settings.tile_tokens, info, advice=advice)
        grids, tiles = [], []
        for image, its_options in pending:
            grid, its_tiles = self._image_processor.split(image, its_options)
            grids.append(grid)
            tiles += its_tiles
        return grids, tiles

    def _read_items(self, request: Request, info: CoreInfo) -> list[Item]:
        size, most = self._settings.vision_config.image_size, info.context_limit // self._settings.tile_tokens
        return read_items(request.mm_inputs or {}, size, most)

    def _encode_text(self, text: str, chat: ChatPrompt) -> list[int]:
        """An image token's name here is the user's text, so it is encoded in two halves and stays text."""
        cut = secrets.token_hex(16)
        pieces = text.replace(IMAGE_TOKEN, f"<{cut}{IMAGE_TOKEN[1:]}").split(cut)
        return [token for piece in pieces for token in chat.encode(piece)]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, "messages", add_special_tokens=False)

    def _image_text(self, grid: Grid) -> str:
        """The tokens that stood for an image with this grid when the model was trained."""
        tile = IMAGE_TOKEN * self._settings.tile_tokens
        lines = [
            "".join(f"{BORDER_TOKEN}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
            for row in range(grid.rows)
        ]
        whole = f"{BORDER_TOKEN}<global-img>{tile}{BORDER_TOKEN}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _placeholders(
        self, tiles: list[np.ndarray], token_ids: list[int], request: Request
    ) -> tuple[Placeholder, ...]:
        length, token_id = self._settings.tile_tokens, self._settings.image_token_id
        places = np.flatnonzero(np.array(token_ids) == token_id)
        starts, lasts = places[::length], places[length - 1 :: length]
        if len(places) != len(tiles) * length or (lasts - starts != length - 1).any():
            raise invalid(
                f"mm_inputs has {len(tiles)} tiles, so the prompt must have as many runs of {length} of "
                f"token {token_id}; it has that token {len(places)} times"
            )
        patches = self._settings.vision_config.patches_across**2
        return tuple(
            Placeholder(start, length, _digest(tile, request.cache_salt), tile, "image", patches)
            for start, tile in zip(starts.tolist(), tiles, strict=True)
        )


def _read_part(part: dict[str, Any], field: str) -> _Part:
    if part["type"] == "image":
        if named := next((key for key in ("url", "path") if part.get(key) is not None), None):
            return _Part(f"{field}.{named}", part[named], False)  # These are transformers' keys.
        return _Part(f"{field}.image", part.get("image"), False)
    given = part.get("image_url")
    given = given if isinstance(given, dict) else {"url": given}
    detail = given.get("detail")
    if not isinstance(given.get("url"), str):
        raise invalid(f'{field}.image_url must be {{"url": a data URL}}')
    if not (detail is None or (isinstance(detail, str) and detail in ("auto", "low", "high"))):
        raise invalid(f"{field}.image_url.detail must be auto, low or high")
    return _Part(f"{field}.image_url.url", given["url"], detail == "low")


def _match(items: list[Item], parts: int) -> tuple[list[Grid], list[np.ndarray]]:
    if any(item.grids is None and len(item.tiles) > 1 for item in items):
        raise invalid("with messages, mm_inputs must give rows and cols for images of several tiles")
    grids = [grid for item in items for grid in item.grids or [Grid(0, 0)]]
    if len(grids) != parts:
        raise invalid(f"mm_inputs has {len(grids)} images, but messages has {parts} image parts")
    return grids, [tile for item in items for tile in item.tiles]


def _digest(tile: np.ndarray, salt: str | None) -> bytes:
    """The digest includes the salt, or a request's timing would reveal which images others had sent."""
    digest = hashlib.sha256(ascii((salt or "", tile.dtype.str)).encode())
    digest.update(tile.data)
    return digest.digest()
