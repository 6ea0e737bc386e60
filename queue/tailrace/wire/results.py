"""Result entries: encode and decode them, drop output that comes twice, and merge deltas."""

import math
import re
import struct
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self
from zlib import crc32

import msgspec
from msgspec.structs import astuple, replace

from tailrace.safe_text import excerpt
from tailrace.wire.codec import (
    AuxBuffers,
    Buffer,
    Fields,
    aux_buffers,
    decoding_errors,
    encode_json,
    msgpack_fields,
    read_ext,
)
from tailrace.wire.errors import RequestError, StreamMismatchError, TailraceError
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, RequestFailedError, Result
from tailrace.wire.parsed import ParsedLengths, ParsedMerger, content_start, cut_parsed
from tailrace.wire.pydantic_support import JSON_LOWEST_LOGPROB

_TENSORS = ("pooled", "token_matrix", "hidden_states", "token_offsets")
_DECODER = msgspec.msgpack.Decoder(Result, ext_hook=read_ext)


def encode_result(result: Result, *, as_json: bool) -> Fields:
    if as_json:
        return {b"json": encode_json(_with_finite_logprobs(result))}
    if not _has_tensors(result):
        try:
            return {b"body": msgspec.msgpack.encode(result)}
        except (TypeError, UnicodeError, OverflowError):
            pass  # The slower encoder takes NumPy numbers, and explains the rest.
    return msgpack_fields(result)


def decode_result(fields: Mapping[bytes, Buffer]) -> Result:
    """Tensors become read-only NumPy arrays."""
    try:
        try:
            result = _DECODER.decode(fields[b"body"])
        except (KeyError, ValueError, RecursionError, msgspec.DecodeError):
            result = _decode_leniently(fields)
        if _has_tensors(result):
            aux = AuxBuffers(aux_buffers(fields), base64_text=b"json" in fields)
            for name in _TENSORS:
                if (tensor := getattr(result, name)) is not None:
                    setattr(result, name, aux.tensor(tensor).to_numpy(copy=False))
    except RequestError as error:
        raise TailraceError(f"a result entry cannot be read: {error.message}") from None
    return result


def _has_tensors(result: Result) -> bool:
    """`token_offsets` comes only with `pooled`."""
    return not (result.pooled is None and result.token_matrix is None and result.hidden_states is None)


def _decode_leniently(fields: Mapping[bytes, Buffer]) -> Result:
    with decoding_errors("JSON" if b"json" in fields else "msgpack"):
        if b"json" in fields:
            plain = msgspec.json.decode(fields[b"json"])
        else:
            plain = msgspec.msgpack.decode(fields.get(b"body", b""), ext_hook=read_ext)
        return msgspec.convert(_without_nils(plain), Result, strict=False)


