"""Decides, for one chat, how its reply is parsed and which grammar holds it."""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from tailrace.wire.messages import Request, Sampling, StructuredOutputs
from tailrace.wire.tools import ToolUse, read_tool_use
from tailrace_engine.frontend.chat.conventions import (
    PROBE_ARGUMENTS,
    PROBE_FUNCTION,
    call_conventions,
    chat_template,
    reads_tools,
)
from tailrace_engine.frontend.errors import invalid, unsupported
from tailrace_engine.frontend.parsing import answers
from tailrace_engine.frontend.parsing.call_formats import (
    FORMATS,
    HARMONY,
    HERMES,
    PYTHON_TAG,
    CallFormat,
    read_calls,
)
from tailrace_engine.frontend.parsing.parsed_output import ParsedOutput
from tailrace_engine.frontend.parsing.reasoning import (
    HARMONY_ANALYSIS,
    REASONING_MARKS,
    THINK_TAGS,
    ReasoningMarks,
    harmony_body,
    harmony_messages,
    marked_reasoning,
)
from tailrace_engine.frontend.parsing.tool_grammars import ToolGrammars, beside_lines, not_starting_with
from tailrace_engine.frontend.structured_outputs.grammar import unmatched_token_ids
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import Grammar, Thinking

_ANY_ANSWER = StructuredOutputs(regex="(?s:.*)")
_PROMPT_TAIL_TOKENS = 32
_START_RULE = re.compile(r"^start:", re.MULTILINE)
_CALL_MARK = re.compile("(tool|function).?call", re.IGNORECASE)
_HARMONY_CHANNEL = "<|start|>assistant<|channel|>"


class ModelFormat(NamedTuple):
    reasoning: ReasoningMarks | None  # None if the model shows no sign of thinking
    calls: CallFormat | None  # None if its template writes calls in a form that no parser here reads
    tags_calls: bool  # False if its calls are bare JSON
    is_prompted: bool  # True if its template knows no tools, so that the prompt's text asks for JSON calls
    arguments_key: str  # what a call in bare JSON has its arguments under
    grammar_tokens: dict[str, int]  # the tokens that a grammar must name by ID
    special_tokens: dict[int, str]


@lru_cache(16)
def model_format(tokenizer: Tokenizer, template: str) -> ModelFormat:
    """The format of calls is the one that reads back a call that the template wrote."""
    names = {token_id: token.content for token_id, token in tokenizer.pretrained.added_tokens_decoder.items()}
    known = " ".join([template, *names.values()])
    # gpt-oss's closing mark ends a turn in other models, and OLMo's template has only the opening.
    signs = ((marks, sign) for marks in REASONING_MARKS for sign in marks if sign != HARMONY_ANALYSIS.closing)
    reasoning = next((marks for marks, sign in signs if sign in known), None)
    calls: CallFormat | None = HERMES
    if written := call_conventions(tokenizer, template).written_call:
        calls = _call_format(written)
    elif (
        reads_tools(template) and HERMES.opening not in known and any(map(_CALL_MARK.search, names.values()))
    ):
        calls = None  # The model has marks for calls, and the template does not show how they are used.
    tags_calls = calls is not None and calls.opening in (written or template)
    grammar_tokens = {names[token_id]: token_id for token_id in unmatched_token_ids(tokenizer)}
    special = {token_id: names[token_id] for token_id in tokenizer.special_token_ids if token_id in names}
    is_prompted = not (written or reads_tools(template))
    key = "parameters" if '"parameters"' in written else "arguments"
    return ModelFormat(reasoning, calls, tags_calls, is_prompted, key, grammar_tokens, special)


def _call_format(written: str) -> CallFormat | None:
    use = ToolUse({PROBE_FUNCTION: None})
    expected = read_calls(HERMES, json.dumps({"name": PROBE_FUNCTION, "arguments": PROBE_ARGUMENTS}), use)
    for sign, form in FORMATS:
        # The template may follow a block that has no closing with the mark that ends the turn.
        block = written.partition(form.opening)[2].partition(form.closing or "<")[0]
        is_own = block.lstrip().startswith("{") == form.is_json
        if sign in written and is_own and read_calls(form, block, use) == expected:
            return form
    before, brace, rest = written.partition("{")
    # A bare call follows the turn's header, and so comes at the start of a line or after a space.
    is_bare = not before.removesuffix(PYTHON_TAG)[-1:].strip() and "tool" not in before.lower()
    return HERMES if is_bare and read_calls(HERMES, brace + rest.partition("<")[0], use) == expected else None


