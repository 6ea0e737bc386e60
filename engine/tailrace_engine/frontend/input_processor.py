"""Validates and tokenizes a request, and gives it the state in which its output is built."""

import hashlib
import itertools
from functools import partial
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from tailrace.wire.adapters import unknown_adapter
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Request, Sampling
from tailrace.wire.tensors import as_numpy
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.vision.families import NO_IMAGES
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.chat.messages import count_items, refuse_image
from tailrace_engine.frontend.chat.template import ChatPrompt
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.hidden_states import HiddenStates
from tailrace_engine.frontend.output_processor import GenerationState, RequestState
from tailrace_engine.frontend.parsing.reply_plan import ReplyPlan
from tailrace_engine.frontend.progress import INPUT_RULES, Progress, decode_progress
from tailrace_engine.frontend.sampling_params import SamplingParamsBuilder, explicit_seed
from tailrace_engine.frontend.tokenizer import Tokenizer, check_token_ids, check_unicode
from tailrace_engine.messages import CoreInfo, CoreRequest, Placeholder, SamplingParams

MAX_SALT_LENGTH = 1024

_PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids", "prompt_embeds")
POOLING_FIELDS = ("inputs", "query", "documents", "pooling", "token_type_ids")
_CHAT_FIELDS = ("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort", "thinking_token_budget")
_USUAL_TOKEN_LENGTH = 6  # A text with fewer characters than this for each token of the context may well fit.
_PIECE_LENGTH = 32_768
_TOKENS_ADDED_BY_A_CUT = 256  # A cut changes only the tokens of the word that it falls in.

TokenizedPrompt = tuple[list[int], tuple[Placeholder, ...]]


