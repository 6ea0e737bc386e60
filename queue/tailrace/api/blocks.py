"""What the Responses and Messages APIs share: one chat, whose reply is a row of blocks."""

import base64
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from tailrace.api.call import Call, Json, Response, ResponseWriter, StreamWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields
from tailrace.api.sampling_params import parse_sampling
from tailrace.safe_text import excerpt
from tailrace.wire.messages import Output, Request, Result, Usage

BlockKind = Literal["reasoning", "text", "call"]
_PACKED = "tailrace.1."


class BlockCall(Call):
    """A subclass completes `request`. Both APIs take the sampling fields of chat completions too."""

    names_events = True

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.sampling = sampling = parse_sampling(fields)
        for name in ("n", "best_of", "beam_width", "prompt_logprobs"):
            if getattr(sampling, name) not in ((None,) if name == "prompt_logprobs" else (None, 1)):
                raise FieldError(name, "is not supported here: use chat completions", "unsupported")
        self.is_streamed = fields.take("stream", bool, False)
        self.request = Request(
            sampling=sampling,
            output=None if self.is_streamed else "final",
            cache_salt=fields.take("cache_salt", str),
            chat_template_kwargs=fields.take("chat_template_kwargs", Json) or None,
            mm_processor_kwargs=fields.take("mm_processor_kwargs", Json) or None,
            thinking_token_budget=fields.take("thinking_token_budget", Count),
        )
        self.main_requests = [self.request]

    @abstractmethod
    def stream_writer(self, call_id: str, created: int) -> "BlockWriter": ...

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        return _WholeWriter(self.stream_writer(call_id, created), self.sampling.logprobs is not None)


@dataclass(slots=True)
class Block:
    """`data` is the UTF-8 of the reasoning, the text or a call's arguments. Only a call has a name."""

    kind: BlockKind
    index: int
    name: str = ""
    data: bytearray = field(default_factory=bytearray)


class BlockWriter(StreamWriter):
    """One block is open at a time. A subclass gives the events of its start, its growth and its end."""

    num_held_bytes = 0

    def __init__(self) -> None:
        self._block: Block | None = None
        self._num_blocks = 0
        self._has_begun = False
        self._usage, self._last_output = Usage(), Output()

    @abstractmethod
    def _begin(self) -> list[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _close(self, block: Block, is_whole: bool) -> list[Json]: ...

    def add(self, request_index: int, delta: Result) -> list[Json]:
        self._usage = delta.usage or self._usage
        events = self._begin_once()
        for output in delta.outputs:
            self._last_output = output
            events += self._write("reasoning", output.reasoning)
            # The rest of an open call comes before any text that the model wrote after that call.
            rest = [call for call in output.tool_calls[:1] if not call.name]
            for call in rest:
                events += self._write("call", call.arguments)
            events += self._write("text", output.answer)
            for call in output.tool_calls[len(rest) :]:
                events += self._start_block("call", call.name) if call.name else []
                events += self._write("call", call.arguments)
        if delta.finished:
            # Clients read a reply's first text without looking, so a reply with no blocks gets an empty one.
            events += [] if self._num_blocks else self._start_block("text")
            events += self._end_block(is_whole=not self._was_cut_short)
        return events

    @property
    def _was_cut_short(self) -> bool:
        return self._last_output.finish_reason == "length"

    def _begin_once(self) -> list[Json]:
        had_begun, self._has_begun = self._has_begun, True
        return [] if had_begun else self._begin()

    def _write(self, kind: BlockKind, text: str) -> list[Json]:
        if not text:
            return []
        events = [] if self._block and self._block.kind == kind else self._start_block(kind)
        assert self._block
        self._block.data += text.encode()
        return events + self._grow(self._block, text)

    def _start_block(self, kind: BlockKind, name: str = "") -> list[Json]:
        events = self._end_block(is_whole=True)
        self._block = Block(kind, self._num_blocks, name)
        self._num_blocks += 1
        return events + self._open(self._block)

    def _end_block(self, is_whole: bool) -> list[Json]:
        block, self._block = self._block, None
        return self._close(block, is_whole) if block else []


class _WholeWriter(ResponseWriter):
    """The response is what a stream would have added up to."""

    def __init__(self, blocks: BlockWriter, takes_deltas: bool) -> None:
        self._blocks, self.takes_deltas = blocks, takes_deltas

    def add(self, request_index: int, result: Result) -> None:
        self._blocks.add(request_index, result)
        self.num_held_bytes = self._blocks.num_held_bytes

    def whole(self) -> Json:
        return self._blocks.whole()

    def finish(self) -> Response:
        return Response([msgspec.json.encode(self.whole())])


def pack_reasoning(text: str) -> str:
    """The opaque form in which clients carry reasoning back. It hides nothing, since a caller may read it."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str | None, field: str) -> str:
    """What another provider has encrypted cannot be read, and counts as no reasoning."""
    if not packed or not packed.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise FieldError(field, "is damaged: send it back as it came") from None


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def chat_content(parts: list[Json]) -> str | list[Json]:
    """A lone text is a string, which every chat template takes."""
    is_plain = len(parts) <= 1 and all(part["type"] == "text" for part in parts)
    return "".join(part["text"] for part in parts) if is_plain else parts


def chat_tool_call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: v for key, v in function.items() if v is not None}}


def unsupported_type(field: str, kind: Any, supported: str) -> FieldError:
    problem = f"has the type '{excerpt(str(kind))}', which is not supported: use {supported}"
    return FieldError(field, problem, "unsupported")
