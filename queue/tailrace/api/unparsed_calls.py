"""Reads the tool calls in the stored output of a durable stream or a batch row that release 0.1.0 sent.

Its requests left the calls in the text. They are cut here into the same pieces as in that release, so a
stream that is picked up again has the events that its client has seen.
"""

import json
import re
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from tailrace.wire.messages import Output, ToolCall
from tailrace.wire.tools import ToolUse

_FORCED_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": ')
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_BETWEEN_LLAMA_CALLS = re.compile(r"[\s;]*")


class ToolCallDelta(NamedTuple):
    """A delta with a name starts a call. One without continues the arguments of the last call."""

    name: str | None
    arguments: str


Piece = str | ToolCallDelta


class UnparsedCalls:
    """Gives one choice's outputs, in order, the content and calls that their text has."""

    def __init__(self, use: ToolUse) -> None:
        self._parser = _ForcedParser() if use.is_forced else _AutoParser(use)
        self._index = -1

    def parse(self, output: Output) -> Output:
        pieces, calls = self._parser.push(output.text, output.finish_reason is not None), []
        for piece in pieces:
            if not isinstance(piece, str):
                self._index += piece.name is not None
                calls.append(ToolCall(index=self._index, name=piece.name or "", arguments=piece.arguments))
        content = "".join(piece for piece in pieces if isinstance(piece, str))
        return replace(output, reasoning="", content=content, tool_calls=calls)


class _ForcedParser:
    """Reads what the grammar of a forced call allows, and passes arguments on as they come."""

    def __init__(self) -> None:
        self._buffer = ""
        self._in_call = False

    def push(self, text: str, is_last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        self._buffer += text
        while self._buffer:
            name = None
            if not self._in_call:
                if not (head := _FORCED_HEAD.match(self._buffer)):
                    break
                name, self._buffer = head[1], self._buffer[head.end() :]
            line, line_break, rest = self._buffer.partition("\n")
            # The line's last brace closes the call, and is no part of the arguments.
            arguments = line.removesuffix("}")
            if name or arguments:
                pieces.append(ToolCallDelta(name, arguments))
            self._in_call = not line_break
            self._buffer = rest if line_break else line[len(arguments) :]
            if self._in_call:
                break
        return pieces


class _AutoParser:
    """Reads Hermes and Qwen's tagged calls anywhere, and Llama 3's bare JSON where it is the whole output.

    A call is held back until it is complete, because a malformed call, or one to no known tool, is content.
    """

    def __init__(self, use: ToolUse) -> None:
        self._use = use
        self._buffer = ""
        self._may_be_llama = True
        self._num_calls = 0
        self._follows_call = False

    def push(self, text: str, is_last: bool) -> list[Piece]:
        self._buffer += text
        if self._may_be_llama:
            start = self._buffer.lstrip()
            untagged = start.removeprefix(_PYTHON_TAG).lstrip()
            if untagged[:1] in ("", "{") or _PYTHON_TAG.startswith(start):
                if not is_last:
                    return []
                if calls := self._bare_calls(untagged):
                    return list(calls if self._use.parallel else calls[:1])
            self._may_be_llama = False
        return self._tagged_pieces(is_last)

    def _tagged_pieces(self, is_last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        while True:
            if self._follows_call:
                self._buffer = self._buffer.lstrip()
                self._follows_call = not self._buffer
            start = self._buffer.find(_OPEN)
            if start < 0 and is_last:
                content = self._buffer
            else:
                content = self._buffer[: _partial_tag_start(self._buffer) if start < 0 else start].rstrip()
            if content:
                pieces.append(content)
                self._buffer = self._buffer[len(content) :]
            if start < 0:
                return pieces
            inside = self._buffer.index(_OPEN) + len(_OPEN)
            call, end = self._tagged_call(inside, is_last)
            if end is None:
                return pieces
            if call is None:
                pieces.append(self._buffer[:end])
            elif self._use.parallel or not self._num_calls:
                pieces.append(call)
                self._num_calls += 1
            self._buffer, self._follows_call = self._buffer[end:], call is not None

    def _tagged_call(self, inside: int, is_last: bool) -> tuple[ToolCallDelta | None, int | None]:
        """The call in the block whose text starts at `inside`, and the block's end. Either may be None."""
        close = self._buffer.find(_CLOSE, inside)
        while close >= 0 and _ends_inside_string(self._buffer[inside:close]):
            close = self._buffer.find(_CLOSE, close + 1)
        if close < 0 and not is_last:
            return None, None
        calls = self._bare_calls(self._buffer[inside : None if close < 0 else close].strip())
        return calls[0] if len(calls) == 1 else None, len(self._buffer) if close < 0 else close + len(_CLOSE)

    def _bare_calls(self, text: str) -> list[ToolCallDelta]:
        """The calls in the text, or none unless all of it is calls to known tools."""
        decoder = json.JSONDecoder(parse_constant=_refuse_constant)
        calls, position = [], 0
        try:
            while position < len(text):
                value, end = decoder.raw_decode(text, position)
                calls.append(self._as_call(value, text[position:end]))
                position = end
                if gap := _BETWEEN_LLAMA_CALLS.match(text, position):
                    position = gap.end()
        except (ValueError, RecursionError):
            return []
        return calls

    def _as_call(self, value: Any, written: str) -> ToolCallDelta:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            raise ValueError("not a call")
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if name not in self._use.functions or not isinstance(arguments, dict):
            raise ValueError("not a call to one of the tools")
        opening = rf'\{{\s*"name"\s*:\s*"{re.escape(name)}"'
        if name in self._use.strict_names and not re.match(opening, written):
            raise ValueError("not in the form that the grammar holds to the schema")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        # A lone surrogate cannot be encoded, so it is written as the escape that it came as.
        return ToolCallDelta(name, text.encode(errors="backslashreplace").decode())


def _partial_tag_start(text: str) -> int:
    start = text.rfind("<", -len(_OPEN))
    return start if start >= 0 and _OPEN.startswith(text[start:]) else len(text)


def _ends_inside_string(json_text: str) -> bool:
    return json_text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