def _without_nils(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nils(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nils(item) for item in value]
    return value


def _with_finite_logprobs(result: Result) -> Result:
    outputs = [
        replace(
            output,
            logprobs=_finite_logprobs(output.logprobs),
            cumulative_logprob=output.cumulative_logprob and _finite(output.cumulative_logprob),
        )
        for output in result.outputs
    ]
    return replace(result, outputs=outputs, prompt_logprobs=_finite_logprobs(result.prompt_logprobs))


def _finite_logprobs(logprobs: Logprobs | None) -> Logprobs | None:
    return None if logprobs is None else replace(logprobs, logprobs=list(map(_finite, logprobs.logprobs)))


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else JSON_LOWEST_LOGPROB


def _is_parsed(output: Output) -> bool:
    """Whether the output's content is anything but its text."""
    has_own_content = output.content is not None or output.content_offset is not None
    return has_own_content or bool(output.reasoning or output.tool_calls)


class Merger:
    """Joins a request's deltas. In a `with` block, it gives a `RequestFailedError` the output so far."""

    def __init__(self) -> None:
        self._last = Result()
        self._outputs: dict[int, Output] = {}
        self._texts: dict[int, list[str]] = {}
        self._parsed: dict[int, ParsedMerger] = {}
        self._prompt_logprobs: Logprobs | None = None
        self._prompt_token_ids: list[int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, RequestFailedError):
            error.result = self.snapshot()

    def add(self, delta: Result) -> None:
        self._last = delta
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs = delta.prompt_logprobs
        self._prompt_token_ids = delta.prompt_token_ids or self._prompt_token_ids
        for part in delta.outputs:
            if part.index not in self._outputs:
                self._outputs[part.index] = Output(
                    index=part.index, offset=part.offset, text_offset=part.text_offset
                )
                self._texts[part.index] = []
            whole = self._outputs[part.index]
            if part.index not in self._parsed and _is_parsed(part):
                self._parsed[part.index] = ParsedMerger("".join(self._texts[part.index]), whole.text_offset)
            if parsed := self._parsed.get(part.index):
                parsed.add(part)
            self._texts[part.index].append(part.text)
            whole.token_ids += part.token_ids
            if part.logprobs is not None:
                whole.logprobs = whole.logprobs or Logprobs()
                whole.logprobs.extend(part.logprobs)
            if part.cumulative_logprob is not None:
                whole.cumulative_logprob = part.cumulative_logprob
            whole.finish_reason, whole.stop_reason = part.finish_reason, part.stop_reason

    def snapshot(self) -> Result:
        """All output so far, in index order. Later deltas do not change the snapshot."""
        outputs = []
        for index, whole in sorted(self._outputs.items()):
            text = "".join(self._texts[index])
            self._texts[index] = [text]
            logprobs = None if whole.logprobs is None else Logprobs(*map(copy, astuple(whole.logprobs)))
            outputs.append(replace(whole, text=text, token_ids=list(whole.token_ids), logprobs=logprobs))
            if parsed := self._parsed.get(index):
                parsed.add_to(outputs[-1])
        return replace(
            self._last,
            outputs=outputs,
            prompt_logprobs=self._prompt_logprobs,
            prompt_token_ids=self._prompt_token_ids,
        )


_TOKEN_BYTES = 8
# Version, finished, prompt logprobs delivered; then for each output its index, the length and checksum of
# its tokens and of its text, whether it has finished, and any `ParsedLengths`.
_POSITION = re.compile(r"1\.[01]\.[01](_([0-9]{1,15}\.){5}[01]((\.[0-9]{1,15}){4})?)*")


class OffsetGapError(Exception):
    """An entry does not begin where the one read before it ended."""


@dataclass(slots=True)
class _Progress:
    """One output's tokens or text, as bytes. `seen` is behind `delivered` while an overlap is read."""

    delivered: int = 0
    delivered_checksum: int = 0
    seen: int = 0
    seen_checksum: int = 0

    def advance(self, offset: int, data: bytes) -> int | None:
        """How many bytes of `data` were delivered before. None if they differ from what was delivered."""
        if offset == 0:
            self.seen = self.seen_checksum = 0
        repeated = min(len(data), self.delivered - self.seen)
        if repeated:
            self.seen += repeated
            self.seen_checksum = crc32(data[:repeated], self.seen_checksum)
            if self.seen == self.delivered and self.seen_checksum != self.delivered_checksum:
                return None
        if repeated < len(data):
            self.delivered = self.seen = offset + len(data)
            self.delivered_checksum = self.seen_checksum = crc32(data[repeated:], self.seen_checksum)
        return repeated


@dataclass(slots=True)
class _Sample:
    tokens: _Progress = field(default_factory=_Progress)
    text: _Progress = field(default_factory=_Progress)
    finished: bool = False
    parsed: ParsedLengths | None = None  # None while the content has been the text


class Deduplicator:
    """Turns a request's result entries, however often they are read, into each token and character once.

    After a failover the same output may come again, cut into other entries. What was delivered is remembered
    as lengths and checksums, so the overlap is checked in constant memory, and in another process too.
    """

    def __init__(self, request_id: str, position: str | None = None) -> None:
        self.finished = False
        self._request_id = request_id
        self._has_prompt_logprobs = False
        self._samples: dict[int, _Sample] = {}
        if position is not None:
            self._restore(position)

    @property
    def position(self) -> str:
        fields = [f"1.{self.finished:d}.{self._has_prompt_logprobs:d}"]
        for index, sample in self._samples.items():
            parts = (f"{part.delivered}.{part.delivered_checksum}" for part in (sample.tokens, sample.text))
            parsed = "".join(f".{length}" for length in sample.parsed or ())
            fields.append(f"{index}.{'.'.join(parts)}.{sample.finished:d}{parsed}")
        return "_".join(fields)

    def take_new(self, entry: Result) -> Result | None:
        """Cut `entry` down to what is new. Nothing counts as delivered if `OffsetGapError` is raised."""
        for output in entry.outputs:
            sample = self._samples.get(output.index) or self._samples.setdefault(output.index, _Sample())
            if (output.token_ids and output.offset * _TOKEN_BYTES not in (0, sample.tokens.seen)) or (
                output.text and output.text_offset not in (0, sample.text.seen)
            ):
                raise OffsetGapError
        if entry.prompt_token_ids and any(sample.tokens.delivered for sample in self._samples.values()):
            entry.prompt_token_ids = None
        entry.outputs = [output for output in entry.outputs if self._cut_to_new(output)]
        if entry.prompt_logprobs is not None:
            if self._has_prompt_logprobs:
                entry.prompt_logprobs = None
            self._has_prompt_logprobs = True
        self.finished = entry.finished
        has_news = entry.outputs or entry.finished or entry.prompt_logprobs or entry.pooled is not None
        return entry if has_news else None

    def _cut_to_new(self, output: Output) -> bool:
        sample = self._samples[output.index]
        if sample.parsed is None and _is_parsed(output):
            sample.parsed = ParsedLengths(content=sample.text.delivered)
        content = None if sample.parsed is None else (output.answer, content_start(output))
        text = output.text.encode()
        token_end = (output.offset + len(output.token_ids)) * _TOKEN_BYTES
        text_end = output.text_offset + len(text)
        if output.token_ids:
            tokens = struct.pack(f"<{len(output.token_ids)}q", *output.token_ids)
            repeated = sample.tokens.advance(output.offset * _TOKEN_BYTES, tokens)
            if repeated is None:
                raise self._mismatch(output)
            if skipped := repeated // _TOKEN_BYTES:
                output.offset += skipped
                output.token_ids = output.token_ids[skipped:]
                output.logprobs = output.logprobs and output.logprobs[skipped:]
        if text:
            repeated = sample.text.advance(output.text_offset, text)
            if repeated is None:
                raise self._mismatch(output)
            if repeated:
                output.text_offset += repeated
                output.text = text[repeated:].decode()
        if content and sample.parsed:
            sample.parsed = cut_parsed(output, *content, sample.parsed)

        ends_early = output.finish_reason in ("stop", "length") and (
            token_end < sample.tokens.delivered or text_end < sample.text.delivered
        )
        has_content = bool(
            output.token_ids or output.text or output.content or output.reasoning or output.tool_calls
        )
        if ends_early or (sample.finished and has_content):
            raise self._mismatch(output)
        if output.finish_reason is None or sample.finished:
            return has_content
        sample.finished = True
        return True

    def _mismatch(self, output: Output) -> StreamMismatchError:
        return StreamMismatchError(
            f"output {output.index} of request {self._request_id} differs from what was already delivered, "
            "as when Redis lost entries and they were regenerated differently: read it from the start"
        )

    def _restore(self, position: str) -> None:
        if not _POSITION.fullmatch(position):
            raise TailraceError(f"'{excerpt(position)}' is not a position taken from a stream")
        head, *samples = ([int(number) for number in part.split(".")] for part in position.split("_"))
        self.finished, self._has_prompt_logprobs = bool(head[1]), bool(head[2])
        for index, tokens, tokens_checksum, text, text_checksum, finished, *parsed in samples:
            parts = _Progress(tokens, tokens_checksum), _Progress(text, text_checksum)
            self._samples[index] = _Sample(*parts, bool(finished), ParsedLengths(*parsed) if parsed else None)
