"""A message's content blocks and stream events."""

import msgspec

from tailrace.api.blocks import Block, BlockWriter, pack_reasoning
from tailrace.api.call import Json
from tailrace.api.fields import decode_json
from tailrace.api.tools import tool_call_id
from tailrace.wire.errors import RequestError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    def __init__(self, call_id: str, model: str, shows_thinking: bool) -> None:
        super().__init__()
        self._head = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": model}
        self._call_id, self._shows_thinking = call_id, shows_thinking
        self._content: list[Json] = []

    def whole(self) -> Json:
        return self._head | {"content": self._content, **self._ending(), "usage": self._counts()}

    def finish(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._counts()}
        return [ending, {"type": "message_stop"}]

    def _begin(self) -> list[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._counts()}
        return [{"type": "message_start", "message": self._head | empty}]

    def _open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._as_json(block)}]

    def _grow(self, block: Block, text: str) -> list[Json]:
        is_hidden = block.kind == "reasoning" and not self._shows_thinking
        return [] if is_hidden else [_delta(block, *_DELTAS[block.kind], text)]

    def _close(self, block: Block, is_whole: bool) -> list[Json]:
        self._content.append(content := self._as_json(block))
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta(block, "signature_delta", "signature", content["signature"]), stop]
        return [stop]

    def _as_json(self, block: Block) -> Json:
        if block.kind == "call":
            id = tool_call_id(self._call_id, 0, block.index).replace("call_", "toolu_")
            return {"type": "tool_use", "id": id, "name": block.name, "input": _arguments(block)}
        text = block.data.decode()
        if block.kind == "text":
            return {"type": "text", "text": text}
        # Clients send back only a block that has a signature. It carries whatever thinking is not shown.
        shown, hidden = (text, "") if self._shows_thinking else ("", text)
        return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden) if text else ""}

    def _ending(self) -> Json:
        stop = self._last_output.stop_reason
        if self._was_cut_short:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        has_calls = any(block["type"] == "tool_use" for block in self._content)
        return {"stop_reason": "tool_use" if has_calls else "end_turn", "stop_sequence": None}

    def _counts(self) -> Json:
        """Anthropic's `input_tokens` leaves out those that were read from the cache."""
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}


def _arguments(block: Block) -> Json:
    """A call that was cut short has no arguments, and the message's `stop_reason` says why."""
    try:
        arguments = decode_json(bytes(block.data))
    except (msgspec.DecodeError, ValueError, RequestError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
