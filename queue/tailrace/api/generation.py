"""What chat and completions share: their common fields, and choices as chunks or as one response."""

import sys
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from io import StringIO
from typing import Any, ClassVar, Protocol

import msgspec

from tailrace.api.call import Call, Json, Response, ResponseWriter, StreamWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Fields
from tailrace.api.logprobs import prompt_logprobs_by_id
from tailrace.api.sampling_params import parse_sampling
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, Request, Result, Usage

# A small body may not grow past this by being copied into many requests or choices.
MAX_REPEATED_BYTES = 16 * 2**20
_BLOCK_BYTES = 2**15
_ITEMS_PER_ENCODE = 256
_encode = msgspec.json.Encoder(enc_hook=StringIO.getvalue).encode


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationCall(Call):
    """A subclass adds the prompt to `main_requests`. All of them share the one `sampling`."""

    echo = False

    def __init__(self, fields: Fields) -> None:
        self.sampling = sampling = parse_sampling(fields)
        super().__init__(fields)
        self.is_streamed = fields.take("stream", bool, False)
        self.is_durable = fields.take("durable", bool, False)
        if self.is_durable and not self.is_streamed:
            raise FieldError("durable", "needs stream: only a stream can be picked up again")
        stream_options = fields.take("stream_options", _StreamOptions, _StreamOptions())
        self.include_usage = bool(stream_options.include_usage)
        self.continuous_usage = self.is_streamed and bool(stream_options.continuous_usage_stats)
        self.choices_per_prompt = sampling.n or sampling.beam_width or 1
        # An echo asks the worker for prompt logprobs too, but does not report them in this field.
        self.reports_prompt_logprobs = sampling.prompt_logprobs is not None
        self.returns_token_ids = fields.take("return_token_ids", bool, False)
        request = Request(
            sampling=sampling,
            output=None if self.is_streamed else "final",
            cache_salt=fields.take("cache_salt", str),
            continuous_usage=self.continuous_usage or None,
            return_prompt_token_ids=self.returns_token_ids or None,
        )
        self.main_requests = self._parse_prompts(fields, request)
        repeats_ids = self.returns_token_ids and request.messages is None
        if self.choices_per_prompt > 1 and (self.echo or self.reports_prompt_logprobs or repeats_ids):
            self._check_repeated_prompts()

    @abstractmethod
    def _parse_prompts(self, fields: Fields, request: Request) -> list[Request]:
        """Take the endpoint's own fields, and return `request` completed for each prompt."""

    @abstractmethod
    def stream_writer(self, call_id: str, created: int) -> "ChunkWriter": ...

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        has_logprobs = self.sampling.logprobs is not None or self.echo or self.reports_prompt_logprobs
        return _ChunkAccumulator(self.stream_writer(call_id, created), takes_deltas=has_logprobs)

    def _check_repeated_prompts(self) -> None:
        """A worker reports a prompt once, and its limits count it once, but every choice has a copy."""
        size = len(_encode([(r.prompt, r.prompt_token_ids, r.messages) for r in self.main_requests]))
        top = self.sampling.prompt_logprobs
        copies = (self.choices_per_prompt - 1) * (1 if top is None else max(top, 0) + 2)
        if size * copies > MAX_REPEATED_BYTES:
            problem = "is too high to repeat this much prompt, or its logprobs, in every choice: lower it"
            raise FieldError("n", problem, "too_large")


class Choice(Protocol):
    def part(self, output: Output) -> Json:
        """The choice's entry in a chunk, for its next piece of output."""


