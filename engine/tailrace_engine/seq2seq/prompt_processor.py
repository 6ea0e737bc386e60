"""Turns a prompt or a chat into an encoder's tokens, cut to a length if the request asks for that."""

from functools import cached_property

from msgspec.structs import replace

from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request, Sampling
from tailrace_engine.frontend.chat.control_tokens import ControlTokens
from tailrace_engine.frontend.chat.messages import read_message
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.input_processor import PromptProcessor, TokenizedPrompt
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo

_MOST_TOKENS_BEFORE_A_CUT = 2**19  # Tokenizing takes some hundreds of bytes of memory for each token.


class SourceProcessor(PromptProcessor):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        bare, whole = (tokenizer.encode("a", "text", add_special_tokens=adds) for adds in (False, True))
        start = whole.index(bare[0])
        # The tokenizer puts these special tokens around every text.
        self._opening, self._closing = whole[:start], whole[start + len(bare) :]

    def source_tokens(self, request: Request, info: CoreInfo, arrival_ms: int) -> list[int]:
        sampling = request.sampling or Sampling()
        length, keeps_end = sampling.truncate_prompt_tokens, sampling.truncation_side == "left"
        if length is None:
            try:
                return self.process(request, info, arrival_ms, False)[0]
            except RequestError as error:
                if error.code != "too_large":
                    raise
                advice = "shorten it, or set truncate_prompt_tokens, or give a command --truncate"
                raise too_large(f"{error.message}: {advice}") from None
        if length != -1 and length <= (special := len(self._opening + self._closing)):
            raise invalid(
                f"sampling.truncate_prompt_tokens is {length}, which leaves no room beside {special} special "
                "tokens: raise it, or give -1 for the model's limit"
            )
        length = info.context_limit if length == -1 else min(length, info.context_limit)
        if request.prompt:  # No token that is kept can come from beyond this many characters.
            reach = 2 * length * self.tokenizer.longest_token
            request = replace(
                request, prompt=request.prompt[-reach:] if keeps_end else request.prompt[:reach]
            )
        limits = replace(info, context_limit=max(info.context_limit, _MOST_TOKENS_BEFORE_A_CUT))
        return self._cut(self.process(request, limits, arrival_ms, False)[0], length, keeps_end)

    def _cut(self, token_ids: list[int], length: int, keeps_end: bool) -> list[int]:
        """The special tokens at both ends stay, as they do in transformers."""
        if (excess := len(token_ids) - length) <= 0:
            return token_ids
        if keeps_end:
            start = len(self._opening) if token_ids[: len(self._opening)] == self._opening else 0
        else:
            is_closed = token_ids[len(token_ids) - len(self._closing) :] == self._closing
            start = length - len(self._closing) if is_closed else length
        return token_ids[:start] + token_ids[start + excess :]

    def _process_chat(
        self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool
    ) -> TokenizedPrompt:
        """A model without a template has never seen roles, so it gets the messages' texts as paragraphs."""
        if self.tokenizer.pretrained.chat_template:
            return super()._process_chat(request, info, arrival_ms, verbatim)
        if not request.messages:
            raise invalid("messages is empty")
        arguments = request.chat_template_kwargs or {}
        if any(value for name, value in arguments.items() if name != "add_generation_prompt"):
            raise unsupported("chat_template_kwargs is not served: this model has no chat template")
        messages = [
            read_message(each, f"messages[{n}]", None, False) for n, each in enumerate(request.messages)
        ]
        texts = ("\n".join(part["text"] for part in message["content"]) for message in messages)
        text = "\n\n".join(filter(None, texts))
        self._check_text_fits(text, "messages", info)
        return self._opening + self._control_tokens.encode_as_text(text) + self._closing, ()

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, "", lambda *turns: "")
