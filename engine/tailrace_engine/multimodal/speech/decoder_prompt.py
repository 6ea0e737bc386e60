"""Builds Whisper's decoder prompt, whose special tokens set the language, the task and timestamps."""

from typing import NamedTuple

import msgspec
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Request, Transcription
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.tokenizer import Tokenizer, check_token_ids
from tailrace_engine.messages import CoreInfo
from tailrace_engine.multimodal.speech.logit_rules import SpeechRules

_START = "<|startoftranscript|>"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865


class DecoderPrompt(NamedTuple):
    token_ids: list[int]
    timestamps: bool
    language_position: int | None = None  # the position of a dummy token that the detected language replaces


class WhisperTokens:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        model, generation = map(checkpoint.read_json, ("config.json", "generation_config.json"))
        settings, vocabulary = model | generation, tokenizer.pretrained.get_vocab()
        try:
            self.start, self._end = vocabulary[_START], vocabulary["<|endoftext|>"]
            self._previous, self._untimed = vocabulary["<|startofprev|>"], vocabulary["<|notimestamps|>"]
            self._transcribe, self._translate = vocabulary["<|transcribe|>"], vocabulary["<|translate|>"]
        except KeyError as error:
            raise TailraceError(f"the tokenizer of {checkpoint.name!r} lacks Whisper's {error}") from None
        self.no_speech: int | None = vocabulary.get("<|nospeech|>", vocabulary.get("<|nocaptions|>"))
        size = model.get("vocab_size", len(vocabulary))
        tokenizer.special_token_ids |= frozenset(range(self._end, size))  # This includes timestamps.
        self.languages: dict[int, str] = {}  # An English-only model has none.
        if settings.get("is_multilingual", size >= _SMALLEST_MULTILINGUAL_VOCABULARY):
            tokens = {f"<|{code}|>": code for code in LANGUAGES}
            self.languages = {vocabulary[name]: code for name, code in tokens.items() if name in vocabulary}
        forced = dict(generation.get("forced_decoder_ids") or ())  # Fine-tuning may set the task here.
        self._default_language = generation.get("language") or self.languages.get(forced.get(1, -1))
        self._default_translate = generation.get("task") == "translate" or forced.get(2) == self._translate
        self._rules = SpeechRules(
            suppressed=tuple(t for t in settings.get("suppress_tokens") or () if 0 <= t < size),
            suppressed_first=tuple(t for t in settings.get("begin_suppress_tokens") or () if 0 <= t < size),
            end=self._end,
            first_timestamp=self._untimed + 1,
            latest_start=settings.get("max_initial_timestamp_index") or 50,
        )

    def rules(self, prompt: DecoderPrompt) -> SpeechRules:
        return msgspec.structs.replace(self._rules, timestamps=prompt.timestamps)

    def language_of(self, prompt: list[int]) -> str:
        named = (self.languages[token] for token in reversed(prompt) if token in self.languages)
        return next(named, "") if self.languages else "en"

    def decoder_prompt(self, request: Request, info: CoreInfo) -> DecoderPrompt:
        wanted, prefix = request.transcription or Transcription(), self._prefix(request, info)
        if prefix[-1] != self.start:
            if wanted != Transcription():
                raise invalid("transcription cannot go with a decoder prompt that has its own task tokens")
            return DecoderPrompt(prefix, timestamps=self._untimed not in prefix)
        timestamps = bool(wanted.timestamps)
        ending = [] if timestamps else [self._untimed]
        if not self.languages:
            if wanted.translate or _language_code(wanted.language or "en") != "en":
                option = "translate" if wanted.translate else "language"
                raise unsupported(f"transcription.{option}: this model knows only English")
            return DecoderPrompt(prefix + ending, timestamps)
        translates = self._default_translate if wanted.translate is None else wanted.translate
        ending.insert(0, self._translate if translates else self._transcribe)
        if language := wanted.language or self._default_language:
            return DecoderPrompt([*prefix, self._language_token(language), *ending], timestamps)
        return DecoderPrompt([*prefix, self.start, *ending], timestamps, language_position=len(prefix))

    def _prefix(self, request: Request, info: CoreInfo) -> list[int]:
        """The request's own part of the decoder prompt, which holds the start token."""
        limit = info.context_limit // 2 + 1  # The model was trained with half its context left for output.
        text = (request.prompt or "").strip()
        longest = self._tokenizer.longest_token
        if request.prompt_token_ids is not None:
            if request.prompt is not None:
                raise invalid("the request has prompt and prompt_token_ids: give one at most with audio")
            token_ids = list(request.prompt_token_ids)
        else:
            if _START in text:
                _check_length(len(text) // longest, limit, "at least ")
            text = text[-limit * longest :]  # No earlier character can be part of the tokens that are kept.
            text = text if not text or text.startswith("<|") else f" {text}"
            token_ids = self._tokenizer.encode(text, "prompt", add_special_tokens=False)
        if self.start not in token_ids:
            token_ids = token_ids[2 - limit :]  # Whisper's own decoder also keeps the end of a long prompt.
        _check_length(len(token_ids), limit)
        check_token_ids(token_ids, "prompt_token_ids", info)
        if self.start in token_ids:
            return token_ids
        if any(token >= self._end for token in token_ids):
            raise invalid(f"a prompt with special tokens is a whole decoder prompt, and needs {_START}")
        return [self._previous, *token_ids, self.start] if token_ids else [self.start]

    def _language_token(self, language: str) -> int:
        code = _language_code(language)
        for token, known in self.languages.items():
            if known == code:
                return token
        raise invalid(
            f"transcription.language is '{excerpt(language)}'; expected an English name or one of "
            + ", ".join(sorted(self.languages.values()))
        )


def _language_code(language: str) -> str:
    """From a code, a tag such as `pt-BR`, an English name, or Whisper's token."""
    name = language.strip("<|> ").lower().replace("_", "-").partition("-")[0]
    return str(TO_LANGUAGE_CODE.get(name, name))


def _check_length(tokens: int, limit: int, qualifier: str = "") -> None:
    if tokens > limit:
        raise too_large(f"the prompt has {qualifier}{tokens} tokens, and the limit with audio is {limit}")
