"""The body of `/v1/responses`."""

from hashlib import sha256
from typing import Any, Literal

import msgspec

from tailrace.api.blocks import BlockCall, chat_tool, unsupported_type
from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields, Metadata, convert
from tailrace.api.image_urls import find_image_urls
from tailrace.api.responses.events import EventWriter
from tailrace.api.responses.items import as_messages, parse_item
from tailrace.api.sampling_params import set_response_format
from tailrace.api.tools import set_tools
from tailrace.wire.messages import ReasoningEffort

# A response's id is `resp_`, the digits of its conversation's first response unless it is that, and its own.
ID_DIGITS = 24
# `max_tool_calls` limits only hosted tools, and the others concern tracing, padding and placement.
_IGNORED = ("client_metadata", "max_tool_calls", "storage_routing", "stream_options")


class _Function(msgspec.Struct, kw_only=True):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Named(msgspec.Struct):
    type: Literal["function"]
    name: str


class _Allowed(msgspec.Struct):
    type: str
    tools: list[_Named]
    mode: Literal["auto", "required"] = "auto"


class _Format(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(msgspec.Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None
    mode: Literal["standard"] | None = None


class ResponsesCall(BlockCall):
    """The request has no messages until `set_input`, since some of them may be in the gateway's storage."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.previous_id: str | None = fields.take("previous_response_id", str) or None
        self.is_stored: bool = fields.take("store", bool, True)
        self.is_background: bool = fields.take("background", bool, False)
        if self.is_background and not self.is_stored:
            raise FieldError("background", "needs store to be true")
        given = fields.take("input", str | list[Json], [])
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        self.input = [
            parse_item(item, f"input[{index}]", self.image_urls) for index, item in enumerate(given)
        ]
        self._instructions: str | None = fields.take("instructions", str)
        sampling = self.sampling
        sampling.max_tokens = fields.take("max_output_tokens", Count, sampling.max_tokens)
        include, top_logprobs = fields.take("include", list[str], []), fields.take("top_logprobs", Count, 0)
        self.packs_reasoning = "reasoning.encrypted_content" in include
        if top_logprobs or "message.output_text.logprobs" in include:
            sampling.logprobs = top_logprobs
        self.request.reasoning_effort = fields.take("reasoning", _Reasoning, _Reasoning()).effort
        self._settings = {
            "instructions": self._instructions,
            "max_output_tokens": sampling.max_tokens,
            "metadata": fields.take("metadata", Metadata, {}),
            "previous_response_id": self.previous_id,
            "reasoning": {"effort": self.request.reasoning_effort, "summary": None},
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_logprobs": top_logprobs,
            "truncation": "disabled",
            "text": {"format": self._parse_format(fields.take("text", _Text, _Text()))},
            **self._parse_tools(fields),
        }
        # With `auto` too, a conversation that does not fit is refused and never cut.
        fields.take("truncation", Literal["auto", "disabled"])
        if fields.take("context_management", list):
            raise FieldError("context_management", "is not supported: leave it out", "unsupported")
        for name in _IGNORED:
            fields.take(name, Any)

    def set_input(self, items: list[Json]) -> None:
        """`items` are the whole conversation, with no references. Their images are copied as they are."""
        system = [{"role": "system", "content": self._instructions}] if self._instructions else []
        if not (messages := system + as_messages(items)):
            raise FieldError("input", "is empty")
        self.request.messages = messages

    def do_without_storage(self) -> None:
        problem = "needs stored responses, which a batch does not have"
        if self.previous_id or self.is_background:
            name = "previous_response_id" if self.previous_id else "background"
            raise FieldError(name, problem, "unsupported")
        if any(item["type"] == "item_reference" for item in self.input):
            raise FieldError("input", f"has an item_reference, which {problem}", "unsupported")
        self.is_stored = False
        self.set_input(self.input)
        # The messages have copies of the items' URLs, in the same order.
        copies = zip(find_image_urls(self.request.messages), self.image_urls, strict=True)
        self.image_urls = [copy._replace(field=given.field) for copy, given in copies]

    def head(self, call_id: str, created: int) -> Json:
        """The fields of the response that are known before it runs."""
        conversation = (self.previous_id or "").removeprefix("resp_")[:ID_DIGITS]
        id = f"resp_{conversation}{sha256(call_id.encode()).hexdigest()[:ID_DIGITS]}"
        kept = {"store": self.is_stored, "background": self.is_background}
        return (
            {"id": id, "object": "response", "created_at": created, "model": self.model}
            | kept
            | self._settings
        )

    def stream_writer(self, call_id: str, created: int) -> EventWriter:
        return EventWriter(self.head(call_id, created), self.packs_reasoning)

    def _parse_format(self, text: _Text) -> Any:
        if text.verbosity not in (None, "medium"):
            raise FieldError("text.verbosity", "is not supported: leave it out", "unsupported")
        wanted = text.format or _Format("text")
        if (wanted.type == "json_schema") != (wanted.schema is not None):
            raise FieldError("text.format", "must have a schema if its type is json_schema, and only then")
        if wanted.schema is not None:
            wanted.name = wanted.name or "response"
        set_response_format(self.sampling, "text.format", wanted.type, wanted.schema, wanted.strict)
        return msgspec.to_builtins(wanted)

    def _parse_tools(self, fields: Fields) -> Json:
        functions = []
        for index, tool in enumerate(fields.take("tools", list[Json], [])):
            if tool.get("type") != "function":
                raise unsupported_type(
                    f"tools[{index}]", tool.get("type"), "function, which you run yourself"
                )
            functions.append(convert(f"tools[{index}]", tool, _Function))
        choice = for_chat = fields.take("tool_choice", str | Json, "auto")
        if isinstance(choice, dict):
            if (kind := choice.get("type")) == "function":
                choice = convert("tool_choice", choice, _Named)
                for_chat = chat_tool(choice.name, None, None, None)
            elif kind == "allowed_tools":
                choice = convert("tool_choice", choice, _Allowed)
                allowed = [chat_tool(tool.name, None, None, None) for tool in choice.tools]
                for_chat = {"type": kind, kind: {"mode": choice.mode, "tools": allowed}}
            else:
                raise unsupported_type("tool_choice", kind, "function or allowed_tools")
        parallel = fields.take("parallel_tool_calls", bool, True)
        tools = [chat_tool(f.name, f.description, f.parameters, f.strict) for f in functions]
        set_tools(self.request, tools, for_chat, parallel)
        shown = {"tools": functions, "tool_choice": choice, "parallel_tool_calls": parallel}
        return {name: msgspec.to_builtins(value) for name, value in shown.items()}
