"""Builds the prompt of a model that reads images: its tokens, and a placeholder for each tile."""

import hashlib
import pkgutil
import re
import secrets
from functools import partial
from typing import Any

import numpy as np

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.vision.families import FAMILIES, NO_IMAGES
from tailrace_engine.checkpoint.vision.settings import VisionSettings
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.chat.conventions import chat_template, reads_content, reads_tools
from tailrace_engine.frontend.chat.messages import has_images, refuse_image, text_part
from tailrace_engine.frontend.chat.template import ChatPrompt
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.input_processor import PromptProcessor, TokenizedPrompt, check_fits
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo, Placeholder
from tailrace_engine.multimodal.images.image_processor import ImageProcessor, Media, Tile
from tailrace_engine.multimodal.images.parts import Kind, Part, open_parts, read_part

_TURNED_OFF = f"{NO_IMAGES}, because it is served with --language-model-only"


class ImagePromptProcessor(PromptProcessor):
    def __init__(
        self, checkpoint: Checkpoint, settings: VisionSettings, config: EngineConfig, tokenizer: Tokenizer
    ) -> None:
        super().__init__(tokenizer)
        self._config, self._serves_text_alone = config, not settings.text_module
        family = pkgutil.resolve_name(f"{__package__}.{FAMILIES[settings.model_type].processor}")
        self._processor: ImageProcessor = family(settings, config)
        self._tokenizer_faults: dict[Kind, str] = {
            kind: f"{name} is not token {token_id}, as config.json says"
            for kind, (name, token_id) in self._processor.tokens.items()
            if tokenizer.encode(name, "messages", add_special_tokens=False) != [token_id]
        }
        if self._tokenizer_faults and not self._serves_text_alone:
            raise TailraceError(self._tokenizer_faults["image"])
        if template := checkpoint.read_json("chat_template.json").get("chat_template"):
            # The processor's template takes precedence, but of Qwen2.5-VL's only the tokenizer's has tools.
            own = tokenizer.pretrained.chat_template
            is_for_tools = self._serves_text_alone and isinstance(own, str) and reads_tools(own)
            both = is_for_tools and not reads_tools(template)
            tokenizer.pretrained.chat_template = {"default": template, "tool_use": own} if both else template

    def process(self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool) -> TokenizedPrompt:
        has_mm_inputs, is_chat = request.mm_inputs is not None, request.messages is not None
        if has_mm_inputs and self._config.language_model_only:
            raise unsupported(f"mm_inputs is not served: {_TURNED_OFF}")
        if has_mm_inputs and not is_chat and request.prompt_token_ids is None:
            raise invalid("mm_inputs goes with messages or prompt_token_ids")
        if request.mm_processor_kwargs and (has_mm_inputs or not is_chat):
            raise invalid("mm_processor_kwargs goes with images in messages, and not with mm_inputs")
        token_ids, placeholders = super().process(request, info, arrival_ms, verbatim)
        if has_mm_inputs and not is_chat:  # The producer's processor has put the image tokens in the prompt.
            media = self._processor.read_mm_inputs(request.mm_inputs or {}, None, info)
            placeholders = self._placeholders(media, token_ids, request)
        return token_ids, placeholders

    def _process_chat(
        self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool
    ) -> TokenizedPrompt:
        template, has_media = chat_template(self.tokenizer, request.tools), has_images(request)
        reads = partial(reads_content, self.tokenizer, template)
        if self._serves_text_alone and not has_media and request.mm_inputs is None and reads(as_parts=False):
            # The template gets text in the same form as it does for a checkpoint without a tower.
            self._read_media([], request, info, 0)  # This checks `mm_processor_kwargs`.
            return super()._process_chat(request, info, arrival_ms, verbatim)
        takes_parts = reads(as_parts=True) or not reads(as_parts=False)
        # A random mark follows each part. It tells the template's image tokens from any in the user's own
        # text, and its number finds the part again if messages are reordered.
        mark, parts = f"m{secrets.token_hex(16)}", list[Part]()

        def for_template(part: dict[str, Any], field: str) -> list[dict[str, str]]:
            parts.append(self._read_part(part, field))
            own_mark = text_part(f"{mark}n{len(parts) - 1}x")
            return [{"type": parts[-1].kind}, own_mark] if takes_parts else [own_mark]

        chat = ChatPrompt(
            self.tokenizer, request, arrival_ms, for_template, takes_parts=takes_parts, verbatim=verbatim
        )
        marks = re.compile(f"{mark}n([0-9]+)x")
        self._check_text_fits(marks.sub("", chat.text()), "messages", info)
        pieces = marks.split(chat.escaped_text())
        order = list(map(int, pieces[1::2]))
        if sorted(order) != list(range(len(parts))):
            raise unsupported("this model's chat template has no place for one of the images")
        texts = self._between_slots(pieces[::2], [parts[number] for number in order], takes_parts)

        # A placeholder token's name that is still whole is the user's text, so it is encoded in two halves.
        cut = secrets.token_hex(16)
        for name, _ in self._processor.tokens.values():
            texts = [text.replace(name, name[0] + cut + name[1:]) for text in texts]

        def encode(text: str) -> list[int]:
            return [token for piece in text.split(cut) for token in chat.encode(piece)]

        media = self._read_media(parts, request, info, len(encode("".join(texts))) if parts else 0)
        media = [media[number] for number in order]
        # The text around an image may join its neighbours in one token, so all is encoded together.
        token_ids = encode(
            texts[0] + "".join(m.text + text for m, text in zip(media, texts[1:], strict=True))
        )
        return token_ids, self._placeholders(media, token_ids, request)

    def _read_part(self, given: dict[str, Any], field: str) -> Part:
        if self._config.language_model_only:
            refuse_image(_TURNED_OFF, given, field)
        part = read_part(given, field)
        if part.kind not in self._processor.tokens:
            raise unsupported(f"{field}: this model reads no video, so send its frames as images")
        if fault := self._tokenizer_faults.get(part.kind):
            raise unsupported(f"{field}: this model reads no {part.kind}s, because {fault}")
        return part

    def _between_slots(self, pieces: list[str], parts: list[Part], are_written: bool) -> list[str]:
        """The prompt's texts without what the template wrote for the parts, each near the end of a piece."""
        texts, rest = [], ""
        for piece, part in zip(pieces, parts, strict=False):
            slots = self._processor.slots[part.kind]
            if not are_written:  # The template knows only text.
                piece += slots[-1].join(self._processor.slot_borders)
            if not (slot := next((slot for slot in slots if slot in piece), None)):
                raise unsupported(f"{part.field}: this model's chat template has no place for it there")
            before, _, after = piece.rpartition(slot)
            texts.append(rest + before)
            rest = after
        return [*texts, rest + pieces[-1]]

    def _read_media(
        self, parts: list[Part], request: Request, info: CoreInfo, text_tokens: int
    ) -> list[Media]:
        processor = self._processor
        if len(parts) > self._config.max_images:
            raise too_large(f"messages has {len(parts)} images; the limit is {self._config.max_images}")
        for part in parts:
            if part.source is None and request.mm_inputs is None:
                raise invalid(f"{part.field} is missing, and so is mm_inputs")
            if part.source is not None and request.mm_inputs is not None:
                raise invalid(f'with mm_inputs, send {{"type": "{part.kind}"}} and no {part.field}')
        if request.mm_inputs is not None:
            return _match(processor.read_mm_inputs(request.mm_inputs, parts, info), parts)

        frames = open_parts(parts, self._config)
        plans = processor.plan(parts, frames, request.mm_processor_kwargs or {}, info)
        advice = (
            f": its images make {sum(plan.tiles for plan in plans)} {processor.tile_name}, and "
            f"mm_processor_kwargs.{processor.size_option} can lower their tokens"
        )
        check_fits(text_tokens + sum(plan.tiles * plan.tile_tokens for plan in plans), info, advice=advice)
        return [plan.process() for plan in plans]

    def _placeholders(
        self, media: list[Media], token_ids: list[int], request: Request
    ) -> tuple[Placeholder, ...]:
        placeholders, processor = [], self._processor
        for kind, (_, token_id) in processor.tokens.items():
            tiles = [tile for each in media if each.kind == kind for tile in each.tiles]
            places = np.flatnonzero(np.array(token_ids) == token_id).tolist()
            if (starts := _starts(tiles, places)) is None:
                lengths = ", ".join(map(str, dict.fromkeys(tile.length for tile in tiles)))
                raise invalid(
                    f"mm_inputs has {len(tiles)} {processor.tile_name}, so the prompt must have as many runs "
                    f"of {excerpt(lengths or '1')} of token {token_id}; it has that token {len(places)} times"
                )
            placeholders += [
                Placeholder(
                    start=start,
                    length=tile.length,
                    digest=_digest(tile, request.cache_salt),
                    content=tile.content,
                    kind="image",
                    encoder_tokens=tile.patches,
                    bidirectional=processor.bidirectional,
                    grid=tile.grid,
                    frame_time=tile.frame_time,
                )
                for start, tile in zip(starts, tiles, strict=True)
            ]
        return tuple(sorted(placeholders, key=lambda each: each.start))


