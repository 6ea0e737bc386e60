"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any, Literal

import msgspec

from tailrace.api.anthropic.content import Content, Message, as_messages
from tailrace.api.anthropic.events import MessageWriter
from tailrace.api.blocks import BlockCall, chat_tool, unsupported_type
from tailrace.api.call import Json, Response, ResponseWriter, SingleResultWriter
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields, convert
from tailrace.api.sampling_params import set_response_format
from tailrace.api.tools import set_tools
from tailrace.wire.messages import ReasoningEffort, Result, Usage

# These fields concern caching, billing, tracing and placement.
_IGNORED = ("anthropic_beta", "anthropic_version", "cache_control", "diagnostics", "inference_geo", "speed")


class _Tool(msgspec.Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class _OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(msgspec.Struct, forbid_unknown_fields=True):
    effort: ReasoningEffort | None = None
    format: _OutputFormat | None = None


class _ContextManagement(msgspec.Struct):
    edits: list[Json] = []


class MessagesCall(BlockCall):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        request = self.request
        if not (messages := fields.require("messages", list[Message])):
            raise FieldError("messages", "is empty")
        request.messages = as_messages(fields.take("system", Content, ""), messages, self.image_urls)
        self._continue_last_reply(request.messages)
        self.sampling.stop = fields.take("stop_sequences", list[str]) or self.sampling.stop
        request.continuous_usage = self.is_streamed or None  # The first event has the prompt's length.
        config = fields.take("output_config", _OutputConfig, _OutputConfig())
        if wanted := fields.take("output_format", _OutputFormat, config.format):
            set_response_format(self.sampling, "output_config.format", wanted.type, wanted.schema, False)
        thinking = fields.take("thinking", _Thinking, _Thinking("disabled"))
        self._shows_thinking = thinking.display != "omitted"
        request.reasoning_effort = "none" if thinking.type == "disabled" else config.effort or "medium"
        if thinking.type == "enabled" and thinking.budget_tokens is not None:
            request.thinking_token_budget = thinking.budget_tokens
        self._parse_tools(fields)
        # The chat template decides which turns keep their thinking, so an edit of that asks for nothing.
        for edit in fields.take("context_management", _ContextManagement, _ContextManagement()).edits:
            if not str(kind := edit.get("type")).startswith("clear_thinking"):
                raise unsupported_type("context_management.edits", kind, "none but clear_thinking")
        if fields.take("mcp_servers", list):
            raise FieldError("mcp_servers", "is not supported: call the servers yourself", "unsupported")
        for name in _IGNORED:
            fields.take(name, Any)

    def stream_writer(self, call_id: str, created: int) -> MessageWriter:
        return MessageWriter(call_id, self.model, self._shows_thinking)

    def _continue_last_reply(self, messages: list[Json]) -> None:
        """A last message of the assistant is the start of the reply."""
        if (last := messages[-1])["role"] != "assistant" or "tool_calls" in last:
            return
        if last["content"]:
            switches = {"add_generation_prompt": False, "continue_final_message": True}
            self.request.chat_template_kwargs = (self.request.chat_template_kwargs or {}) | switches
        elif len(messages) > 1:
            messages.pop()

    def _parse_tools(self, fields: Fields) -> None:
        tools = []
        for index, given in enumerate(fields.take("tools", list[Json], [])):
            if (kind := given.get("type")) not in (None, "custom"):
                raise unsupported_type(f"tools[{index}]", kind, "a tool with an input_schema of its own")
            tool = convert(f"tools[{index}]", given, _Tool)
            schema = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
            tools.append(chat_tool(tool.name, tool.description, schema, tool.strict))
        choice = fields.take("tool_choice", _ToolChoice, _ToolChoice("auto"))
        for_chat: str | Json = "required" if choice.type == "any" else choice.type
        if choice.type == "tool":
            for_chat = chat_tool(choice.name, None, None, None)
        set_tools(self.request, tools, for_chat, not choice.disable_parallel_tool_use)


class CountTokensCall(MessagesCall):
    """The gateway asks a tokenizer. Only a batch runs the request, for one token, to learn its usage."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.is_streamed, self.request.output, self.sampling.max_tokens = False, "final", 1

    def response_writer(self, call_id: str, created: int) -> ResponseWriter:
        def render(result: Result) -> Response:
            return Response([msgspec.json.encode({"input_tokens": (result.usage or Usage()).prompt_tokens})])

        return SingleResultWriter(render)
