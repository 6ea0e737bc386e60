"""The target that parses what a model writes, in every format of calls and of reasoning."""

import json
from functools import partial

from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Output
from tailrace.wire.parsed import ParsedLengths
from tailrace.wire.tools import ToolUse
from tailrace_engine.frontend.parsing import answers, reasoning
from tailrace_engine.frontend.parsing.call_formats import FORMATS, HARMONY, read_calls
from tailrace_engine.frontend.parsing.parsed_output import ParsedOutput
from tests.fuzz import samples
from tests.fuzz.mutations import TEXTS, as_json, spoil, spoil_bytes
from tests.support.reply_formats import ARGUMENTS, FAMILIES, MARKS, PROPERTIES

PARAMETERS = [{"properties": PROPERTIES}, samples.SCHEMA, {"additionalProperties": {"$ref": "#"}}]


def _format_of(family):
    """The format that reads the family's calls back."""
    written, use = family.calls([("say", {"key": "a"})]), ToolUse({"say": None})
    for _, form in FORMATS:
        block = written.partition(form.opening)[2].partition(form.closing or "\0")[0]
        if read_calls(form, block, use):
            return form
    return FORMATS[0][1]


class Replies:
    """No reply is an error, so one with no call counts as refused. How the text is cut changes nothing."""

    def __init__(self, folder):
        self._formats = {name: _format_of(family) for name, family in FAMILIES.items()}

    def make(self, generator, number):
        name = generator.choice(list(FAMILIES))
        family, arguments = FAMILIES[name], json.loads(as_json(spoil(generator, [ARGUMENTS])))
        calls = [("say", arguments if isinstance(arguments, dict) else ARGUMENTS), ("stop", {})]
        pieces = [family.thinking % "Hm.", family.answer % "Look: ", family.calls(calls)]
        text = "".join(pieces[generator.randrange(3) :])
        for _ in range(generator.randrange(3)):
            at = generator.randint(0, len(text))
            text = text[:at] + generator.choice(generator.choice([MARKS, TEXTS, pieces])) + text[at:]
        data = text.encode(errors="replace")
        text = (spoil_bytes(generator, data) if generator.random() < 0.4 else data).decode(errors="replace")
        parameters = spoil(generator, PARAMETERS)
        functions = {"say": parameters if isinstance(parameters, dict) else None, "stop": None}
        use = ToolUse(functions, frozenset(generator.choice([[], [], ["say"]])))
        way = generator.choice(["free", "free", "free", "prompted", "either", "lines"])
        return name, way, text, generator.choice([1, 3, 50]), generator.choice([None, None, "", "}"]), use

    def feed(self, case):
        name, way, text, size, cut_by, use = case
        parser, size = self._parser(name, way, use), max(size, len(text) // 500)
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        output = _parsed(parser, [text], cut_by)
        assert output == _parsed(parser, pieces, cut_by)
        if not output.tool_calls:
            raise TailraceError("the reply has no call")
        for call in output.tool_calls:
            assert call.name in use.functions
            assert way == "lines" or call.arguments.startswith("{")  # A line's arguments are the grammar's.

    def _parser(self, name, way, use):
        form = self._formats[name]
        if form is HARMONY:
            return partial(reasoning.harmony_messages, use, reasoning.harmony_body)
        answer = {
            "free": partial(answers.free_answer, form, use),
            "prompted": partial(answers.prompted_answer, use),
            "either": partial(answers.blocks_or_content, form, use),
            "lines": partial(answers.json_lines, use, "parameters"),
        }[way]
        [marks] = [marks for marks in reasoning.REASONING_MARKS if marks.opening in FAMILIES[name].thinking]
        return partial(reasoning.marked_reasoning, marks, False, True, answer)


def _parsed(parser, pieces, cut_by):
    parsed, output = ParsedOutput(parser, {}, {}), Output()
    for piece in pieces:
        parsed.push(0, len(piece), piece)
    parsed.finish(cut_by)
    parsed.add_to(output, ParsedLengths())
    return output
