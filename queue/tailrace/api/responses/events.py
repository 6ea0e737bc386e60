"""A response's output items and typed stream events.

A background response's deltas are cut by its text alone. Its events therefore have the same numbers and bytes
however a worker cut the result entries, and can be written again from the stored response.
"""

import re
import time
from collections.abc import Iterator

from tailrace.api.blocks import Block, BlockKind, BlockWriter, pack_reasoning
from tailrace.api.call import Json
from tailrace.api.errors import error_response
from tailrace.api.logprobs import chat_logprobs
from tailrace.api.responses.items import item_id, output_text
from tailrace.api.tools import tool_call_id
from tailrace.wire.messages import Result

_ITEM_TYPES: dict[BlockKind, str] = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_BLOCK_KINDS = {item_type: kind for kind, item_type in _ITEM_TYPES.items()}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
# Clients hold sequence numbers that follow from this pattern, so it is part of the stored format.
_WORD = re.compile(r"[ \t\n]{0,32}[^ \t\n]{0,8}")
_REPLAYED_AT_ONCE = 1024
_BYTES_PER_LOGPROB = 500


def response_of(head: Json, status: str, **fields: object) -> Json:
    empty = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
    return head | {"status": status, "output": []} | empty | fields


class EventWriter(BlockWriter):
    def __init__(self, head: Json, packs_reasoning: bool) -> None:
        super().__init__()
        self._head, self._packs_reasoning = head, packs_reasoning
        self.num_events = self._completed_at = 0
        self.items: list[Json] = []
        self._unsent = self._open_id = ""
        self._new_logprobs: list[Json] = []
        self._block_logprobs: list[Json] = []

    def queued(self) -> list[Json]:
        """The first events of a background response, which wait for no worker."""
        response = response_of(self._head, "queued")
        return [self._event(name, response=response) for name in ("created", "queued")]

    def add(self, request_index: int, delta: Result) -> list[Json]:
        for output in delta.outputs:
            if output.logprobs and (output.answer or not (output.reasoning or output.tool_calls)):
                tokens = chat_logprobs(output.logprobs, self._head["top_logprobs"])["content"]
                for token in (one for chosen in tokens for one in (chosen, *chosen["top_logprobs"])):
                    token["bytes"] = token["bytes"] or []
                    self.num_held_bytes += _BYTES_PER_LOGPROB
                self._new_logprobs += tokens
            elif output.logprobs:  # The tokens that were held back were marks, and no part of the text.
                self._new_logprobs = []
        return super().add(request_index, delta)

    def whole(self) -> Json:
        usage = self._usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        response = response_of(self._head, "completed", output=self.items, usage=counts)
        if self._was_cut_short:
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        self._completed_at = self._completed_at or int(time.time())
        return response | {"completed_at": self._completed_at}

    def finish(self) -> list[Json]:
        return self.end_with(self.whole())

    def end_with(self, response: Json) -> list[Json]:
        """The last events. There is no event for a cancellation, so `incomplete` stands for it."""
        events = self._begin_once() + self._end_block(is_whole=False)
        name = "incomplete" if response["status"] == "cancelled" else response["status"]
        return [*events, self._event(name, response=response)]

    def failed(self, error: Exception) -> Json:
        """The response of a request that has ended with `error`, with its output so far."""
        status, body = error_response(error)
        if body["error"]["code"] == "cancelled":
            return response_of(self._head, "cancelled")
        code = "invalid_prompt" if status == 400 else "server_error"
        items = self.items + ([self._item(self._block, "incomplete")] if self._block else [])
        described = {"code": code, "message": body["error"]["message"]}
        return response_of(self._head, "failed", output=items, error=described)

    def fail(self, body: Json) -> list[Json]:
        """OpenAI's clients raise an event that has `error`.

        A background response goes on after an error of one reader, so there this takes no number of its own.
        """
        number = max(self.num_events - self._head["background"], 0)
        described = {name: body["error"][name] for name in ("code", "message", "param")}
        return [{"type": "error", "sequence_number": number} | described | body]

    def replay(self, items: list[Json]) -> Iterator[list[Json]]:
        """The events that wrote a background response's `items`, a few at a time."""
        yield self._begin_once()
        for item in items:
            kind = _BLOCK_KINDS[item["type"]]
            yield self._start_block(kind, item.get("name", ""))
            part = {"text": item["arguments"]} if kind == "call" else item["content"][0]
            for start in range(0, len(part["text"]), _REPLAYED_AT_ONCE):
                yield self._write(kind, part["text"][start : start + _REPLAYED_AT_ONCE])
            self._block_logprobs = part.get("logprobs", [])
            yield self._end_block(is_whole=item["status"] == "completed")

    def _begin(self) -> list[Json]:
        response = response_of(self._head, "in_progress")
        names = ["in_progress"] if self._head["background"] else ["created", "in_progress"]
        return [self._event(name, response=response) for name in names]

    def _open(self, block: Block) -> list[Json]:
        self._open_id = item_id(_ITEM_TYPES[block.kind], self._head["id"], block.index)
        self._block_logprobs = []
        item = self._item(block, "in_progress")
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._block_event("content_part.added", block, part=self._part(block)))
        return events

    def _grow(self, block: Block, text: str) -> list[Json]:
        logprobs = []
        if block.kind == "text" and self._new_logprobs:
            logprobs, self._new_logprobs = self._new_logprobs, []
            self._block_logprobs += logprobs
        if not self._head["background"]:
            return [self._delta(block, text, logprobs)]
        # The last word may yet grow, so it waits.
        *words, self._unsent = filter(None, _WORD.findall(self._unsent + text))
        return [self._delta(block, word, []) for word in words]

    def _close(self, block: Block, is_whole: bool) -> list[Json]:
        events = [self._delta(block, self._unsent, [])] if self._unsent else []
        self._unsent = ""
        if block.kind == "text" and self._last_output.finish_reason:
            # No more text will carry these, as when a long delta was split and its first piece had all of it.
            self._block_logprobs += self._new_logprobs
            self._new_logprobs = []
        self.items.append(item := self._item(block, "completed" if is_whole else "incomplete"))
        done = f"{_EVENT_NAMES[block.kind]}.done"
        if block.kind == "call":
            events.append(self._block_event(done, block, name=block.name, arguments=item["arguments"]))
        else:
            [part] = item["content"]
            text = {name: part[name] for name in ("text", "logprobs") if name in part}
            events.append(self._block_event(done, block, **text))
            events.append(self._block_event("content_part.done", block, part=part))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._open_id, "type": _ITEM_TYPES[block.kind], "status": status}
        if block.kind == "call":
            call_id = tool_call_id(self._head["id"], 0, block.index)
            return item | {"call_id": call_id, "name": block.name, "arguments": block.data.decode()}
        item["content"] = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "text":
            return item | {"role": "assistant"}
        if self._packs_reasoning and status != "in_progress":
            item["encrypted_content"] = pack_reasoning(block.data.decode())
        return item | {"summary": []}

    def _part(self, block: Block) -> Json:
        if block.kind == "text":
            return output_text(block.data.decode(), self._block_logprobs)
        return {"type": "reasoning_text", "text": block.data.decode()}

    def _delta(self, block: Block, text: str, logprobs: list[Json]) -> Json:
        event = self._block_event(f"{_EVENT_NAMES[block.kind]}.delta", block, delta=text)
        if block.kind == "text":
            event["logprobs"] = logprobs
        return event

    def _block_event(self, event: str, block: Block, /, **fields: object) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=self._open_id, output_index=block.index, **fields)

    def _event(self, event: str, /, **fields: object) -> Json:
        self.num_events += 1
        return {"type": f"response.{event}", "sequence_number": self.num_events - 1, **fields}
