"""Parsers of a whole reply, which take out the reasoning and leave the answer to another parser."""

import re
from typing import NamedTuple

from tailrace.wire.tools import ToolUse
from tailrace_engine.frontend.parsing.answers import (
    Parser,
    Reply,
    Steps,
    copy_until,
    leading_space,
    next_mark,
)
from tailrace_engine.frontend.parsing.call_formats import HARMONY, read_calls
from tailrace_engine.frontend.parsing.scanner import Scanner

_HARMONY_ENDS = "<|end|>", "<|call|>", "<|return|>"
_HARMONY_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")


class ReasoningMarks(NamedTuple):
    opening: str
    closing: str


THINK_TAGS = ReasoningMarks("<think>", "</think>")
HARMONY_ANALYSIS = ReasoningMarks("<|channel|>analysis<|message|>", "<|end|>")
REASONING_MARKS = (
    HARMONY_ANALYSIS,
    ReasoningMarks("<|channel>thought", "<channel|>"),
    ReasoningMarks("[THINK]", "[/THINK]"),
    THINK_TAGS,
)


def marked_reasoning(
    marks: ReasoningMarks, is_open: bool, trims_answer: bool, answer: Parser, scanner: Scanner, reply: Reply
) -> Steps:
    """Reasoning comes first or not at all. If it `is_open`, the prompt has the opening mark."""
    reply.is_thinking = is_open
    space = yield from leading_space(scanner)
    if (yield from next_mark(scanner, marks.opening)) or is_open:
        reply.is_thinking = True
        yield from leading_space(scanner)
        if not (yield from copy_until(scanner, reply.reasoning.write_trimmed, marks.closing)):
            return
        reply.is_thinking = False
        if trims_answer:
            yield from leading_space(scanner)
    else:
        scanner.unread(space)
    yield from answer(scanner, reply)


def harmony_body(scanner: Scanner, reply: Reply) -> Steps:
    yield from copy_until(scanner, reply.content.write, *_HARMONY_ENDS)


def harmony_messages(use: ToolUse | None, answer: Parser, scanner: Scanner, reply: Reply) -> Steps:
    """gpt-oss writes a series of messages, each with a header that names its channel and any recipient."""
    while True:
        pieces: list[str] = []
        has_body = yield from copy_until(scanner, pieces.append, "<|message|>")
        header = "".join(pieces)
        if not has_body:
            if "<|" not in header and HARMONY.opening not in header:  # The model wrote no header at all.
                reply.content.write(header)
            return
        channel = found[1] if (found := _HARMONY_CHANNEL.search(header)) else ""
        reply.is_thinking = channel == "analysis"
        field = reply.reasoning if reply.is_thinking else reply.content
        if field.data:
            field.write_trimmed("\n")
        if channel == "final":
            yield from answer(scanner, reply)
            if scanner.has_ended:
                return
        elif use and HARMONY.opening in header:
            reply.is_thinking, body = False, [header.partition(HARMONY.opening)[2], has_body]
            closing = yield from copy_until(scanner, body.append, *_HARMONY_ENDS)
            is_cut = not closing and scanner.was_cut_before(HARMONY.closing)
            if (calls := read_calls(HARMONY, "".join(body), use)) or is_cut:
                reply.add_calls(calls, use)
            else:
                field.write("".join(body[2:]))
        elif (yield from copy_until(scanner, field.write_trimmed, *_HARMONY_ENDS)):
            reply.is_thinking = False