def _starts(tiles: list[Tile], places: list[int]) -> list[int] | None:
    """Where each tile's tokens begin. None unless they are unbroken, and so are those of a timed video."""
    if len(places) != sum(tile.length for tile in tiles):
        return None
    starts, used = [], 0
    for tile in tiles:
        first, last = used - (tile.frame_time is not None), used + tile.length - 1
        if places[last] - places[first] != last - first:
            return None
        starts.append(places[used])
        used += tile.length
    return starts


def _match(media: list[Media], parts: list[Part]) -> list[Media]:
    """The media in the order of the parts that stand for them."""
    by_kind = {kind: [each for each in media if each.kind == kind] for kind in ("image", "video")}
    for kind, given in by_kind.items():
        if len(given) != (count := sum(part.kind == kind for part in parts)):
            raise invalid(f"mm_inputs has {len(given)} {kind}s, but messages has {count} {kind} parts")
    return [by_kind[part.kind].pop(0) for part in parts]


def _digest(tile: Tile, salt: str | None) -> bytes:
    """The digest includes the salt, or a request's timing would reveal which images others had sent."""
    layout = (tile.grid, tile.frame_time, tile.content.shape) if any(tile.grid) else ()
    digest = hashlib.sha256(ascii((salt or "", tile.content.dtype.str, *layout)).encode())
    digest.update(tile.content.data)
    return digest.digest()
