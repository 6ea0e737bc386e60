"""Reasoning, content and calls, from tokens that are given to the frontend with no model."""

import sys
from functools import partial

import msgspec
import pytest

from tailrace import Output, Request, Sampling
from tailrace.wire.parsed import ParsedLengths
from tailrace.wire.results import Deduplicator, Merger, decode_result, encode_result
from tailrace_engine.frontend.parsing.parsed_output import ParsedOutput
from tailrace_engine.frontend.parsing.reply_plan import ReplyPlan
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo, RequestUpdate, StepOutput
from tests.support.checkpoints import EOS
from tests.support.reply_formats import CALLS, FAMILIES, HELLO, TOOLS, as_json, deepseek, fields_of

INFO = CoreInfo("cpu", "none", 1000, 2**20, 1, 1, 16, 64, 0)
STEP = StepOutput([], None, finished_ms=1)
ADD = '{"name": "say", "arguments": {"a": 1}}'
SAID, STOPPED = ("say", {"a": 1}), ("stop", {})


class IdleCore:
    def abort(self, key, index=None):
        pass


def chat(**fields):
    return Request(**{"messages": HELLO, "tools": TOOLS} | fields)


def run(rig, request, token_ids, progress=(), every=1):
    """The entries and the progress that these further tokens give, with a commit after `every` of them."""
    state = rig.frontend.process_inputs(
        request, INFO, seed=0, priority=0, arrival_ms=0, progress=list(progress)
    )
    commits = []
    for count, token_id in enumerate(token_ids, 1):
        state.process_output(RequestUpdate(state.key, 0, token_id), STEP, IdleCore())
        if count % every == 0 or count == len(token_ids):
            commits.append(state.take_output())
    return [entry for entry, _ in commits if entry], [saved for _, saved in commits if saved]


def merged(entries, as_json=False, moves_at=None):
    """As a reader gets them. Before entry `moves_at`, another reader goes on from its position."""
    merger, deduplicator = Merger(), Deduplicator("r")
    for number, entry in enumerate(entries):
        deduplicator = Deduplicator("r", deduplicator.position) if number == moves_at else deduplicator
        if new := deduplicator.take_new(decode_result(encode_result(entry, as_json=as_json))):
            merger.add(new)
    return merger.snapshot()


def reading(speaker, text, name="hermes", **fields):
    rig, encode = speaker(name)
    return fields_of(merged(run(rig, chat(**fields), [*encode(text), EOS])[0]).outputs[0])


