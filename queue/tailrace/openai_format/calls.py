"""Read a chat or completions body as the requests that answer it."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from tailrace.messages import Request, Sampling
from tailrace.openai_format.chat_messages import read_messages
from tailrace.openai_format.failures import FieldError
from tailrace.openai_format.fields import Count, Fields, convert
from tailrace.openai_format.sampling import read_sampling
from tailrace.openai_format.tools import ToolUse, read_tools

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
_MAX_PROMPTS = 1024
_MAX_REPEATED_BYTES = 16 * 2**20
_DEFAULT_COMPLETION_TOKENS = 16


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@dataclass(kw_only=True)
class Call:
    """One OpenAI call. Run all of `requests`, and keep their results in that order."""

    model: str
    is_chat: bool
    stream: bool
    include_usage: bool
    durable: bool
    priority: int | None
    choices_per_prompt: int
    reports_prompt_logprobs: bool
    prompts: list[Request] = field(default_factory=list)
    # To echo token IDs takes their text, and prompt logprobs have it for every token but the first.
    # Each of these has the model write one such first token.
    spellings: dict[int, Request] = field(default_factory=dict)
    top_logprobs: int | None = None
    echo: bool = False
    continuous_usage: bool = False
    tool_use: ToolUse | None = None

    @property
    def requests(self) -> list[Request]:
        """One, unless a completions body has a list of prompts or echoes token IDs."""
        return [*self.spellings.values(), *self.prompts]


def read_generation_call(fields: Fields, *, is_chat: bool) -> Call:
    sampling = read_sampling(fields)
    stream_options = fields.take("stream_options", _StreamOptions, _StreamOptions())
    call = Call(
        model=fields.require("model", str),
        is_chat=is_chat,
        stream=fields.take("stream", bool, False),
        include_usage=bool(stream_options.include_usage),
        durable=fields.take("durable", bool, False),
        priority=fields.take("priority", Count),
        choices_per_prompt=sampling.n or sampling.beam_width or 1,
        reports_prompt_logprobs=sampling.prompt_logprobs is not None,
    )
    if call.durable and not call.stream:
        raise FieldError("durable", "needs stream: only a stream can be picked up again")
    request = Request(
        sampling=sampling, output=None if call.stream else "final", cache_salt=fields.take("cache_salt", str)
    )
    if call.stream and stream_options.continuous_usage_stats:
        call.continuous_usage = request.continuous_usage = True
    if is_chat:
        _read_chat(fields, call, request, sampling)
    else:
        _read_completion(fields, call, request, sampling)
    sampling.logprobs = call.top_logprobs
    if call.choices_per_prompt > 1 and (call.echo or call.reports_prompt_logprobs):
        _check_repeated_prompts(call, sampling.prompt_logprobs)
    return call


def _check_repeated_prompts(call: Call, top_logprobs: int | None) -> None:
    """A worker reports a prompt once, and its limits count it once, but every choice has a copy."""
    size = len(msgspec.json.encode([(r.prompt, r.prompt_token_ids, r.messages) for r in call.prompts]))
    copies = (call.choices_per_prompt - 1) * (1 if top_logprobs is None else max(top_logprobs, 0) + 2)
    if size * copies > _MAX_REPEATED_BYTES:
        problem = "is too high to repeat this much prompt, or its logprobs, in every choice: lower it"
        raise FieldError("n", problem, "too_large")


def _read_chat(fields: Fields, call: Call, request: Request, sampling: Sampling) -> None:
    request.messages = read_messages(fields)
    arguments = fields.take("chat_template_kwargs", dict[str, Any], {})
    for name in ("add_generation_prompt", "continue_final_message"):
        if (value := fields.take(name, bool)) is not None:
            arguments = arguments | {name: value}
    request.chat_template_kwargs = arguments or None
    request.mm_processor_kwargs = fields.take("mm_processor_kwargs", dict[str, Any]) or None
    sampling.max_tokens = fields.take("max_completion_tokens", Count, sampling.max_tokens)
    top_logprobs = fields.take("top_logprobs", Count, 0)
    if fields.take("logprobs", bool):
        call.top_logprobs = top_logprobs
    elif top_logprobs:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    call.tool_use = read_tools(fields, request, sampling)
    call.prompts = [request]


def _read_completion(fields: Fields, call: Call, request: Request, sampling: Sampling) -> None:
    prompts = _prompts(fields.require("prompt", str | list[Any]))
    call.top_logprobs = fields.take("logprobs", Count)
    call.echo = fields.take("echo", bool, False)
    if len(prompts) > 1 and len(prompts) * len(msgspec.json.encode(request)) > _MAX_REPEATED_BYTES:
        problem = f"lists so many that the other fields, repeated for each, pass {_MAX_REPEATED_BYTES} bytes"
        raise FieldError("prompt", problem, "too_large")
    if sampling.max_tokens is None:
        sampling.max_tokens = _DEFAULT_COMPLETION_TOKENS
    for prompt in prompts:
        if isinstance(prompt, str):
            call.prompts.append(replace(request, prompt=prompt))
            continue
        call.prompts.append(replace(request, prompt_token_ids=prompt))
        if call.echo:
            first = Sampling(max_tokens=1, allowed_token_ids=prompt[:1], logprobs=0, ignore_eos=True)
            call.spellings[prompt[0]] = Request(prompt_token_ids=prompt[:1], sampling=first, output="final")
    if call.echo and (call.top_logprobs is not None or call.spellings or sampling.max_tokens == 0):
        if call.reports_prompt_logprobs:
            raise FieldError("prompt_logprobs", "cannot be used with this echo: use logprobs", "unsupported")
        sampling.prompt_logprobs = call.top_logprobs or 0


def _prompts(given: str | list[Any]) -> list[str] | list[list[int]]:
    prompts: list[str] | list[list[int]]
    if isinstance(given, str):
        prompts = [given]
    elif given and isinstance(given[0], str | list):
        if len(given) > _MAX_PROMPTS:
            problem = f"lists {len(given)} prompts; the limit is {_MAX_PROMPTS}"
            raise FieldError("prompt", problem, "too_large")
        prompts = convert("prompt", given, list[str] if isinstance(given[0], str) else list[list[Count]])
    else:
        prompts = [convert("prompt", given, list[Count])]
    if [] in prompts:
        raise FieldError("prompt", "has an empty list: give at least one token")
    return prompts
