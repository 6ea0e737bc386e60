"""Results as OpenAI's responses, whole or in chunks."""

from collections.abc import Sequence
from typing import Any

from tailrace.logprobs import Logprobs
from tailrace.messages import Output, Result, Usage
from tailrace.openai_format.calls import Call
from tailrace.openai_format.choices import ChatChoice, CompletionChoice, Echo, as_whole_message, opening_parts
from tailrace.openai_format.failures import raise_if_failed
from tailrace.openai_format.logprob_shapes import (
    chosen_bytes,
    first_token_of,
    prompt_logprobs_by_id,
    whole_characters,
)


class ChunkWriter:
    """Takes the deltas of `call.requests`, one request after another. Equal deltas give equal chunks."""

    def __init__(self, call: Call, request_id: str, created: int) -> None:
        self._call, self._request_id = call, request_id
        self.head = {
            "id": f"{'chatcmpl' if call.is_chat else 'cmpl'}-{request_id}",
            "object": "chat.completion.chunk" if call.is_chat else "text_completion",
            "created": created,
            "model": call.model,
        }
        self._no_usage_yet = {"usage": None} if call.include_usage else {}
        self._needs_opening = call.is_chat
        self._usage = Usage()
        self._usage_by_request: dict[int, Usage] = {}
        self._first_tokens: dict[int, bytes] = {}
        self._prompt_logprobs: dict[int, Logprobs] = {}
        self._choices: dict[int, ChatChoice | CompletionChoice] = {}

    def chunks(self, request_number: int, delta: Result) -> list[dict[str, Any]]:
        """One choice in each, since many clients read only the first."""
        parts = self.choice_parts(request_number, delta)
        if self._needs_opening:
            parts, self._needs_opening = opening_parts(self._call) + parts, False
        usage = {"usage": self.usage()} if self._call.continuous_usage else self._no_usage_yet
        return [{**self.head, "choices": [part], **usage} for part in parts]

    def last_chunks(self) -> list[dict[str, Any]]:
        return [{**self.head, "choices": [], "usage": self.usage()}] if self._call.include_usage else []

    def choice_parts(self, request_number: int, delta: Result) -> list[dict[str, Any]]:
        """Raises `RequestError` for the last delta of a request that failed."""
        raise_if_failed(delta)
        call = self._call
        prompt_number = request_number - len(call.spellings)
        if prompt_number < 0:
            spelled = delta.outputs[0].logprobs or Logprobs()
            self._first_tokens[list(call.spellings)[request_number]] = chosen_bytes(spelled)
            return []
        if delta.prompt_logprobs is not None:
            self._prompt_logprobs[prompt_number] = delta.prompt_logprobs
        if delta.usage is not None:
            earlier = self._usage_by_request.get(request_number, Usage())
            self._usage_by_request[request_number] = delta.usage
            self._usage.prompt_tokens += delta.usage.prompt_tokens - earlier.prompt_tokens
            self._usage.completion_tokens += delta.usage.completion_tokens - earlier.completion_tokens
            self._usage.cached_tokens += delta.usage.cached_tokens - earlier.cached_tokens
        parts = [self._part(prompt_number, output) for output in delta.outputs]
        if delta.finished:  # A call may have a thousand prompts, so nothing of one that has ended is kept.
            self._prompt_logprobs.pop(prompt_number, None)
            for index in range(call.choices_per_prompt):
                self._choices.pop(prompt_number * call.choices_per_prompt + index, None)
        return [part for part in parts if part is not None]

    def usage(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    def _part(self, prompt_number: int, output: Output) -> dict[str, Any] | None:
        call = self._call
        index = prompt_number * call.choices_per_prompt + output.index
        is_new = index not in self._choices
        if is_new:
            self._choices[index] = self._new_choice(prompt_number, index)
        part = self._choices[index].part(output)
        if is_new and call.reports_prompt_logprobs:
            nothing: dict[str, Any] = {"delta": {}} if call.is_chat else {"text": ""}
            part = part or {"index": index, **nothing, "logprobs": None, "finish_reason": None}
            logprobs = self._prompt_logprobs.get(prompt_number, Logprobs())
            part["prompt_logprobs"] = prompt_logprobs_by_id(logprobs)
        if part is not None and output.stop_reason is not None:
            part["stop_reason"] = output.stop_reason
        return part

    def _new_choice(self, prompt_number: int, index: int) -> ChatChoice | CompletionChoice:
        if self._call.is_chat:
            return ChatChoice(self._call, index, self._request_id)
        return CompletionChoice(self._call, index, self._echo(prompt_number) if self._call.echo else None)

    def _echo(self, prompt_number: int) -> Echo:
        request = self._call.prompts[prompt_number]
        logprobs = self._prompt_logprobs.get(prompt_number, Logprobs())
        if request.prompt_token_ids:
            first_token = self._first_tokens[request.prompt_token_ids[0]]
            text, partial = whole_characters(first_token + chosen_bytes(logprobs))
            if request.sampling and request.sampling.max_tokens == 0:
                text, partial = text + partial.decode(errors="replace"), b""
            return Echo(text, first_token, logprobs, partial)
        prompt = request.prompt or ""
        return Echo(prompt, first_token_of(prompt, logprobs), logprobs)


def generation_response(
    call: Call, results: Sequence[Result], request_id: str, created: int
) -> dict[str, Any]:
    writer = ChunkWriter(call, request_id, created)
    choices = [part for number, result in enumerate(results) for part in writer.choice_parts(number, result)]
    response = {**writer.head, "choices": choices, "usage": writer.usage()}
    if call.is_chat:
        response["object"] = "chat.completion"
        for choice in choices:
            as_whole_message(choice)
    return response
