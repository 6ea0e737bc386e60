"""`/v1/completions`."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import Count, Fields, convert
from tailrace.api.generation import MAX_REPEATED_BYTES, ChunkWriter, GenerationCall
from tailrace.api.logprobs import TextOffsets, chosen_bytes, completion_logprobs, decode_utf8_prefix
from tailrace.wire.logprobs import Logprobs
from tailrace.wire.messages import Output, Request, Result, Sampling

_MAX_PROMPTS = 1024
_DEFAULT_MAX_TOKENS = 16


class CompletionCall(GenerationCall):
    """An echo of token ids needs their text, and there is no tokenizer here. Prompt logprobs have the text
    of every token but the first, so an extra request has the model generate each of `first_token_ids`."""

    def _parse_prompts(self, fields: Fields, request: Request) -> list[Request]:
        prompts, sampling = _as_prompt_list(fields.require("prompt", str | list[Any])), self.sampling
        if len(prompts) > 1 and len(prompts) * len(msgspec.json.encode(request)) > MAX_REPEATED_BYTES:
            problem = f"lists so many that the other fields, repeated for each, pass {MAX_REPEATED_BYTES}"
            raise FieldError("prompt", f"{problem} bytes", "too_large")
        sampling.logprobs = fields.take("logprobs", Count)
        if sampling.max_tokens is None:
            sampling.max_tokens, sampling.max_tokens_is_default = _DEFAULT_MAX_TOKENS, True
        self.echo = fields.take("echo", bool, False)
        self.first_token_ids = list(dict.fromkeys(p[0] for p in prompts if self.echo and isinstance(p, list)))
        self._first_token_requests = list(map(_request_to_generate, self.first_token_ids))
        if self.echo and (sampling.logprobs is not None or self.first_token_ids or sampling.max_tokens == 0):
            if self.reports_prompt_logprobs:
                problem = "cannot be used with this echo: use logprobs"
                raise FieldError("prompt_logprobs", problem, "unsupported")
            sampling.prompt_logprobs = sampling.logprobs or 0
        return [
            replace(request, prompt=one) if isinstance(one, str) else replace(request, prompt_token_ids=one)
            for one in prompts
        ]

    @property
    def requests(self) -> list[Request]:
        return [*self._first_token_requests, *self.main_requests]

    def stream_writer(self, call_id: str, created: int) -> ChunkWriter:
        return _CompletionWriter(self, call_id, created)


def _as_prompt_list(given: str | list[Any]) -> list[str | list[int]]:
    prompts: list[str | list[int]]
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


def _request_to_generate(token_id: int) -> Request:
    sampling = Sampling(max_tokens=1, allowed_token_ids=[token_id], logprobs=0, ignore_eos=True)
    return Request(prompt_token_ids=[token_id], sampling=sampling, output="final")


class _Echo(NamedTuple):
    text: str
    first_token: bytes
    logprobs: Logprobs
    # The prompt may end with the start of a character, which the output's text then has whole.
    incomplete: bytes = b""


class _CompletionWriter(ChunkWriter):
    id_prefix = "cmpl"
    chunk_object = response_object = "text_completion"
    content_field = "text"
    repeats_prompt_token_ids = True
    _call: CompletionCall

    def __init__(self, call: CompletionCall, call_id: str, created: int) -> None:
        super().__init__(call, call_id, created)
        self._first_tokens: dict[int, bytes] = {}

    def parts(self, request_index: int, delta: Result) -> list[Json]:
        token_ids = self._call.first_token_ids
        if request_index >= len(token_ids):
            return super().parts(request_index - len(token_ids), delta)
        self._first_tokens[token_ids[request_index]] = chosen_bytes(delta.outputs[0].logprobs or Logprobs())
        return []

    def _new_choice(self, prompt_index: int, index: int) -> "_CompletionChoice":
        echo = self._echo(self._call.main_requests[prompt_index]) if self._call.echo else None
        return _CompletionChoice(index, echo, has_logprobs=self._call.sampling.logprobs is not None)

    def _echo(self, request: Request) -> _Echo:
        logprobs = self._prompt_logprobs
        if not request.prompt_token_ids:
            prompt = request.prompt or ""
            return _Echo(prompt, _first_token(prompt.encode(), chosen_bytes(logprobs)), logprobs)
        first_token = self._first_tokens[request.prompt_token_ids[0]]
        text, incomplete = decode_utf8_prefix(first_token + chosen_bytes(logprobs))
        if self._call.sampling.max_tokens == 0:
            text, incomplete = text + incomplete.decode(errors="replace"), b""
        return _Echo(text, first_token, logprobs, incomplete)


def _first_token(prompt: bytes, later_tokens: bytes) -> bytes:
    """The part of the prompt before its later tokens, which is empty for a BOS that the tokenizer added."""
    if prompt.endswith(later_tokens):
        return prompt[: len(prompt) - len(later_tokens)]
    return prompt[: max(0, prompt.find(later_tokens.partition("\ufffd".encode())[0]))]


class _CompletionChoice:
    def __init__(self, index: int, echo: _Echo | None, has_logprobs: bool) -> None:
        self._index, self._echo, self._has_logprobs = index, echo, has_logprobs
        self._offsets = TextOffsets("", len(echo.text), echo.incomplete) if echo else TextOffsets()

    def part(self, output: Output) -> Json:
        echo, self._echo = self._echo, None
        text = echo.text + output.text if echo else output.text
        logprobs, reason = None, output.finish_reason
        if self._has_logprobs:
            self._offsets.text += text
            logprobs = completion_logprobs(output.logprobs or Logprobs(), self._offsets, None)
            if echo:
                echoed = completion_logprobs(echo.logprobs, TextOffsets(echo.text), echo.first_token)
                logprobs = {name: values + logprobs[name] for name, values in echoed.items()}
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}
