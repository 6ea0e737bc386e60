"""One choice of a response, from the stretches of its output. A whole response has a single stretch."""

from hashlib import sha256
from typing import Any, NamedTuple

from tailrace.logprobs import Logprobs
from tailrace.messages import Output
from tailrace.openai_format.calls import Call
from tailrace.openai_format.logprob_shapes import TextOffsets, chat_logprobs, completion_logprobs
from tailrace.openai_format.tool_parsers import AutoCallParser, ForcedCallParser, Piece


class Echo(NamedTuple):
    text: str
    first_token: bytes
    logprobs: Logprobs
    partial: bytes = b""  # The prompt ends inside a character, which the output's text has whole.


class ChatChoice:
    def __init__(self, call: Call, index: int, request_id: str) -> None:
        self._index, self._request_id, self._top_logprobs = index, request_id, call.top_logprobs
        use = call.tool_use
        self._parser = None if use is None else ForcedCallParser() if use.forced else AutoCallParser(use)
        self._calls = 0

    def part(self, output: Output) -> dict[str, Any] | None:
        """None if all of the stretch is held back."""
        reason: str | None = output.finish_reason
        delta: dict[str, Any] = {}
        if self._parser is not None:
            delta = self._content_and_calls(self._parser.push(output.text, reason is not None))
        elif output.text:
            delta["content"] = output.text
        logprobs = None
        if self._top_logprobs is not None and output.logprobs is not None:
            logprobs = chat_logprobs(output.logprobs, self._top_logprobs)
        if not (delta or logprobs or reason):
            return None
        if reason == "stop" and self._calls and output.stop_reason is None:
            reason = "tool_calls"
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _content_and_calls(self, pieces: list[Piece]) -> dict[str, Any]:
        content = ""
        calls: list[dict[str, Any]] = []
        for piece in pieces:
            if isinstance(piece, str):
                content += piece
            elif piece.name is None:
                calls.append({"index": self._calls - 1, "function": {"arguments": piece.arguments}})
            else:
                # Not random, so that a stream that is read again is the same.
                digest = sha256(f"{self._request_id} {self._index} {self._calls}".encode()).hexdigest()
                start = {"index": self._calls, "id": f"call_{digest[:24]}", "type": "function"}
                calls.append(start | {"function": piece._asdict()})
                self._calls += 1
        return {name: value for name, value in (("content", content), ("tool_calls", calls)) if value}


def opening_parts(call: Call) -> list[dict[str, Any]]:
    """OpenAI's client needs the choices to begin in order, and counts logprobs twice in a first part."""
    delta = {"role": "assistant", "content": None if call.tool_use else ""}
    return [
        {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        for index in range(call.choices_per_prompt)
    ]


def as_whole_message(choice: dict[str, Any]) -> None:
    """Turn the only part of a chat choice into the choice of a whole response."""
    message = choice.pop("delta")
    for tool_call in message.get("tool_calls", ()):
        del tool_call["index"]
    content = None if "tool_calls" in message else ""
    choice["message"] = {"role": "assistant", "content": content, "refusal": None} | message


class CompletionChoice:
    def __init__(self, call: Call, index: int, echo: Echo | None) -> None:
        self._index, self._echo, self._has_logprobs = index, echo, call.top_logprobs is not None
        self._offsets = TextOffsets(start=len(echo.text), partial=echo.partial) if echo else TextOffsets()

    def part(self, output: Output) -> dict[str, Any] | None:
        echo, self._echo = self._echo, None
        text = echo.text + output.text if echo else output.text
        logprobs = None
        if self._has_logprobs:
            self._offsets.text += text
            logprobs = completion_logprobs(output.logprobs or Logprobs(), self._offsets, None)
            if echo:
                echoed = completion_logprobs(echo.logprobs, TextOffsets(echo.text), echo.first_token)
                logprobs = {name: values + logprobs[name] for name, values in echoed.items()}
        if not (text or logprobs or output.finish_reason):
            return None
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }
