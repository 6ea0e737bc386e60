"""Text on the command line: a prompt from an argument or standard input, and a model's output."""

import codecs
import json
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import msgspec
from cyclopts import Parameter

from tailrace.cli.options import Switch
from tailrace.safe_text import for_terminal
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request, Result, Sampling
from tailrace.wire.requests import DEFAULT_LIMITS, decode_request


def _not_an_option(annotation: object, text: str | None) -> None:
    """Allowing `-` would otherwise let a mistyped option pass as the text."""
    if text and re.fullmatch(r"--?[A-Za-z]\S*", text):
        raise ValueError("There is no such option. To send it as text, put it on standard input.")


TEXT_OR_DASH = Parameter(allow_leading_hyphen=True, validator=_not_an_option)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    system: str | None = None
    """A system message to put before the prompt."""
    raw: Switch = False
    """Continue the prompt as it is, with no chat template."""
    max_tokens: int | None = None
    """The most tokens to generate."""
    temperature: float | None = None
    """0 is greedy."""
    seed: int | None = None
    """Makes sampling repeatable."""
    truncate: Switch = False
    """Cut a prompt that is too long for T5 or BART."""

    def request(self, prompt: str | None, body: str | None = None) -> Request:
        request = _read_request(prompt, self.system, self.raw, body)
        sampling = {"max_tokens": self.max_tokens, "temperature": self.temperature, "seed": self.seed}
        sampling["truncate_prompt_tokens"] = -1 if self.truncate else None
        if given := {name: value for name, value in sampling.items() if value is not None}:
            request.sampling = msgspec.structs.replace(request.sampling or Sampling(), **given)
        return request


DEFAULT_PROMPT_OPTIONS = PromptOptions()


def _read_request(prompt: str | None, system: str | None, raw: bool, body: str | None) -> Request:
    if body is not None:
        if prompt is not None or system is not None or raw:
            raise TailraceError("--body is the whole request: leave out the prompt, --system and --raw")
        return decode_request({b"json": _text(body).encode()}, {})
    if prompt is None:
        raise TailraceError("give a prompt, or a whole request with --body")
    if raw:
        if system is not None:
            raise TailraceError("--system needs the chat template, which --raw leaves out")
        return Request(prompt=_text(prompt))
    messages = [] if system is None else [{"role": "system", "content": system}]
    return Request(messages=[*messages, {"role": "user", "content": _text(prompt)}])


def _text(argument: str) -> str:
    """The argument, or for `-` standard input: UTF-8, or UTF-16 with a byte order mark."""
    limit = DEFAULT_LIMITS.max_entry_bytes
    data = sys.stdin.buffer.read(limit + 1) if argument == "-" else os.fsencode(argument)
    if len(data) > limit:
        raise TailraceError(f"the input is larger than the limit of {limit} bytes")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise TailraceError(f"the input is not UTF-8 text at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise TailraceError("the input holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text) if argument == "-" else text


def write(text: str) -> None:
    sys.stdout.buffer.write(for_terminal(text).encode(sys.stdout.encoding, errors="backslashreplace"))
    sys.stdout.buffer.flush()


class Echo:
    """Prints the first output, or pooled rows, as they come. The last line is ended even after an error."""

    def __enter__(self) -> Self:
        self._line_is_open = False
        return self

    def add(self, delta: Result) -> None:
        for line in _pooled_lines(delta):
            write(json.dumps(line) + "\n")
        for output in delta.outputs:
            if output.index == 0 and output.text:
                write(output.text)
                self._line_is_open = not output.text.endswith("\n")

    def __exit__(self, *exception: object) -> None:
        if self._line_is_open:
            write("\n")


def _pooled_lines(result: Result) -> Iterator[object]:
    """A line for each row. That of a classified token also says where it is and which label is best."""
    if result.labels and result.token_counts:
        inputs = (index for index, count in enumerate(result.token_counts) for _ in range(count))
        for token, (index, row) in enumerate(zip(inputs, result.pooled, strict=True)):
            start, end = (-1, -1) if result.token_offsets is None else result.token_offsets[token].tolist()
            place = {} if start < 0 else {"start": start, "end": end}
            yield {"input": index, **place, "label": result.labels[row.argmax()], "scores": row.tolist()}
    elif result.pooled is not None:
        yield from (row.tolist() for row in result.pooled)


def write_json(document: bytes) -> None:
    """Also escape DEL and the C1 controls, which JSON leaves as they are and a terminal may obey."""
    escaped = re.sub("[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", document.decode())
    sys.stdout.buffer.write(escaped.encode() + b"\n")
