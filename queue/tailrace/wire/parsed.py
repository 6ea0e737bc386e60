"""The parsed fields of outputs, which are reasoning, content and tool calls: how they are cut and joined."""

from typing import NamedTuple

from msgspec.structs import replace

from tailrace.wire.messages import Output, ToolCall


class ParsedLengths(NamedTuple):
    """The UTF-8 bytes of reasoning and of content, the number of calls, and the last call's bytes."""

    reasoning: int = 0
    content: int = 0
    calls: int = 0
    arguments: int = 0


def set_content(output: Output, content: str, offset: int) -> None:
    """What equals the raw text, or its offset, is left out, so an ordinary answer is stored once."""
    output.content = None if content == output.text else content
    output.content_offset = offset if content and offset != output.text_offset else None


def content_start(output: Output) -> int:
    return output.text_offset if output.content_offset is None else output.content_offset


def cut_parsed(output: Output, content: str, start: int, delivered: ParsedLengths) -> ParsedLengths:
    """Drop what was `delivered` from an output that had `content` at `start`. Returns the new lengths.

    The fields follow from the tokens, so the tokens' checksum covers them too.
    """
    output.reasoning, reasoning_end = _beyond(output.reasoning, output.reasoning_offset, delivered.reasoning)
    output.reasoning_offset = delivered.reasoning if output.reasoning else 0
    content, content_end = _beyond(content, start, delivered.content)
    set_content(output, content, delivered.content)
    calls, num_calls, length = [], delivered.calls, delivered.arguments
    for call in output.tool_calls:
        if call.index >= num_calls:
            calls.append(call)
            num_calls, length = call.index + 1, call.offset + len(call.arguments.encode())
        elif call.index == num_calls - 1:
            rest, end = _beyond(call.arguments, call.offset, length)
            calls += [ToolCall(index=call.index, offset=length, arguments=rest)] if rest else []
            length = end
    output.tool_calls = calls
    return ParsedLengths(reasoning_end, content_end, num_calls, length)


def _beyond(text: str, offset: int, delivered: int) -> tuple[str, int]:
    new = text.encode()[max(delivered - offset, 0) :]
    return new.decode(), delivered + len(new)


class ParsedMerger:
    """Joins one output's parsed fields. Until they first differed from its text, that was `content`."""

    def __init__(self, content: str, offset: int) -> None:
        self._content, self._content_offset = [content], offset if content else None
        self._reasoning: list[str] = []
        self._reasoning_offset = 0
        self._calls: dict[int, tuple[ToolCall, list[str]]] = {}

    def add(self, part: Output) -> None:
        if part.answer:
            self._content.append(part.answer)
            if self._content_offset is None:
                self._content_offset = content_start(part)
        if part.reasoning:
            self._reasoning_offset = self._reasoning_offset if self._reasoning else part.reasoning_offset
            self._reasoning.append(part.reasoning)
        for call in part.tool_calls:
            self._calls.setdefault(call.index, (call, []))[1].append(call.arguments)

    def add_to(self, whole: Output) -> None:
        set_content(whole, _joined(self._content), self._content_offset or 0)
        whole.reasoning, whole.reasoning_offset = _joined(self._reasoning), self._reasoning_offset
        whole.tool_calls = [
            replace(first, arguments=_joined(pieces)) for first, pieces in self._calls.values()
        ]


def _joined(pieces: list[str]) -> str:
    """The pieces are replaced by the whole, so that the next join is quick."""
    pieces[:] = ["".join(pieces)] if pieces else []
    return "".join(pieces)