class ReplyPlan:
    """`grammar` comes in as that of the request's `structured_outputs`. `build` makes further ones."""

    def __init__(
        self,
        request: Request,
        prompt_token_ids: list[int],
        tokenizer: Tokenizer,
        grammar: Grammar | None,
        build: Callable[[StructuredOutputs], Grammar],
    ) -> None:
        self._request, self._tokenizer, self._build = request, tokenizer, build
        self._sampling = request.sampling or Sampling()
        self._model = model = model_format(tokenizer, chat_template(tokenizer, request.tools))
        self._marks = marks = model.reasoning or THINK_TAGS
        self._use, self._form = read_tool_use(request), model.calls
        self._is_open, self._may_open = self._thinking_so_far(prompt_token_ids)
        self._budget = budget = request.thinking_token_budget
        if budget is not None and not 0 <= budget < 2**63:
            raise invalid(f"thinking_token_budget must be from 0 to {2**63 - 1}, not {budget}")
        if request.reasoning_effort == "none" and model.reasoning:
            self._budget = 0  # Some templates have no switch.
        self._is_harmony = marks is HARMONY_ANALYSIS and self._may_open

        self.grammar, self._is_free, self._lead = grammar, grammar is None, "final<|message|>"
        constraint = self._sampling.structured_outputs or StructuredOutputs()
        source = constraint.grammar or constraint.regex or ""
        # A caller's grammar that provides for reasoning or calls holds the whole output.
        holds_all = marks.closing in source.replace("\\", "") or bool(constraint.grammar and request.tools)
        conflicts = {
            "thinking_token_budget": budget is not None,
            "reasoning_effort": self._budget is not None and self._is_open,
            "tool_choice": self._use is not None and self._use.is_forced,
        }
        if holds_all and (field := next(filter(conflicts.get, conflicts), None)):
            raise unsupported(f"{field} cannot be used with a grammar that holds the reasoning or the calls")
        self._is_free |= holds_all
        self._answer = self._plan_answer(holds_all)
        may_think = self._is_open or (self._may_open and (model.reasoning or budget is not None))
        self._thinks_apart = bool(may_think and not holds_all and (self.grammar or self._budget is not None))
        if self._thinks_apart:
            self._add_thinking()

    def output_parser(self) -> Callable[[], ParsedOutput] | None:
        """What makes each sample's parser. None if there is nothing to parse."""
        has_marks = self._model.reasoning or self._budget is not None
        if self._sampling.detokenize is False or not (has_marks or self._use):
            return None
        parser = self._answer
        if self._is_harmony:
            parser = partial(harmony_messages, self._use, harmony_body if self._is_free else parser)
        elif self._thinks_apart or self._is_free:
            parser = partial(marked_reasoning, self._marks, self._is_open, self._is_free, parser)
        form = HARMONY if self._is_harmony else self._use and self._form
        marks = " ".join([*self._marks, form.marks if form else ""])
        tokens = {token_id: name for name, token_id in self._model.grammar_tokens.items() if name in marks}
        return partial(ParsedOutput, parser, self._hidden_marks(tokens), tokens)

    def _thinking_so_far(self, prompt_token_ids: list[int]) -> tuple[bool, bool]:
        """Whether the prompt ends inside the reasoning, and whether the model may yet begin it."""
        opening, closing = self._marks
        tail = b"".join(map(self._tokenizer.token_bytes, prompt_token_ids[-_PROMPT_TAIL_TOKENS:])).rstrip()
        if (self._request.chat_template_kwargs or {}).get("continue_final_message"):
            prefill = str((self._request.messages or [{}])[-1].get("content"))
            return prefill.rfind(opening) > prefill.rfind(closing), False
        is_open = tail.endswith(opening.encode())
        return is_open, not is_open and not tail.endswith(closing.encode())

    def _plan_answer(self, holds_all: bool) -> answers.Parser:
        """Returns the answer's parser, and sets its grammar if tools need one."""
        use, form = self._use, self._form
        if use is None:
            return answers.plain_answer
        grammars = ToolGrammars(use, self._model.grammar_tokens)
        if use.is_forced:
            self.grammar, self._is_free = self._build(StructuredOutputs(grammar=grammars.forced())), False
            return partial(answers.json_lines, use, "arguments")
        if not self._is_free:
            if self._request.tool_choice is None:  # The constraint alone says what may be written.
                return answers.plain_answer
            return self._plan_calls_or_format(use, grammars)
        if form is None:
            if self._request.tool_choice is None:
                return answers.plain_answer
            raise unsupported(
                "tool_choice is auto, but this model writes calls in a form that cannot be parsed: "
                "use required, name a function, or give a format for the answer"
            )
        if form is HARMONY:
            if self._is_harmony and not holds_all and (use.strict_names or self._budget is not None):
                self._lead = ""
                self._allow_calls(grammars.blocks_or_answer(form), self._build(_ANY_ANSWER).text)
            return answers.plain_answer
        if self._model.is_prompted and not holds_all:
            self.grammar = self._build(StructuredOutputs(grammar=grammars.json_in_text(use.functions)))
            return partial(answers.prompted_answer, use)
        if use.strict_names and not holds_all:
            self.grammar = self._build(StructuredOutputs(grammar=grammars.strict_auto(form)))
        return partial(answers.free_answer, form, use)

    def _plan_calls_or_format(self, use: ToolUse, grammars: ToolGrammars) -> answers.Parser:
        """No answer in the format may start as a call does, since only calls are held to their schemas."""
        assert self.grammar is not None
        answer, form, key = self.grammar.text, self._form, self._model.arguments_key
        constraint = self._sampling.structured_outputs or StructuredOutputs()
        if form is None or not self._model.tags_calls or (form is HARMONY and not self._is_harmony):
            if constraint.json is None:
                if constraint.regex:
                    answer = not_starting_with(answer, answers.line_heads(use, key))
                self._allow_calls(grammars.lines_or_text(key), answer)
                return partial(answers.json_lines, use, key)
            if one_line := beside_lines(answer, key):
                self._allow_calls(grammars.lines_or_json(key), one_line)
                return partial(answers.json_lines, use, key)
            form = self._form = HERMES
        if constraint.regex and form is not HARMONY:
            answer = not_starting_with(answer, [form.opening])
        self._allow_calls(grammars.blocks_or_answer(form), answer)
        self._lead = ""
        return answers.plain_answer if form is HARMONY else partial(answers.blocks_or_content, form, use)

    def _allow_calls(self, rules: str, answer: str) -> None:
        """Make the grammar `answer` into the rule of that name in `rules`."""
        calls = self._build(StructuredOutputs(grammar=rules))
        self.grammar = replace(calls, text=f"{calls.text}\n{_START_RULE.sub('answer:', answer, 1)}")

    def _add_thinking(self) -> None:
        (opening, closing), tokens = self._marks, self._model.grammar_tokens
        thinking = Thinking(
            opening=b"" if self._is_open else opening.encode(),
            closing=closing.encode(),
            opening_token_ids=self._spelled(opening),
            closing_token_ids=self._spelled(closing),
            opens_with_token=opening.startswith(tuple(tokens)),
            closes_with_token=closing in tokens,
            is_required=self._is_harmony,
            lead_token_ids=self._spelled(_HARMONY_CHANNEL + self._lead) if self._is_harmony else (),
            budget=self._budget,
            holds_answer=self.grammar is not None,
        )
        self.grammar = replace(self.grammar or Grammar('start: "unused"', is_source=False), thinking=thinking)

    def _spelled(self, mark: str) -> tuple[int, ...]:
        """A mark's tokens. Some tokenizers put a space before a text, but not after a line break."""
        for before in ("", "\n"):
            token_ids = self._tokenizer.encode(before + mark, "messages", add_special_tokens=False)
            for start in range(len(token_ids)):
                if b"".join(map(self._tokenizer.token_bytes, token_ids[start:])) == mark.encode():
                    return tuple(token_ids[start:])
        return ()  # The matcher then spells it byte by byte.

    def _hidden_marks(self, token_marks: dict[int, str]) -> dict[int, str]:
        """The special tokens that the text leaves out and the parser needs."""
        if self._sampling.skip_special_tokens is False:
            return {}
        special = self._model.special_tokens
        if self._use and self._use.strict_names:  # The parser must see all that the grammar saw.
            return special
        return {token_id: name for token_id, name in token_marks.items() if token_id in special}
