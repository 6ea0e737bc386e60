"""`/v1/chat/completions`."""

from typing import Any

from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields, convert
from tailrace.api.generation import ChunkWriter, GenerationCall
from tailrace.api.image_urls import check_image_source, find_image_urls, is_data_url
from tailrace.api.logprobs import chat_logprobs
from tailrace.api.tools import set_tools, tool_call_id
from tailrace.api.unparsed_calls import UnparsedCalls
from tailrace.safe_text import excerpt
from tailrace.wire.messages import Output, ReasoningEffort, Request, Result, ToolCall
from tailrace.wire.tools import read_tool_use

# A chat template would skip these fields, and the model would answer a conversation with a part missing.
_UNSUPPORTED_MESSAGE_FIELDS = ("audio", "function_call", "images")


class ChatCall(GenerationCall):
    def _parse_prompts(self, fields: Fields, request: Request) -> list[Request]:
        if not (messages := fields.require("messages", list[Json])):
            raise FieldError("messages", "is empty")
        request.messages = [parse_message(one, f"messages[{index}]") for index, one in enumerate(messages)]
        self.image_urls = find_image_urls(request.messages)
        request.chat_template_kwargs = take_template_kwargs(fields)
        request.mm_processor_kwargs = fields.take("mm_processor_kwargs", Json) or None
        self.sampling.max_tokens = fields.take("max_completion_tokens", Count, self.sampling.max_tokens)
        top_logprobs = fields.take("top_logprobs", Count, 0)
        if fields.take("logprobs", bool):
            self.sampling.logprobs = top_logprobs
        elif top_logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        request.reasoning_effort = fields.take("reasoning_effort", ReasoningEffort)
        request.thinking_token_budget = fields.take("thinking_token_budget", Count)
        self.includes_reasoning = fields.take("include_reasoning", bool, True)
        tools, choice = fields.take("tools", list[Json], []), fields.take("tool_choice", str | Json, "auto")
        set_tools(request, tools, choice, fields.take("parallel_tool_calls", bool, True))
        return [request]

    def stream_writer(self, call_id: str, created: int) -> ChunkWriter:
        return _ChatWriter(self, call_id, created)


def take_template_kwargs(fields: Fields) -> Json | None:
    """vLLM takes two of the chat template's arguments as fields of their own."""
    arguments: Json = fields.take("chat_template_kwargs", Json, {})
    for name in ("add_generation_prompt", "continue_final_message"):
        if (value := fields.take(name, bool)) is not None:
            arguments = arguments | {name: value}
    return arguments or None


def parse_message(message: Json, field: str) -> Json:
    """Check a message, and return it in the form that chat templates expect."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise FieldError(f"{field}.role", "must be a string")
    if name := next(filter(message.get, _UNSUPPORTED_MESSAGE_FIELDS), None):
        raise FieldError(f"{field}.{name}", "is not supported: send content and tool_calls", "unsupported")
    may_be_empty = role == "assistant" or message.get("tool_calls")
    if isinstance(content, list):
        _check_content_parts(content, f"{field}.content")
    elif not isinstance(content, str) and not (content is None and may_be_empty):
        raise FieldError(f"{field}.content", "must be a string or a list of parts")
    # Clients send a reply back with its empty fields, and a template may test only whether a key is there.
    given = {name: value for name, value in message.items() if value not in (None, []) or name == "content"}
    return given | {"role": "system" if role == "developer" else role}


def _check_content_parts(parts: list[Any], field: str) -> None:
    for index, part in enumerate(convert(field, parts, list[Json])):
        if (kind := part.get("type", "text")) in ("image_url", "video_url"):
            url = source.get("url") if isinstance(source := part.get(kind), dict) else source
            if kind == "image_url":
                check_image_source(url, f"{field}[{index}].image_url")
            elif not is_data_url(url):
                problem = "must hold the frames, as data:video/jpeg;base64,FRAME,FRAME: a video file is never"
                advice = 'To give each frame by its URL, send {"type": "video", "video": [URL, URL]}'
                raise FieldError(f"{field}[{index}].video_url", f"{problem} opened. {advice}")
        elif kind not in ("text", "refusal", "video"):
            problem = f"has a part of type '{excerpt(str(kind))}': use text, image_url, video or video_url"
            raise FieldError(field, problem, "unsupported")


class _ChatWriter(ChunkWriter):
    id_prefix = "chatcmpl"
    chunk_object = "chat.completion.chunk"
    response_object = "chat.completion"
    content_field = "delta"
    _call: ChatCall

    def __init__(self, call: ChatCall, call_id: str, created: int) -> None:
        super().__init__(call, call_id, created)
        # OpenAI's client needs the choices to begin in order, and counts logprobs twice in a first part.
        delta = {"role": "assistant", "content": None if call.main_requests[0].tools else ""}
        self._opening_parts = [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(call.choices_per_prompt)
        ]
        self._is_parsed = True

    def parts(self, prompt_index: int, delta: Result) -> list[Json]:
        # A request with tools has this field, and so has its result, unless release 0.1.0 sent it.
        self._is_parsed = delta.parallel_tool_calls is not None
        return super().parts(prompt_index, delta)

    def _new_choice(self, prompt_index: int, index: int) -> "_ChatChoice":
        use = None if self._is_parsed else read_tool_use(self._call.main_requests[0])
        return _ChatChoice(self._call, self._call_id, index, UnparsedCalls(use) if use else None)

    def prompt_fields(self) -> Json:
        return {"prompt_token_ids": self._prompt_token_ids} if self._call.returns_token_ids else {}

    def as_response_choice(self, choice: Json) -> Json:
        delta = choice.pop("delta")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in delta else ""
        return choice | {"message": {"role": "assistant", "content": content, "refusal": None} | delta}


class _ChatChoice:
    def __init__(self, call: ChatCall, call_id: str, index: int, unparsed: UnparsedCalls | None) -> None:
        self._unparsed = unparsed
        self._call_id, self._index, self._top_logprobs = call_id, index, call.sampling.logprobs
        self._includes_reasoning, self._has_tool_calls = call.includes_reasoning, False

    def part(self, output: Output) -> Json:
        output = self._unparsed.parse(output) if self._unparsed else output
        reason: str | None = output.finish_reason
        delta: Json = {"content": output.answer} if output.answer else {}
        if output.reasoning and self._includes_reasoning:
            # vLLM's clients read the first name, and DeepSeek's and LiteLLM's the second.
            delta["reasoning"] = delta["reasoning_content"] = output.reasoning
        if output.tool_calls:
            delta["tool_calls"], self._has_tool_calls = list(map(self._tool_call, output.tool_calls)), True
        logprobs = None
        if self._top_logprobs is not None and output.logprobs is not None:
            logprobs = chat_logprobs(output.logprobs, self._top_logprobs)
        if reason == "stop" and self._has_tool_calls and output.stop_reason is None:
            reason = "tool_calls"
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def _tool_call(self, call: ToolCall) -> Json:
        if not call.name:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        id = tool_call_id(self._call_id, self._index, call.index)
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": id, "type": "function", "function": function}
