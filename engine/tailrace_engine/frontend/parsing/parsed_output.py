"""One sample's reasoning, content and tool calls, which are a function of its tokens."""

from collections import deque
from collections.abc import Collection, Mapping

from tailrace.wire.messages import Output, ToolCall
from tailrace.wire.parsed import ParsedLengths, set_content
from tailrace_engine.frontend.parsing.answers import Parser, Reply
from tailrace_engine.frontend.parsing.scanner import BREAK, Scanner


class ParsedOutput:
    """Parses the sample's text, with the special tokens in `hidden_marks` put back where they were.

    A mark in `token_marks` counts only as its token. Spelled out, as in a quote of a user, it is text.
    """

    def __init__(
        self, parser: Parser, hidden_marks: Mapping[int, str], token_marks: Mapping[int, str]
    ) -> None:
        self.reasoning_tokens = 0
        self._scanner, self._reply, self._hidden_marks = Scanner(), Reply(), hidden_marks
        self._steps = parser(self._scanner, self._reply)
        # Stop strings hold text back, so a mark waits until the characters before it have been released.
        self._waiting_marks: deque[tuple[int, str]] = deque()
        self._num_decoded = self._num_released = self._num_put_back = 0
        self._token_marks, self._spellings = token_marks, _Spellings(token_marks.values())
        self._feed("")

    @property
    def lengths(self) -> ParsedLengths:
        reply = self._reply
        arguments = len(reply.calls[-1][1]) if reply.calls else 0
        return ParsedLengths(len(reply.reasoning.data), len(reply.content.data), len(reply.calls), arguments)

    def push(self, token_id: int | None, num_decoded: int, released: str) -> None:
        """A token decoded to so many characters, and the sample's text grew by `released`.

        `token_id` is None for a stop token that is not shown.
        """
        self._num_decoded += num_decoded
        if token_id is not None and token_id in self._hidden_marks:
            self._waiting_marks.append((self._num_decoded, self._hidden_marks[token_id]))
            self._num_put_back += len(self._hidden_marks[token_id])
        if token_id in self._token_marks:
            self._spellings.token_ends.add(self._num_decoded + self._num_put_back)
        pieces, start = list[str](), 0
        while self._waiting_marks and self._waiting_marks[0][0] <= self._num_released + len(released):
            position, mark = self._waiting_marks.popleft()
            pieces += released[start : position - self._num_released], mark
            start = position - self._num_released
        self._num_released += len(released)
        was_thinking = self._reply.is_thinking
        self._feed("".join(pieces) + released[start:])
        self.reasoning_tokens += was_thinking and self._reply.is_thinking and token_id is not None

    def finish(self, cut_by: str | None = None) -> None:
        """`cut_by` is the stop string that ended the output, or "" if a limit did."""
        if not self._scanner.has_ended:
            self._scanner.cut_by = cut_by
            self._feed("", is_last=True)

    def add_to(self, output: Output, sent: ParsedLengths) -> None:
        """Give `output` what the fields have gained since they had the lengths `sent`."""
        reply = self._reply
        if reasoning := reply.reasoning.data[sent.reasoning :]:
            output.reasoning, output.reasoning_offset = reasoning.decode(), sent.reasoning
        set_content(output, reply.content.data[sent.content :].decode(), sent.content)
        for index in range(max(sent.calls - 1, 0), len(reply.calls)):
            name, arguments = reply.calls[index]
            if index >= sent.calls:
                output.tool_calls.append(ToolCall(index=index, name=name, arguments=arguments.decode()))
            elif rest := arguments[sent.arguments :]:
                output.tool_calls.append(
                    ToolCall(index=index, offset=sent.arguments, arguments=rest.decode())
                )

    def _feed(self, text: str, is_last: bool = False) -> None:
        self._scanner.feed(self._spellings.broken(text, is_last), is_last)
        next(self._steps, None)


class _Spellings:
    """Puts a `BREAK` inside each of `marks` that does not end at one of the positions in `token_ends`."""

    def __init__(self, marks: Collection[str]) -> None:
        self.token_ends: set[int] = set()
        self._marks, self._scanner, self._position = tuple(marks), Scanner(), 0

    def broken(self, text: str, is_last: bool) -> str:
        if not self._marks:
            return text
        self._scanner.feed(text, is_last)
        pieces = []
        while True:
            before, mark = self._scanner.read_until(*self._marks)
            self._position += len(before) + len(mark or "")
            pieces.append(before)
            if mark is None:
                return "".join(pieces)
            pieces.append(mark if self._position in self.token_ends else mark[0] + BREAK + mark[1:])