def replies(name):
    """Pairs of a text and its fields. The reasoning has a draft of a call, which is no call."""
    family = FAMILIES[name]
    draft = "I could say <" + ("" if name == "gpt_oss" else family.calls(CALLS[1:])) + " but won't."
    thought, answer = family.thinking % draft, 'So 1 < 2,\n [é] "is" <tool true. '
    yield thought + family.calls(CALLS), (draft, "", CALLS)
    yield thought + family.answer % answer, (draft, answer, [])
    if name not in ("llama", "gpt_oss"):
        yield "Well. \n" + family.calls(CALLS[1:]), ("", "Well.", CALLS[1:])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_fields_are_the_same_wherever_the_text_is_cut(speaker, name):
    rig, encode = speaker(name, False)
    plan = ReplyPlan(chat(), encode("a"), Tokenizer(rig.checkpoint), None, None).output_parser()
    new_parser = partial(
        ParsedOutput, plan.args[0], {}, {}
    )  # Every mark may be cut, as if none were a token.
    for text, expected in replies(name):
        for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
            parser = new_parser()
            for piece in pieces:
                parser.push(None, len(piece), piece)
            parser.finish()
            parser.add_to(output := Output(), ParsedLengths())
            assert fields_of(output) == expected


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("marks_are_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_entries_are_the_same_after_a_resume_at_any_token(speaker, name, marks_are_tokens):
    rig, encode = speaker(name, marks_are_tokens)
    text, expected = next(replies(name))
    token_ids = [*encode(text), EOS]
    entries, progress = run(rig, chat(), token_ids)
    whole = merged(entries, as_json=True)
    assert fields_of(whole.outputs[0]) == expected
    assert whole.outputs == run(rig, chat(output="final"), token_ids)[0][-1].outputs
    assert whole.outputs == run(rig, chat(output="cumulative"), token_ids)[0][-1].outputs
    for cut in range(1, len(token_ids)):
        # The next two entries show any fault in what was restored, and every tenth resume runs to the end.
        end = cut + 2 if cut % 10 else len(token_ids)
        later, _ = run(rig, chat(), token_ids[cut:end], progress[:cut])
        assert [(e.outputs, e.usage) for e in later] == [(e.outputs, e.usage) for e in entries[cut:end]]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_output_that_is_generated_again_in_other_pieces_is_delivered_once(speaker, choice):
    rig, encode = speaker("hermes")
    calls = "\n".join(as_json(*call) for call in CALLS)
    text = "<think>Hm é.</think>" + (
        calls if choice == "required" else f"So <b> é\n{FAMILIES['hermes'].calls(CALLS)}"
    )
    token_ids, request = [*encode(text), EOS], chat(tool_choice=choice, return_prompt_token_ids=True)
    first, again = (run(rig, request, token_ids, every=every)[0] for every in (2, 7))
    whole = merged(first)
    assert fields_of(whole.outputs[0]) == ("Hm é.", "So <b> é" * (choice == "auto"), CALLS)
    assert whole.prompt_token_ids == encode("2user: hello</s>assistant:")
    for lost in range(len(first)):
        assert merged(first[:lost] + again, moves_at=lost).outputs == whole.outputs


def test_an_ordinary_answer_is_stored_once(speaker):
    rig, encode = speaker("hermes")
    entries, _ = run(rig, chat(), [*encode("Paris is the capital of France."), EOS])
    for entry in entries:
        [stored] = msgspec.to_builtins(entry)["outputs"]
        assert stored.keys() <= {"text", "token_ids", "offset", "text_offset", "finish_reason"}


@pytest.mark.parametrize(
    ("text", "fields", "content", "calls"),
    [
        (f"<tool_call>{ADD}", {}, "", [SAID]),
        (f"A <tool_call>{ADD}</tool_call>\n", {}, "A", [SAID]),
        ('<|python_tag|>{"name": "say", "parameters": {"a": 1}}', {}, "", [SAID]),
        (f"{ADD}; {as_json(*STOPPED)}", {"parallel_tool_calls": False}, "", [SAID]),
        (ADD, {"tool_choice": "none"}, ADD, []),
        (
            ADD,
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}},
            ADD,
            [],
        ),
        *(
            (text, {}, text, [])
            for text in [
                " 1 < 2, and <tool is no tag\n",
                '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
                '<tool_call>{"name": "say", "arguments": {"a": ',
                '<tool_call>{"name": "say", "arguments": {"a": NaN}}</tool_call> and more',
                '<tool_call>{"name": "say", "arguments": {"a": 1e999}}</tool_call>',
                ' {"name": "Ada", "age": 36}',
                "<tool_call>" + "[" * 3000,
                "The tag <think> starts a thought.",
            ]
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_a_whole_call_to_an_allowed_tool_is_a_call(speaker, text, fields, content, calls):
    assert reading(speaker, text, **fields) == ("", content, calls)


def test_reasoning_that_the_prompt_opened_or_that_never_ends_is_not_content(speaker):
    opened = {"chat_template_kwargs": {"prefill": "<think>\n"}}
    assert reading(speaker, f"<tool_call>{ADD}</tool_call></think>No.", **opened)[1:] == ("No.", [])
    assert reading(speaker, "Hm", **opened) == reading(speaker, "<think>Hm", tools=None) == ("Hm", "", [])
    begun = [*HELLO, {"role": "assistant", "content": "<think>So"}]
    continued = {"messages": begun, "chat_template_kwargs": {"continue_final_message": True}}
    assert reading(speaker, "on</think>No.", **continued) == ("on", "No.", [])


def test_reasoning_is_parsed_where_the_template_has_only_its_opening(speaker):
    template = "{{ messages[0].content }}<think>"
    assert reading(speaker, "Hm.</think>No.", template, tools=None) == ("Hm.", "No.", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_that_a_limit_cuts_short_is_neither_content_nor_a_call(speaker, name):
    rig, encode = speaker(name)
    calls = [("say", {"code": "7", "text": "b"}), STOPPED]
    token_ids, seen = encode(FAMILIES[name].calls(calls)), set()
    # Until a tool is named, bare JSON may be an answer, and so may the start of a mark that has no token.
    first = len(encode({"llama": '{"name": "say"', "deepseek_v4": deepseek("<|DSML| calls>")}.get(name, "a")))
    for limit in range(first, len(token_ids) + 1):
        request = chat(output="final", sampling=Sampling(max_tokens=limit))
        _, content, found = fields_of(run(rig, request, token_ids[:limit])[0][-1].outputs[0])
        assert (content, found) == ("", calls[: len(found)])
        seen.add(len(found))
    assert seen == {0, 1, 2}


def test_only_a_call_is_left_out_at_a_cut(speaker):
    def stopped(text, stop, name="hermes"):
        return reading(speaker, text, name, sampling=Sampling(stop=[stop], skip_special_tokens=False))[1:]

    assert stopped(f"So. <tool_call>{ADD}", "1") == ("So.", [])
    assert stopped("The <tool_call> tag is 1", "1") == ("The <tool_call> tag is ", [])
    assert stopped('{"name": "Ada", "age": 1}', "1") == ('{"name": "Ada", "age": ', [])
    assert stopped("<tool_call>stop</tool_call>", "</tool_call>", "glm") == ("", [STOPPED])


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("name", ["hermes", "mistral", "gemma", "gpt_oss"])
def test_a_mark_that_is_spelled_out_in_place_of_its_token_is_text(speaker, name, skips):
    family, (rig, encode) = FAMILIES[name], speaker(name)
    quote = family.thinking % "x" + family.calls([STOPPED])
    spelled = [token_id for character in quote for token_id in encode(character)]

    def around_quote(form):
        before, _, after = form.partition("%s")
        return encode(before) + spelled + encode(after)

    request = chat(sampling=Sampling(skip_special_tokens=skips, stop=[">!", "]!"]))
    token_ids = [*around_quote(family.thinking), *around_quote(family.answer), EOS]
    assert fields_of(merged(run(rig, request, token_ids)[0]).outputs[0]) == (quote, quote, [])


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{ADD}\n{as_json(*STOPPED)}", "", [SAID, STOPPED]),
        (f"Sure.\n```json\n{{\n  {ADD[1:]}\n```\n", "Sure.", [SAID]),
        (f"<tool_call>[{ADD}]</tool_call>", "", [SAID]),
        (f"Sure.\n{ADD[:-3]}", "Sure.", []),
        *((text, text, []) for text in [f"Like {ADD}.", '{ "name": "Ada"}\n```json\n{"a": 1}\n```\n']),
    ],
)
def test_a_model_with_no_format_calls_in_lines_of_json(speaker, text, content, calls):
    assert reading(speaker, text, "{{ messages[0].content }}") == ("", content, calls)


def test_a_stop_string_ends_the_fields_where_it_ends_the_text(speaker):
    sampling = Sampling(stop=["mx", "end"])
    assert reading(speaker, "<think>Hm</think>The end.", sampling=sampling) == ("Hm", "The ", [])


def test_a_tagged_value_has_the_type_of_its_schema(speaker):
    properties = {"a": {"$ref": "#/$defs/code"}, "b": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
    parameters = {"properties": properties | {"c": {"type": "integer"}}, "$defs": {"code": {"enum": ["1"]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    parameters["properties"]["version"] = {"type": ["string", "integer"]}
    parameters["additionalProperties"] = {"type": "string"}
    arguments = {"a": "1", "b": None, "c": 2, "d": " two\nlines\n", "e": "7", "version": "1.10"}
    text = FAMILIES["qwen3_coder"].calls([("f", arguments)])
    assert reading(speaker, text, "qwen3_coder", tools=tools)[2] == [("f", arguments)]


def test_a_request_that_began_unparsed_goes_on_unparsed(speaker):
    rig, encode = speaker("hermes")
    begun = msgspec.msgpack.encode({"v": 1, "stretches": [[0, encode("<tool_call>{"), 1]]})
    [last], _ = run(rig, chat(output="final"), [*encode(ADD[1:]), EOS], [begun])
    assert fields_of(last.outputs[0]) == ("", ADD, [])


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("", " "),
        ("<think>", "a "),
        ("{", "a"),
        ("A", "\n"),
        ("<tool_call>", '"</tool_call>\\"'),
        ("", "<tool_call></tool_call>"),
    ],
)
def test_the_work_for_a_piece_does_not_grow_with_the_output(speaker, start, repeated):
    """Time cannot be tested, but a parser that reads its text again must keep it, or run more lines."""
    rig, encode = speaker("hermes", False)
    parser = ReplyPlan(chat(), encode("a"), Tokenizer(rig.checkpoint), None, None).output_parser()()
    parser.push(None, len(start), start)

    def calls_made(pieces):
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            for _ in range(pieces):
                parser.push(None, len(repeated), repeated)
        finally:
            sys.setprofile(None)
        return len(events)

    _, early, _, late = map(calls_made, (6, 60, 3000, 60))
    assert late == early
    assert len(parser._scanner._text) < 50