class ChunkWriter(StreamWriter):
    """Each chunk has a part of one choice, since many clients read only the first."""

    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    response_object: ClassVar[str]
    content_field: ClassVar[str]
    repeats_prompt_token_ids: ClassVar[bool] = False  # Each choice has them, in place of `prompt_fields`.

    def __init__(self, call: GenerationCall, call_id: str, created: int) -> None:
        self._call, self._call_id = call, call_id
        id = f"{self.id_prefix}-{call_id}"
        self.head = {"id": id, "object": self.chunk_object, "created": created, "model": call.model}
        self._opening_parts: list[Json] = []
        self._no_usage_yet = {"usage": None} if call.include_usage else {}
        self._earlier_usage, self._current_usage = Usage(), Usage()
        # These are of the prompt that is being read. A call may have a thousand, so no other is kept.
        self._prompt_logprobs = Logprobs()
        self._prompt_token_ids: list[int] | None = None
        self._choices: dict[int, Choice] = {}

    @abstractmethod
    def _new_choice(self, prompt_index: int, index: int) -> Choice: ...

    def prompt_fields(self) -> Json:
        """What the first chunk, or the response, has beside its choices."""
        return {}

    def as_response_choice(self, choice: Json) -> Json:
        """A choice's merged parts in the shape of a response that is not streamed."""
        return choice

    def add(self, request_index: int, delta: Result) -> list[Json]:
        is_first = bool(self._opening_parts)
        parts, self._opening_parts = self._opening_parts + self.parts(request_index, delta), []
        usage = {"usage": self.usage()} if self._call.continuous_usage else self._no_usage_yet
        chunks = [{**self.head, "choices": [part], **usage} for part in parts]
        if is_first:
            chunks[0] |= self.prompt_fields()
        return chunks

    def finish(self) -> list[Json]:
        return [{**self.head, "choices": [], "usage": self.usage()}] if self._call.include_usage else []

    def parts(self, prompt_index: int, delta: Result) -> list[Json]:
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs = delta.prompt_logprobs
        self._prompt_token_ids = delta.prompt_token_ids or self._prompt_token_ids
        if delta.usage is not None:
            self._current_usage = delta.usage
        parts = [part for output in delta.outputs if (part := self._part(prompt_index, output))]
        if delta.finished:
            self._earlier_usage, self._current_usage = self._total_usage(), Usage()
            self._prompt_logprobs, self._choices = Logprobs(), {}
        return parts

    def usage(self) -> Json:
        usage = self._total_usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _total_usage(self) -> Usage:
        earlier, current = self._earlier_usage, self._current_usage
        return Usage(
            prompt_tokens=earlier.prompt_tokens + current.prompt_tokens,
            completion_tokens=earlier.completion_tokens + current.completion_tokens,
            cached_tokens=earlier.cached_tokens + current.cached_tokens,
            reasoning_tokens=earlier.reasoning_tokens + current.reasoning_tokens,
        )

    def _part(self, prompt_index: int, output: Output) -> Json | None:
        """None if there is nothing to send, as when the worker holds back what may be a tool call."""
        index = prompt_index * self._call.choices_per_prompt + output.index
        if is_new := index not in self._choices:
            self._choices[index] = self._new_choice(prompt_index, index)
        part = self._choices[index].part(output)
        if self._call.returns_token_ids:
            part["token_ids"] = output.token_ids
            if is_new and self.repeats_prompt_token_ids:
                part["prompt_token_ids"] = self._prompt_token_ids
        if is_new and self._call.reports_prompt_logprobs:
            part["prompt_logprobs"] = prompt_logprobs_by_id(self._prompt_logprobs)
        elif not (
            part[self.content_field] or part["logprobs"] or part["finish_reason"] or part.get("token_ids")
        ):
            return None
        if output.stop_reason is not None:
            part["stop_reason"] = output.stop_reason
        return part


class _ChunkAccumulator(ResponseWriter):
    """Builds a response as a client would, by joining the parts that a stream would have sent."""

    def __init__(self, chunks: ChunkWriter, takes_deltas: bool) -> None:
        self._chunks, self.takes_deltas = chunks, takes_deltas
        self._choices: dict[int, Json] = {}

    def add(self, request_index: int, result: Result) -> None:
        parts = self._chunks.parts(request_index, result)
        if self.takes_deltas:
            for part in parts:
                self._merge(self._choices.setdefault(part["index"], {}), part)
        else:  # A merged result gives each choice as one part.
            self._choices |= {part["index"]: part for part in parts}
            self.num_held_bytes += sum(sys.getsizeof(output.text) for output in result.outputs)

    def finish(self) -> Response:
        return Response(self._body())

    def _body(self) -> Iterator[bytes]:
        chunks = self._chunks
        head = chunks.head | {"object": chunks.response_object} | chunks.prompt_fields()
        yield _encode(head)[:-1] + b',"choices":['
        for position, index in enumerate(sorted(self._choices)):
            yield b"," if position else b""
            choice = chunks.as_response_choice(self._choices.pop(index))
            yield from _json_pieces(choice) if self.takes_deltas else [_encode(choice)]
        yield b'],"usage":%s}' % _encode(chunks.usage())

    def _merge(self, merged: Json, part: Json) -> None:
        """Text and lists are appended, and tool calls are matched by index."""
        for name, value in part.items():
            if name == "tool_calls":
                calls = merged.setdefault(name, [])
                for call in value:
                    if call["index"] == len(calls):
                        calls.append({})
                    self._merge(calls[call["index"]], call)
            elif isinstance(value, dict):
                merged[name] = merged.get(name) or {}
                self._merge(merged[name], value)
            elif isinstance(value, list):
                merged[name] = merged.get(name) or _CompressedList()
                self.num_held_bytes += merged[name].extend(value)
            elif isinstance(value, str):
                merged[name] = merged.get(name) or StringIO()
                merged[name].write(value)
                self.num_held_bytes += sys.getsizeof(value)
            elif value is not None or name not in merged:
                merged[name] = value


class _CompressedList:
    """A list of logprobs, held as compressed JSON. As Python objects each would take hundreds of bytes."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._tail = bytearray()

    def extend(self, items: list[Any]) -> int:
        """Returns the change in the number of bytes held."""
        growth = -len(self._tail)
        for start in range(0, len(items), _ITEMS_PER_ENCODE):
            if self._blocks or self._tail:
                self._tail += b","
            self._tail += _encode(items[start : start + _ITEMS_PER_ENCODE])[1:-1]
            if len(self._tail) >= _BLOCK_BYTES:
                self._blocks.append(zlib.compress(self._tail, 1))
                growth += len(self._blocks[-1])
                self._tail.clear()
        return growth + len(self._tail)

    def json_pieces(self) -> Iterator[bytes]:
        yield b"["
        yield from map(zlib.decompress, self._blocks)
        yield bytes(self._tail) + b"]"


def _json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, _CompressedList):
        yield from value.json_pieces()
    elif isinstance(value, dict) and value:
        for position, (name, item) in enumerate(value.items()):
            yield (b"," if position else b"{") + _encode(name) + b":"
            yield from _json_pieces(item)
        yield b"}"
    else:
        yield _encode(value)
