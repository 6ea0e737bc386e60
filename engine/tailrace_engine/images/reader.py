"""A prompt for a model that reads images: its tokens, and an insert for each tile."""

import hashlib
import itertools
import secrets
from typing import Any, NamedTuple

import numpy as np

from tailrace.errors import RequestError, TailraceError
from tailrace.messages import Request
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo, Insert, SideWork
from tailrace_engine.images.pictures import Picture
from tailrace_engine.images.processor_output import Item, read_items
from tailrace_engine.images.settings import ImageSettings
from tailrace_engine.images.tiling import Grid, Tiler, read_processor_options
from tailrace_engine.text.chat import Chat
from tailrace_engine.text.prompt import check_length, check_text_length
from tailrace_engine.text.tokenizer import Tokenizer

PLACEHOLDER, BORDER = "<image>", "<fake_token_around_image>"


class _Part(NamedTuple):
    field: str
    source: object  # none for an image that is in `mm_inputs`
    low_detail: bool


class ImageReader:
    """Safe in a thread."""

    def __init__(
        self, checkpoint: Checkpoint, settings: ImageSettings, config: EngineConfig, tokenizer: Tokenizer
    ) -> None:
        self._settings, self._config, self._tokenizer = settings, config, tokenizer
        if self._encode(PLACEHOLDER) != [settings.image_token_id]:
            raise TailraceError(f"{PLACEHOLDER} is not token {settings.image_token_id}, as config.json says")
        if template := checkpoint.read_json("chat_template.json").get("chat_template"):
            tokenizer.pretrained.chat_template = template  # the processor's comes before the tokenizer's
        self._tiler = Tiler(settings)

    def read_chat(
        self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool
    ) -> tuple[list[int], tuple[Insert, ...]]:
        # A mark that no user can guess tells the template's placeholders from any in the user's own text.
        mark, parts = f"m{secrets.token_hex(16)}", list[_Part]()

        def for_template(part: dict[str, Any], field: str) -> list[dict[str, str]]:
            parts.append(_read_part(part, field))
            return [{"type": "image"}, {"type": "text", "text": mark}]

        chat = Chat(self._tokenizer, request, arrival_ms, for_template, verbatim=verbatim)
        check_text_length(chat.text().replace(mark, ""), "messages", self._tokenizer, info)
        texts = chat.escaped_text().split(PLACEHOLDER + mark)
        if len(texts) != len(parts) + 1:
            raise RequestError("unsupported", "this model's chat template has no place for one of the images")
        token_lists = [self._encode_text(text, chat) for text in texts]
        grids, tiles = self._read_images(parts, request, info, sum(map(len, token_lists)))
        token_ids = token_lists[0]
        for grid, following in zip(grids, token_lists[1:], strict=True):
            token_ids += self._encode(self._spell(grid)) + following
        return token_ids, self._place(tiles, token_ids, request)

    def place_in(self, token_ids: list[int], request: Request, info: CoreInfo) -> tuple[Insert, ...]:
        """For a prompt in which the producer's processor has made room for the tiles of `mm_inputs`."""
        tiles = [tile for item in self._read_items(request, info) for tile in item.tiles]
        return self._place(tiles, token_ids, request)

    def side_work(self, inserts: tuple[Insert, ...]) -> tuple[SideWork, ...]:
        patches = self._settings.vision_config.patches_across**2
        return tuple(SideWork(i.start, i.start + i.length, patches) for i in inserts if i.kind == "image")

    def _read_images(
        self, parts: list[_Part], request: Request, info: CoreInfo, text_tokens: int
    ) -> tuple[list[Grid], list[np.ndarray]]:
        if len(parts) > self._config.max_images:
            raise RequestError(
                "too_large", f"messages has {len(parts)} images; the limit is {self._config.max_images}"
            )
        for part in parts:
            if part.source is None and request.mm_inputs is None:
                raise RequestError("invalid_request", f"{part.field} is missing, and so is mm_inputs")
            if part.source is not None and request.mm_inputs is not None:
                raise RequestError(
                    "invalid_request", f'with mm_inputs, send {{"type": "image"}} and no {part.field}'
                )
        if request.mm_inputs is not None:
            return _match(self._read_items(request, info), len(parts))

        options = read_processor_options(request.mm_processor_kwargs)
        pending = [
            (
                Picture(part.source, part.field, self._config.max_image_pixels),
                options | {"do_image_splitting": False} if part.low_detail else options,
            )
            for part in parts
        ]
        count = sum(itertools.starmap(self._tiler.count, pending))
        advice = f": its images make {count} tiles, which mm_processor_kwargs.size can lower" if parts else ""
        check_length(text_tokens + count * self._settings.tile_tokens, info, "at least ", advice)
        grids, tiles = [], []
        for picture, its_options in pending:
            grid, its_tiles = self._tiler.cut(picture, its_options)
            grids.append(grid)
            tiles += its_tiles
        return grids, tiles

    def _read_items(self, request: Request, info: CoreInfo) -> list[Item]:
        size, most = self._settings.vision_config.image_size, info.context_limit // self._settings.tile_tokens
        return read_items(request.mm_inputs or {}, size, most)

    def _encode_text(self, text: str, chat: Chat) -> list[int]:
        """A placeholder that is still whole is no image's, so it is encoded in two halves and stays text."""
        cut = secrets.token_hex(16)
        pieces = text.replace(PLACEHOLDER, f"<{cut}{PLACEHOLDER[1:]}").split(cut)
        return [token for piece in pieces for token in chat.encode(piece)]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, "messages", add_special_tokens=False)

    def _spell(self, grid: Grid) -> str:
        """An image as the model was trained to see it."""
        tile = PLACEHOLDER * self._settings.tile_tokens
        lines = [
            "".join(f"{BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(grid.columns))
            for row in range(grid.rows)
        ]
        whole = f"{BORDER}<global-img>{tile}{BORDER}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _place(self, tiles: list[np.ndarray], token_ids: list[int], request: Request) -> tuple[Insert, ...]:
        length, token_id = self._settings.tile_tokens, self._settings.image_token_id
        places = np.flatnonzero(np.array(token_ids) == token_id)
        starts, lasts = places[::length], places[length - 1 :: length]
        if len(places) != len(tiles) * length or (lasts - starts != length - 1).any():
            raise RequestError(
                "invalid_request",
                f"mm_inputs has {len(tiles)} tiles, so the prompt must have as many runs of {length} of "
                f"token {token_id}; it has that token {len(places)} times",
            )
        return tuple(
            Insert(start, length, _digest(tile, request.cache_salt), tile, kind="image")
            for start, tile in zip(starts.tolist(), tiles, strict=True)
        )


def _read_part(part: dict[str, Any], field: str) -> _Part:
    if part["type"] == "image":
        if named := next((key for key in ("url", "path") if part.get(key) is not None), None):
            return _Part(f"{field}.{named}", part[named], False)  # as transformers spells it
        return _Part(f"{field}.image", part.get("image"), False)
    given = part.get("image_url")
    given = given if isinstance(given, dict) else {"url": given}
    detail = given.get("detail")
    if not isinstance(given.get("url"), str):
        raise RequestError("invalid_request", f'{field}.image_url must be {{"url": a data URL}}')
    if not (detail is None or (isinstance(detail, str) and detail in ("auto", "low", "high"))):
        raise RequestError("invalid_request", f"{field}.image_url.detail must be auto, low or high")
    return _Part(f"{field}.image_url.url", given["url"], detail == "low")


def _match(items: list[Item], parts: int) -> tuple[list[Grid], list[np.ndarray]]:
    if any(item.grids is None and len(item.tiles) > 1 for item in items):
        raise RequestError(
            "invalid_request", "with messages, mm_inputs must give rows and cols for images of several tiles"
        )
    grids = [grid for item in items for grid in item.grids or [Grid(0, 0)]]
    if len(grids) != parts:
        raise RequestError(
            "invalid_request", f"mm_inputs has {len(grids)} images, but messages has {parts} image parts"
        )
    return grids, [tile for item in items for tile in item.tiles]


def _digest(tile: np.ndarray, salt: str | None) -> bytes:
    """With the salt, or the time that a request takes would tell what images others had sent."""
    digest = hashlib.sha256(ascii((salt or "", tile.dtype.str)).encode())
    digest.update(tile.data)
    return digest.digest()