class InputProcessor(Protocol):
    def process(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> RequestState:
        """`base` has the key, seed, priority and cache salt. The processor adds the tokens and parameters."""


class Frontend:
    """The entry point for every request. `start_frontend` gives it the processors that the model needs."""

    def __init__(
        self, prompts: "PromptProcessor", generation: InputProcessor, pooling: InputProcessor | None = None
    ) -> None:
        self.prompts = prompts
        self._generation, self._pooling = generation, pooling or generation
        self._keys = itertools.count()

    def process_inputs(
        self,
        request: Request,
        info: CoreInfo,
        *,
        seed: int,
        priority: int,
        arrival_ms: int,
        progress: list[bytes],
        lora_digest: str = "",
    ) -> RequestState:
        """Validate and tokenize a request, and replay its stored `progress`. This is thread-safe.

        `seed` is for a request that gives none, and like `arrival_ms` must be the same at each attempt.
        `lora_digest` identifies the weights of the adapter that the request names.
        """
        if request.lora is not None and not lora_digest:
            raise unknown_adapter(request.lora, ())
        if lora_digest and progress and decode_progress(progress[0], Progress).adapter != lora_digest:
            raise RequestError(
                "model_changed", f"adapter '{request.lora}' has other weights than when the request began"
            )
        own_seed = explicit_seed(request.sampling) if request.sampling else None
        base = CoreRequest(
            key=next(self._keys),
            prompt_token_ids=[],
            params=SamplingParams(max_tokens=0),
            outputs={},
            seed=seed if own_seed is None else own_seed,
            priority=priority,
            arrival_ms=arrival_ms,
            cache_salt=repr((_checked_salt(request), lora_digest or None)),
            lora_digest=lora_digest,
        )
        generates = info.generates and request.task in (None, "generate")
        if generates and all(getattr(request, field) is None for field in POOLING_FIELDS):
            return self._generation.process(request, base, info, progress)
        return self._pooling.process(request, base, info, progress)


class PromptProcessor:
    """Turns a prompt into token IDs that fit the model. A multimodal model's processor extends this one."""

    def __init__(self, tokenizer: Tokenizer, no_images: str = NO_IMAGES) -> None:
        self.tokenizer, self._images = tokenizer, partial(refuse_image, no_images)

    def process(self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool) -> TokenizedPrompt:
        _check_prompt_fields(request)
        if request.prompt_embeds is not None:
            return _embedded_prompt(request, info)
        placeholders: tuple[Placeholder, ...] = ()
        if request.prompt_token_ids is not None:
            token_ids = list(request.prompt_token_ids)
        elif request.prompt is not None:
            token_ids = self.encode_text(request.prompt, info)
        else:
            # Each part and call is at least one token, except that a verbatim chat may lose its calls.
            messages = request.messages or ()
            check_fits(len(messages) if verbatim else sum(map(count_items, messages)), info)
            token_ids, placeholders = self._process_chat(request, info, arrival_ms, verbatim)
        _check_prompt_length(len(token_ids), info)
        check_token_ids(token_ids, "prompt_token_ids", info)
        return token_ids, placeholders

    def encode_text(self, prompt: str, info: CoreInfo, add_special_tokens: bool = True) -> list[int]:
        self._check_text_fits(prompt, "prompt", info)
        return self.tokenizer.encode(prompt, "prompt", add_special_tokens=add_special_tokens)

    def _process_chat(
        self, request: Request, info: CoreInfo, arrival_ms: int, verbatim: bool
    ) -> TokenizedPrompt:
        chat = ChatPrompt(self.tokenizer, request, arrival_ms, self._images, verbatim=verbatim)
        self._check_text_fits(chat.text(), "messages", info)
        return chat.encode(chat.escaped_text()), ()

    def _check_text_fits(self, text: str, field: str, info: CoreInfo) -> None:
        """Refuse a text that cannot fit, at a cost that depends on the context limit and not on the text."""
        check_fits(len(text) // self.tokenizer.longest_token, info)
        if len(text) <= max(_PIECE_LENGTH, _USUAL_TOKEN_LENGTH * info.context_limit):
            return
        check_unicode(text, field)
        tokens = 0
        for start in range(0, len(text), _PIECE_LENGTH):
            piece = self.tokenizer.encode(
                text[start : start + _PIECE_LENGTH], field, add_special_tokens=False
            )
            tokens += len(piece) - _TOKENS_ADDED_BY_A_CUT
            check_fits(tokens, info)


class GenerationProcessor:
    """The input processor for generating text. `unserved` maps each field that it refuses to the reason."""

    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, prompts: PromptProcessor, unserved: dict[str, str]
    ) -> None:
        self._checkpoint, self._config, self._prompts, self._unserved = checkpoint, config, prompts, unserved
        self._params = SamplingParamsBuilder(checkpoint, config, prompts.tokenizer)

    def process(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> GenerationState:
        for field, reason in self._unserved.items():
            if getattr(request, field) is not None:
                raise unsupported(f"{field} is not served: {reason}")
        verbatim = _input_rules(progress) == 0
        token_ids, placeholders = self._prompts.process(request, info, base.arrival_ms, verbatim)
        params = self._params.build(request, len(token_ids), info, verbatim)
        tokenizer, sampling, new_parser = self._prompts.tokenizer, request.sampling or Sampling(), None
        if request.messages and not verbatim:
            build = partial(self._params.grammar, sampling, info)
            plan = ReplyPlan(request, token_ids, tokenizer, params.grammar, build)
            params, new_parser = replace(params, grammar=plan.grammar), plan.output_parser()
        core_request = replace(base, prompt_token_ids=token_ids, params=params, placeholders=placeholders)
        states = None
        if request.return_hidden_states:
            states = HiddenStates(sampling, core_request, info, self._config)
        return GenerationState(
            request, core_request, tokenizer, self._checkpoint, progress, states, new_parser
        )


def check_fits(tokens: int, info: CoreInfo, qualifier: str = "at least ", advice: str = "") -> None:
    if tokens > info.context_limit:
        raise too_large(
            f"the prompt is too long: it has {qualifier}{tokens} tokens, and the context limit is "
            f"{info.context_limit}{advice}"
        )


def _check_prompt_length(tokens: int, info: CoreInfo) -> None:
    if not tokens:
        raise invalid("the prompt is empty: give at least one token")
    check_fits(tokens, info, qualifier="")


def _check_prompt_fields(request: Request) -> None:
    given = [field for field in _PROMPT_FIELDS if getattr(request, field) is not None]
    if len(given) != 1:
        found, allowed = " and ".join(given) or "no prompt", ", ".join(_PROMPT_FIELDS)
        raise invalid(f"the request has {found}: give one of {allowed}")
    for field in _CHAT_FIELDS:
        if getattr(request, field) not in (None, "", [], {}) and request.messages is None:
            raise invalid(f"{field} goes with messages, not with {given[0]}")


def _embedded_prompt(request: Request, info: CoreInfo) -> TokenizedPrompt:
    if request.sampling and request.sampling.prompt_logprobs is not None:
        raise unsupported("sampling.prompt_logprobs rates a prompt's tokens, and prompt_embeds has none")
    if not info.takes_embeddings:
        raise unsupported("this model's layers read token IDs, so it takes no prompt_embeds")
    rows = as_numpy(request.prompt_embeds)
    expected = f"prompt_embeds must be a tensor of floats with shape [tokens, {info.hidden_size}]"
    if not isinstance(rows, np.ndarray):
        raise invalid(f"{expected}, not a {type(rows).__name__}")
    if rows.ndim == 3 and len(rows) == 1:  # a batch of one, as transformers makes it
        rows = rows[0]
    if rows.dtype.kind != "f" or rows.shape[1:] != (info.hidden_size,):
        raise invalid(f"{expected}, not {rows.dtype} with shape {list(rows.shape)}")
    _check_prompt_length(len(rows), info)  # This comes before any value is read.
    with np.errstate(over="ignore"):
        rows = np.array(rows, np.float32, order="C")
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(axis=1))):
        raise invalid(
            f"prompt_embeds must be finite in float32, but has NaN or infinity at position {bad[0]}"
        )
    # Each KV block gets its own placeholder, so that prompts which start alike share the prefix cache.
    size = info.block_size
    blocks = ((start, rows[start : start + size]) for start in range(0, len(rows), size))
    placeholders = (Placeholder(start, len(b), hashlib.sha256(b.data).digest(), b) for start, b in blocks)
    return [0] * len(rows), tuple(placeholders)


def _input_rules(progress: list[bytes]) -> int:
    rules = decode_progress(progress[0], Progress).input_rules if progress else INPUT_RULES
    if rules > INPUT_RULES:
        raise RequestError("failed", f"its progress has input rules {rules}, from a newer worker than this")
    return rules


def _checked_salt(request: Request) -> str:
    salt = request.cache_salt or ""
    if len(salt) > MAX_SALT_LENGTH:
        raise too_large(f"cache_salt has {len(salt)} characters; the limit is {MAX_SALT_LENGTH}")
    check_unicode(salt, "cache_salt")
    return salt
