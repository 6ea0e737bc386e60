"""Derives a request's `affinity` from its prompt's prefix, so that it meets a worker's prefix cache."""

from collections.abc import Iterator, Mapping
from functools import partial
from hashlib import blake2b, sha256
from typing import Any, NamedTuple

import msgspec

from tailrace.wire.messages import Request
from tailrace.wire.requests import RequestOrFields, field_of

# The two are about equally long. A cache hit on a shorter prefix saves too little to choose a worker for.
PREFIX_TOKENS, PREFIX_CHARACTERS = 64, 256
_IMAGE_SAMPLES = 1024


class Image(NamedTuple):
    source: Any

    def sample(self) -> object:
        """The image's length and evenly spaced values, so that a large image takes no longer to hash."""
        data = self.source["url"] if isinstance(self.source, Mapping) else self.source
        data = data.reshape(-1) if hasattr(data, "reshape") else data
        values = data[:: len(data) // _IMAGE_SAMPLES + 1]
        return len(data), values.tolist() if hasattr(values, "tolist") else list(values)


def derive_affinity(request: RequestOrFields) -> str | None:
    """None for a short prompt, and for a malformed one, whose fault a worker will name."""
    field = partial(field_of, request)
    if field("audio") is not None or field("mm_inputs") is not None:
        return None  # The cached prefix depends on the media, not only on the tokens.
    prefix: list[int] | str = ""
    try:
        if (token_ids := field("prompt_token_ids")) is not None:
            prefix = [int(token_id) for token_id in token_ids[:PREFIX_TOKENS]]
        else:
            for piece in prompt_pieces(field("prompt"), field("tools"), field("messages")):
                if isinstance(piece, Image):  # An image is many tokens long, so it completes the prefix.
                    return affinity_of(field("cache_salt"), field("lora"), prefix, piece.sample())
                prefix += piece[: PREFIX_CHARACTERS - len(prefix)]
                if len(prefix) == PREFIX_CHARACTERS:
                    break
        if len(prefix) < (PREFIX_CHARACTERS if isinstance(prefix, str) else PREFIX_TOKENS):
            return None
        # Under another salt or adapter the same prefix shares no cache.
        return affinity_of(field("cache_salt"), field("lora"), prefix)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RuntimeError):
        return None


def affinity_of(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def salted(request: Request, tenant: str | None) -> Request:
    """A shared prefix cache would tell one tenant, by `cached_tokens`, what another has asked."""
    if tenant is None:
        return request
    salt = sha256(msgspec.json.encode([tenant, request.cache_salt])).hexdigest()
    return msgspec.structs.replace(request, cache_salt=salt)


def prompt_pieces(prompt: Any, tools: Any, messages: Any) -> Iterator[Any]:
    """The prompt's texts, images and videos' first frames, roughly in the order of a chat template."""
    yield prompt or ""
    yield from map(str, tools or ())
    for message in messages or ():
        yield f"{message['role']}\n"
        content = message.get("content") or ""
        for part in [{"text": content}] if isinstance(content, str) else content:
            image = part.get("image", part.get("image_url", part.get("video_url")))
            frames: Any = part.get("video")
            if hasattr(frames, "__len__") and len(frames):
                image = frames[0]
            yield part.get("text", "") if image is None else Image(image)
