"""Keeps a caller's text from becoming the tokens with which a chat template marks out turns.

Before rendering, a random separator is put inside each such token's name in the caller's strings. The names
that are still whole after rendering are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import tokenizers

from tailrace_engine.frontend.tokenizer import Tokenizer

_BETWEEN_BARS = re.compile(r"<[|\uff5c].+>")  # A template may build these from a role's name.
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_EMPTY_BLOCK = re.compile(r"(<([^<>]+)>)\s*(</\2>)")
_QUESTION, _REASONING, _ANSWER = "question0", "reasoning0", "answer0"
RenderTurns = Callable[..., str]
"""Renders pairs of a role and a text. The result is empty if the template refuses them."""


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _render_trial(render: RenderTurns, answer: str) -> str:
    """Render a short chat. Its system message keeps out default instructions, which may mention marks."""
    turns = ("user", _QUESTION), ("assistant", answer), ("user", "a")
    return render(("system", "a"), *turns) or render(*turns)


def _reasoning_marks(names: Iterable[str], render: RenderTurns) -> set[str]:
    """The marks that the template treats as the bounds of an assistant's reasoning, and not of a turn."""
    marks = {"<think>", "</think>"}  # These tags mean the same to every model that has them.
    for name in names:
        shown = _render_trial(render, _REASONING + name + _ANSWER)
        if _ANSWER in shown and _REASONING not in shown:
            marks |= {name, name.replace("/", "", 1)}
    before_answer = _render_trial(render, _ANSWER).partition(_QUESTION)[2].rpartition(_ANSWER)[0]
    for opening, _, closing in _EMPTY_BLOCK.findall(before_answer):
        marks |= {opening, closing}
    return marks


class TokenNames:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = frozenset(names)
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.names, key=len)[::-1])) or "(?!)")
        self._longest = max(map(len, self.names), default=0)
        self._starts = {name[:cut] for name in self.names for cut in range(1, len(name))}
        self._ends = {name[cut:] for name in self.names for cut in range(1, len(name))}
        self._joined = "\0".join(self.names)

    def escape(self, value: Any, separator: str) -> Any:
        """A copy of `value` in whose strings and keys no name is whole."""
        return _map_strings(value, lambda text: self._escape(text, separator))

    def _escape(self, value: str, separator: str) -> str:
        if not (text := value.strip()):
            return value
        escaped, count = text, 1
        while count:  # Names may overlap.
            escaped, count = self.pattern.subn(lambda name: name[0][0] + separator + name[0][1:], escaped)
        if text.isidentifier():  # A template compares such words, as it does roles and keys.
            return value.replace(text, escaped, 1)
        # A template may put a string next to another, or next to brackets, and so complete a name.
        lengths = range(1, min(len(text), self._longest) + 1)
        is_inside = len(text) < self._longest and text in self._joined and text not in self.names
        if is_inside or any(text[:length] in self._ends for length in lengths):
            escaped = separator + escaped
        if any(text[-length:] in self._starts for length in lengths):
            escaped += separator
        return value.replace(text, escaped, 1)


class ControlTokens:
    """The special tokens, and the other added tokens that are markup to one chat template."""

    def __init__(self, tokenizer: Tokenizer, template: str, render: RenderTurns) -> None:
        self._tokenizer, pretrained = tokenizer, tokenizer.pretrained
        backend = pretrained.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        declared = getattr(pretrained, "chat_control_tokens", None) or ()
        control = {
            token_id: token
            for token_id, token in added.items()
            if len(token.content.strip()) > 1
            and (
                token.special
                or token.content in declared
                or _BETWEEN_BARS.fullmatch(token.content)
                or (token.content[0] in "<[" and token.content in template)
            )
        }
        self.all_names = TokenNames(token.content for token in control.values())
        plain_chat = _render_trial(render, _ANSWER) or template
        # The model writes marks such as <think> itself, and a system prompt may tell it to.
        reasoning = _reasoning_marks((name for name in self.all_names.names if name in template), render)
        self.turn_names = TokenNames(
            token.content
            for token in control.values()
            if _BETWEEN_BARS.fullmatch(token.content)
            or ((token.special or token.content in plain_chat) and token.content not in reasoning)
        )
        initials = "".join({name[0] for name in self.all_names.names if re.match(r"[^\w\s]", name)})
        kept = TokenNames([*_TAG.findall(template), *(self.all_names.names - self.turn_names.names)])
        self._initial = re.compile(
            f"(?=[{re.escape(initials)}])(?!{kept.pattern.pattern})." if initials else "(?!)"
        )
        self._ids = frozenset(control) - {pretrained.unk_token_id}

        # A twin of the tokenizer knows the control tokens only by secret aliases, so no text can spell one.
        twin = self._twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"\0{secret}{token_id}\0" for token_id, token in control.items()}
        renamed = {
            token_id: tokenizers.AddedToken(
                self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            for token_id, token in control.items()
        }
        twin.add_tokens(list((added | renamed).values()))
        # Some models have the control tokens among their own pieces, and would find them in any text.
        self._real_ids = {token_id: self._spelled(control[token_id].content) for token_id in self._ids}
        for token_id, token in (added | renamed).items():
            self._real_ids[twin.token_to_id(token.content)] = [token_id]

    def escape_initials(self, escaped: Any, separator: str) -> Any:
        """A copy of an escaped value in which no character can start a name, whatever a template cuts out.

        The tags that the template may look for stay whole.
        """
        return _map_strings(escaped, lambda text: self._initial.sub(rf"\g<0>{separator}", text))

    def encode(self, rendered: str, separator: str) -> list[int]:
        """Tokenize an escaped prompt. The twin is used only if the caller's text spells a control token."""
        text, pattern = rendered.replace(separator, ""), self.all_names.pattern
        written = len(pattern.findall(rendered))
        if len(pattern.findall(text)) == written:
            token_ids = self._tokenizer.encode(text, "messages", add_special_tokens=False)
            # A normalizer may turn other characters into a name.
            if sum(token_id in self._ids for token_id in token_ids) <= written:
                return token_ids
        aliased = pattern.sub(lambda name: self._aliases[name[0]], rendered).replace(separator, "")
        return self.encode_as_text(aliased)

    def encode_as_text(self, text: str) -> list[int]:
        """Tokenize a text in which a control token's name is only so many characters."""
        [encoding] = self._twin.encode_batch_fast([text], add_special_tokens=False)
        return [real for token_id in encoding.ids for real in self._real_ids.get(token_id, (token_id,))]

    def _spelled(self, name: str) -> list[int]:
        pieces = (piece for character in name for piece in self._twin.model.tokenize(character))
        return [piece.id for piece in pieces]
