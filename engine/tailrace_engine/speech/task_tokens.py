"""The tokens that tell Whisper what to do, and those that it may not draw."""

from typing import Any, NamedTuple

import msgspec
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from tailrace.errors import RequestError, TailraceError
from tailrace.messages import Request, Transcription
from tailrace.safe_text import excerpt
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.core_messages import CoreInfo, SpeechRules
from tailrace_engine.text.prompt import check_token_ids
from tailrace_engine.text.tokenizer import Tokenizer

_START = "<|startoftranscript|>"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865


class DecoderPrompt(NamedTuple):
    token_ids: list[int]
    timestamps: bool
    language_place: int | None = None  # where a stand-in waits for the detected language


class TaskTokens:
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
        tokenizer.special_token_ids |= frozenset(range(self._end, size))  # timestamps are not text either
        self.languages: dict[int, str] = {}  # none for an English-only model
        if settings.get("is_multilingual", size >= _SMALLEST_MULTILINGUAL_VOCABULARY):
            tokens = {f"<|{code}|>": code for code in LANGUAGES}
            self.languages = {vocabulary[name]: code for name, code in tokens.items() if name in vocabulary}
        forced = dict(generation.get("forced_decoder_ids") or ())  # a fine-tuned model may name its task so
        self._usual_language = generation.get("language") or self.languages.get(forced.get(1, -1))
        self._usually_translates = generation.get("task") == "translate" or forced.get(2) == self._translate
        self._rules = SpeechRules(
            suppressed=[token for token in settings.get("suppress_tokens") or () if 0 <= token < size],
            suppressed_first=[t for t in settings.get("begin_suppress_tokens") or () if 0 <= t < size],
            end=self._end,
            first_timestamp=self._untimed + 1,
            latest_start=settings.get("max_initial_timestamp_index") or 50,
        )

    def rules(self, prompt: DecoderPrompt) -> SpeechRules:
        return msgspec.structs.replace(self._rules, timestamps=prompt.timestamps)

    def language_of(self, prompt: list[int]) -> str:
        named = (self.languages[token] for token in reversed(prompt) if token in self.languages)
        return next(named, "") if self.languages else "en"

    def read(self, request: Request, info: CoreInfo) -> DecoderPrompt:
        wanted, lead = _checked(request.transcription), self._lead(request, info)
        if lead[-1] != self.start:
            if wanted != Transcription():
                raise _invalid("transcription cannot go with a decoder prompt that has its own task tokens")
            return DecoderPrompt(lead, timestamps=self._untimed not in lead)
        timestamps = bool(wanted.timestamps)
        ending = [] if timestamps else [self._untimed]
        if not self.languages:
            if wanted.translate or _language_code(wanted.language or "en") != "en":
                option = "translate" if wanted.translate else "language"
                raise RequestError("unsupported", f"transcription.{option}: this model knows only English")
            return DecoderPrompt(lead + ending, timestamps)
        translates = self._usually_translates if wanted.translate is None else wanted.translate
        ending.insert(0, self._translate if translates else self._transcribe)
        if language := wanted.language or self._usual_language:
            return DecoderPrompt([*lead, self._language_token(language), *ending], timestamps)
        return DecoderPrompt([*lead, self.start, *ending], timestamps, language_place=len(lead))

    def _lead(self, request: Request, info: CoreInfo) -> list[int]:
        """The request's own part of the decoder prompt, which holds the start token."""
        most = info.context_limit // 2 + 1  # the model was trained with half its context left to write in
        text = (request.prompt or "").strip()
        longest = self._tokenizer.longest_token
        if request.prompt_token_ids is not None:
            if request.prompt is not None:
                raise _invalid("the request has prompt and prompt_token_ids: give one at most with audio")
            token_ids = list(request.prompt_token_ids)
        else:
            if _START in text:
                _check_length(len(text) // longest, most, "at least ")
            text = text[-most * longest :]  # No earlier character can be part of the tokens that are kept.
            text = text if not text or text.startswith("<|") else f" {text}"
            token_ids = self._tokenizer.encode(text, "prompt", add_special_tokens=False)
        if self.start not in token_ids:
            token_ids = token_ids[2 - most :]  # Whisper's own decoder also keeps the end of a long prompt.
        _check_length(len(token_ids), most)
        check_token_ids(token_ids, "prompt_token_ids", info)
        if self.start in token_ids:
            return token_ids
        if any(token >= self._end for token in token_ids):
            raise _invalid(f"a prompt with special tokens is a whole decoder prompt, and needs {_START}")
        return [self._previous, *token_ids, self.start] if token_ids else [self.start]

    def _language_token(self, language: str) -> int:
        code = _language_code(language)
        for token, known in self.languages.items():
            if known == code:
                return token
        raise _invalid(
            f"transcription.language is '{excerpt(language)}'; expected an English name or one of "
            + ", ".join(sorted(self.languages.values()))
        )


def _language_code(language: str) -> str:
    """From a code, a tag such as `pt-BR`, an English name, or Whisper's token."""
    name = language.strip("<|> ").lower().replace("_", "-").partition("-")[0]
    return str(TO_LANGUAGE_CODE.get(name, name))


def _checked(wanted: Any) -> Transcription:
    """One that was built in Python was never decoded."""
    fields = msgspec.structs.asdict(wanted) if isinstance(wanted, Transcription) else wanted or {}
    try:
        return msgspec.convert(fields, Transcription)
    except msgspec.ValidationError as error:
        raise _invalid(f"transcription: {error}") from None


def _check_length(tokens: int, most: int, qualifier: str = "") -> None:
    if tokens > most:
        raise RequestError(
            "too_large", f"the prompt has {qualifier}{tokens} tokens, and the limit with audio is {most}"
        )


def _invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", problem)
