"""What planning needs to know of a row, read from its body without a tokenizer.

A profile only orders rows. A wrong one, such as that of a malformed body, costs time and changes no answer.
"""

from array import array
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from tailrace.api.endpoints import CHAT_PATH, COMPLETIONS_PATH
from tailrace.batch.inputs.rows import Row
from tailrace.client.affinity import Image, prompt_pieces

# A block of text is about one KV block. Its entry in a key is a CRC-32, as wide as a token ID.
BLOCK_TOKENS, ENTRY_BYTES = 16, 4
_TOKEN_BYTES = 4
_BLOCK_BYTES = BLOCK_TOKENS * _TOKEN_BYTES
_IMAGE_TOKENS = 256
_MAX_KEY_TOKENS = 2**18
_MAX_OUTPUT_TOKENS = 2**31
# For these endpoints, the JSON of the fields that make the prompt stands for its text.
_PROMPT_FIELDS = {
    "/v1/responses": ("tools", "instructions", "input"),
    "/v1/messages": ("tools", "system", "messages"),
}
_GENERATING_URLS = (None, CHAT_PATH, COMPLETIONS_PATH, *_PROMPT_FIELDS)


class Profile(NamedTuple):
    """`key` has an entry for each full block of the prompt, so keys begin alike as far as prompts do."""

    key: bytes
    prompt_tokens: int
    max_tokens: int | None  # None if the row generates, and leaves its limit to the batch or the model.


def profile_of(row: Row, body_bytes: int) -> Profile:
    body = row.body or {}
    pools = body.get("task") not in (None, "generate") or body.get("inputs") or body.get("query")
    if pools or row.url not in _GENERATING_URLS:
        return Profile(b"", body_bytes // _TOKEN_BYTES, 0)
    try:
        fields = _PROMPT_FIELDS.get(row.url or "")
        prompt = msgspec.json.encode(list(map(body.get, fields))) if fields else _prompt_bytes(body)
        sampling = body if row.url else body.get("sampling") or {}
        limit = (
            sampling.get("max_completion_tokens")
            or sampling.get("max_tokens")
            or body.get("max_output_tokens")
        )
        max_tokens = None if limit is None else max(0, min(int(limit), _MAX_OUTPUT_TOKENS))
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
        return Profile(b"", body_bytes // _TOKEN_BYTES, 0)
    # Under another salt or adapter, the same prefix shares no cache.
    seed = crc32(ascii((body.get("cache_salt"), body.get("lora") or body.get("model"))).encode())
    ends = range(_BLOCK_BYTES, min(len(prompt), _MAX_KEY_TOKENS * _TOKEN_BYTES) + 1, _BLOCK_BYTES)
    key = array("I", [crc32(prompt[end - _BLOCK_BYTES : end], seed) for end in ends])
    return Profile(key.tobytes(), len(prompt) // _TOKEN_BYTES, max_tokens)


def common_tokens(key: bytes, other: bytes) -> int:
    """About how many leading tokens two prompts share."""
    length = min(len(key), len(other))
    differing_bits = (int.from_bytes(key[:length]) ^ int.from_bytes(other[:length])).bit_length()
    return (8 * length - differing_bits) // (8 * ENTRY_BYTES) * BLOCK_TOKENS


def _prompt_bytes(body: dict[str, Any]) -> bytes:
    prompt = body.get("prompt") or body.get("prompt_token_ids")
    if isinstance(prompt, list):  # Token IDs, or several prompts, of which the first stands for all.
        prompt = prompt if isinstance(prompt[0], int) else prompt[0]
        if isinstance(prompt, list):
            return array("I", prompt).tobytes()
    pieces = prompt_pieces(prompt, body.get("tools"), body.get("messages"))
    return b"".join([_image_bytes(p) if isinstance(p, Image) else p.encode(errors="replace") for p in pieces])


def _image_bytes(image: Image) -> bytes:
    return crc32(ascii(image.source).encode()).to_bytes(_TOKEN_BYTES) * _IMAGE_TOKENS
