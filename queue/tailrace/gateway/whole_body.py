"""The body of a chat or completions call that does not stream, built from its deltas as they come.

As Python objects, a response's logprobs would take hundreds of bytes each. They are held as compressed JSON.
"""

import sys
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from tailrace.errors import RequestError
from tailrace.messages import Result
from tailrace.openai_format import Call, ChunkWriter
from tailrace.openai_format.choices import as_whole_message

MAX_HELD_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**15
_ITEMS_AT_ONCE = 256
_encode = msgspec.json.Encoder().encode


class _JsonList:
    """A list that can only be extended, and written as JSON."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = bytearray()

    def extend(self, items: list[Any]) -> int:
        """Returns the change in the bytes that it holds."""
        growth = -len(self._tail)
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            if self._blocks or self._tail:
                self._tail += b","
            self._tail += _encode(items[start : start + _ITEMS_AT_ONCE])[1:-1]
            if len(self._tail) >= _BLOCK_BYTES:
                self._blocks.append(zlib.compress(self._tail, 1))
                growth += len(self._blocks[-1])
                self._tail.clear()
        return growth + len(self._tail)

    def json(self) -> Iterator[bytes]:
        yield b"["
        yield from map(zlib.decompress, self._blocks)
        yield bytes(self._tail) + b"]"


class _Text(list[str]):
    """The stretches of one string."""


class WholeBody:
    def __init__(self, call: Call, request_id: str, created: int) -> None:
        self._is_chat, self._writer = call.is_chat, ChunkWriter(call, request_id, created)
        self._choices: dict[int, dict[str, Any]] = {}
        self._held_bytes = 0

    def add(self, request_number: int, delta: Result) -> None:
        for part in self._writer.choice_parts(request_number, delta):
            self._merge(self._choices.setdefault(part["index"], {}), part)
        if self._held_bytes > MAX_HELD_BYTES:
            raise RequestError(
                "too_large",
                f"the response needs over {MAX_HELD_BYTES} bytes of the gateway's memory: "
                "stream it, or ask for fewer prompts, choices or logprobs",
            )

    def json(self) -> Iterator[bytes]:
        head = self._writer.head | ({"object": "chat.completion"} if self._is_chat else {})
        yield _encode(head)[:-1] + b',"choices":['
        for place, index in enumerate(sorted(self._choices)):
            choice = _joined(self._choices.pop(index))
            if self._is_chat:
                if calls := choice["delta"].get("tool_calls"):
                    choice["delta"]["tool_calls"] = list(calls.values())
                as_whole_message(choice)
            yield b"," if place else b""
            yield from _json(choice)
        yield b'],"usage":%s}' % _encode(self._writer.usage())

    def _merge(self, whole: dict[Any, Any], part: dict[str, Any]) -> None:
        """As a client joins chunks: text and lists are appended, and tool calls are matched by index."""
        for name, value in part.items():
            if name == "tool_calls":
                for call in value:
                    self._merge(whole.setdefault(name, {}).setdefault(call["index"], {}), call)
            elif isinstance(value, dict):
                whole[name] = whole.get(name) or {}
                self._merge(whole[name], value)
            elif isinstance(value, list):
                whole[name] = whole.get(name) or _JsonList()
                self._held_bytes += whole[name].extend(value)
            elif isinstance(value, str):
                whole[name] = whole.get(name) or _Text()
                whole[name].append(value)
                self._held_bytes += sys.getsizeof(value)
            elif value is not None or name not in whole:
                whole[name] = value


def _joined(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _joined(item) for name, item in value.items()}
    return "".join(value) if isinstance(value, _Text) else value


def _json(value: Any) -> Iterator[bytes]:
    if isinstance(value, _JsonList):
        yield from value.json()
    elif isinstance(value, dict) and value:
        for place, (name, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + _encode(name) + b":"
            yield from _json(item)
        yield b"}"
    else:
        yield _encode(value)
