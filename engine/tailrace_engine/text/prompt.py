"""A request's input as token IDs that are known to fit the model, and what comes with them."""

from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from tailrace.errors import RequestError
from tailrace.messages import Request
from tailrace_engine.core_messages import CoreInfo, Insert
from tailrace_engine.text.chat import Chat
from tailrace_engine.text.chat_messages import count_items
from tailrace_engine.text.prompt_embeds import as_inserts, read_embeddings
from tailrace_engine.text.tokenizer import Tokenizer, check_unicode

if TYPE_CHECKING:
    from tailrace_engine.images.reader import ImageReader

_INPUTS = ("prompt", "messages", "prompt_token_ids", "prompt_embeds")
_CHAT_ONLY = ("tools", "tool_choice", "chat_template_kwargs")
_UNSUPPORTED = ("audio", "transcription")
_USUAL_TOKEN_LENGTH = 6  # A text with fewer characters than this for each token of the context may well fit.
_PIECE_LENGTH = 32_768
_TOKENS_ADDED_BY_A_CUT = 256  # A cut changes only the tokens of the word that it falls in.


class Prompt(NamedTuple):
    token_ids: list[int]
    inserts: tuple[Insert, ...]


def read_prompt(
    request: Request,
    tokenizer: Tokenizer,
    info: CoreInfo,
    arrival_ms: int,
    images: "ImageReader | None",
    verbatim: bool,
) -> Prompt:
    _check_fields(request)
    if request.prompt_embeds is not None:
        rows = read_embeddings(request, info)
        _check_count(len(rows), info)
        return Prompt([0] * len(rows), as_inserts(rows, info.block_size))
    tiles: tuple[Insert, ...] = ()
    if request.prompt_token_ids is not None:
        token_ids = request.prompt_token_ids
    elif request.prompt is not None:
        check_text_length(request.prompt, "prompt", tokenizer, info)
        token_ids = tokenizer.encode(request.prompt, "prompt", add_special_tokens=True)
    else:
        # Each part and call counts as a token before any rendering. A verbatim chat may have lost its calls.
        messages = request.messages or ()
        check_length(len(messages) if verbatim else sum(map(count_items, messages)), info, "at least ")
        if images:
            token_ids, tiles = images.read_chat(request, info, arrival_ms, verbatim)
        else:
            chat = Chat(tokenizer, request, arrival_ms, verbatim=verbatim)
            check_text_length(chat.text(), "messages", tokenizer, info)
            token_ids = chat.token_ids()
    _check_count(len(token_ids), info)
    check_token_ids(token_ids, "prompt_token_ids", info)
    if images and request.mm_inputs is not None and request.messages is None:
        tiles = images.place_in(token_ids, request, info)
    return Prompt(list(token_ids), tiles)


def check_token_ids(token_ids: Collection[int], field: str, info: CoreInfo) -> None:
    for token_id in token_ids:
        if type(token_id) is not int or not 0 <= token_id < info.vocabulary_size:
            raise RequestError(
                "invalid_request",
                f"{field} has token {token_id!r:.40}, outside the vocabulary of 0 to "
                f"{info.vocabulary_size - 1}",
            )


def _check_fields(request: Request) -> None:
    for field in _UNSUPPORTED:
        if getattr(request, field) is not None:
            raise RequestError("unsupported", f"{field} is not served: this model does not transcribe speech")
    given = [field for field in _INPUTS if getattr(request, field) is not None]
    if len(given) != 1:
        found = " and ".join(given) or "no prompt"
        raise RequestError("invalid_request", f"the request has {found}: give one of {', '.join(_INPUTS)}")
    for field in _CHAT_ONLY:
        if getattr(request, field) and request.messages is None:
            raise RequestError("invalid_request", f"{field} goes with messages, not with {given[0]}")


def check_text_length(text: str, field: str, tokenizer: Tokenizer, info: CoreInfo) -> None:
    """Refuse a text that cannot fit, at a cost that the context limit bounds and the text does not."""
    check_length(len(text) // tokenizer.longest_token, info, "at least ")
    if len(text) <= max(_PIECE_LENGTH, _USUAL_TOKEN_LENGTH * info.context_limit):
        return
    check_unicode(text, field)
    tokens = 0
    for start in range(0, len(text), _PIECE_LENGTH):
        piece = text[start : start + _PIECE_LENGTH]
        tokens += len(tokenizer.encode(piece, field, add_special_tokens=False)) - _TOKENS_ADDED_BY_A_CUT
        check_length(tokens, info, "at least ")


def _check_count(tokens: int, info: CoreInfo) -> None:
    if not tokens:
        raise RequestError("invalid_request", "the prompt is empty: give at least one token")
    check_length(tokens, info)


def check_length(tokens: int, info: CoreInfo, qualifier: str = "", advice: str = "") -> None:
    if tokens > info.context_limit:
        raise RequestError(
            "too_large",
            f"the prompt is too long: it has {qualifier}{tokens} tokens, and the context limit is "
            f"{info.context_limit}{advice}",
        )
