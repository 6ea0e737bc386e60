"""A request's `sampling`, given its defaults and put in terms of tokens."""

from dataclasses import dataclass
from typing import Any

import msgspec

from tailrace.errors import RequestError, TailraceError
from tailrace.messages import OutputKind, Request, Sampling
from tailrace.wire.pickles import Pickled
from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import CoreInfo, Grammar, SamplingParams
from tailrace_engine.ruled_out import check_first_token
from tailrace_engine.text.constraint import read_constraint, unmatched_token_ids
from tailrace_engine.text.option_checks import (
    RANGES,
    check_count,
    check_range,
    check_sampling,
    invalid,
    stop_strings,
    too_large,
)
from tailrace_engine.text.prompt import check_token_ids
from tailrace_engine.text.tokenizer import Tokenizer

MAX_LOGITS_PROCESSORS = 16
MAX_BAD_WORD_TOKENS = 32  # every step compares the output with each word, padded to the longest

_MODEL_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


@dataclass(frozen=True, slots=True)
class Options:
    params: SamplingParams
    seed: int | None
    samples: int  # how many are drawn
    n: int  # how many are returned
    kind: OutputKind
    stops: list[str]
    include_stop: bool
    detokenize: bool
    skip_special_tokens: bool
    reports_logprobs: bool
    returns_token_matrix: bool
    continuous_usage: bool

    @property
    def values_per_token(self) -> int:
        """A token of output brings itself, and any logprobs."""
        return 1 if self.params.logprobs is None else 2 + self.params.logprobs


class OptionReader:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        model = checkpoint.read_json("generation_config.json") or checkpoint.read_json("config.json")
        self._defaults = _read_defaults(model, checkpoint.name)
        listed = model.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        self._eos_token_ids = frozenset([*listed, tokenizer.pretrained.eos_token_id]) - {None}
        self._unmatched_token_ids = sorted(unmatched_token_ids(tokenizer) - self._eos_token_ids)

    def read(self, request: Request, prompt_length: int, info: CoreInfo, verbatim: bool = False) -> Options:
        sampling = request.sampling or Sampling()
        check_sampling(sampling, self._config, info)
        n = sampling.n or sampling.beam_width or 1
        samples = sampling.beam_width or sampling.best_of or n
        max_tokens = _max_tokens(sampling, prompt_length, info)
        logprobs = self._top_count(sampling.logprobs, "logprobs", info)
        prompt_logprobs = self._top_count(sampling.prompt_logprobs, "prompt_logprobs", info)
        kind: OutputKind = "final" if samples > n or sampling.beam_width else request.output or "delta"
        of_prompt = _values(prompt_logprobs, prompt_length)
        self._check_logprob_values(
            sampling,
            total=of_prompt + _values(logprobs, samples * max_tokens),
            at_once=of_prompt + (0 if kind == "delta" else _values(logprobs, n * max_tokens)),
        )
        params = SamplingParams(
            max_tokens=max_tokens,
            min_tokens=sampling.min_tokens or 0,
            eos_token_ids=frozenset() if sampling.ignore_eos else self._eos_token_ids,
            ignored_eos_token_ids=self._eos_token_ids if sampling.ignore_eos else frozenset(),
            stop_token_ids=frozenset(sampling.stop_token_ids or ()),
            logit_bias=sampling.logit_bias,
            allowed_token_ids=sampling.allowed_token_ids,
            bad_token_sequences=self._bad_token_sequences(sampling.bad_words or [], info),
            grammar=self._grammar(sampling, info, verbatim),
            logits_processors=_pickled_processors(sampling),
            logprobs=0 if logprobs is None and samples > n else logprobs,  # ranking needs each token's own
            prompt_logprobs=prompt_logprobs,
            beam_width=sampling.beam_width or 0,
            length_penalty=1.0 if sampling.length_penalty is None else sampling.length_penalty,
            blank_tokens=0 if request.prompt_embeds is None else prompt_length,
            **self._drawing(sampling, info),
        )
        check_first_token(params)
        return Options(
            params=params,
            seed=None if sampling.seed == -1 else sampling.seed,
            samples=samples,
            n=n,
            kind=kind,
            stops=stop_strings(sampling),
            include_stop=bool(sampling.include_stop_str_in_output),
            detokenize=sampling.detokenize is not False,
            skip_special_tokens=sampling.skip_special_tokens is not False,
            reports_logprobs=logprobs is not None,
            returns_token_matrix=bool(request.return_token_matrix),
            continuous_usage=bool(request.continuous_usage),
        )

    def _drawing(self, sampling: Sampling, info: CoreInfo) -> dict[str, Any]:
        """The options that have defaults from the model. Beams use none of them."""
        if sampling.beam_width:
            return {}
        given = {name: getattr(sampling, name) for name in self._defaults}
        drawing = self._defaults | {name: value for name, value in given.items() if value is not None}
        if not 0 < drawing["top_k"] < info.vocabulary_size:
            drawing["top_k"] = 0
        return drawing

    def _top_count(self, count: int | None, name: str, info: CoreInfo) -> int | None:
        if count is None:
            return None
        limit = info.vocabulary_size
        if self._config.max_logprobs != -1:
            limit = min(limit, self._config.max_logprobs)
        wanted = info.vocabulary_size if count == -1 else count
        if wanted > limit:
            raise too_large(f"{name} asks for {wanted} tokens at each position", limit)
        return wanted

    def _check_logprob_values(self, sampling: Sampling, total: int, at_once: int) -> None:
        if total > self._config.max_logprob_values:
            what = f"logprobs and prompt_logprobs may come to {total} values at this n and max_tokens"
            raise too_large(what, self._config.max_logprob_values)
        if sampling.max_logprob_values is not None and at_once > sampling.max_logprob_values:
            what = f"logprobs and prompt_logprobs may come to {at_once} values that are delivered at once"
            raise too_large(what, sampling.max_logprob_values)

    def _bad_token_sequences(self, words: list[str], info: CoreInfo) -> list[list[int]] | None:
        """Each word as it starts a text, and as it follows a space."""
        sequences = []
        for word in words:
            bare, spaced = (
                self._tokenizer.encode(lead + word.lstrip(), "sampling.bad_words", add_special_tokens=False)
                for lead in ("", " ")
            )
            if not bare:
                raise invalid("bad_words has a string that is only white space")
            if len(bare) > MAX_BAD_WORD_TOKENS:
                raise too_large(f"bad_words has a string of {len(bare)} tokens", MAX_BAD_WORD_TOKENS)
            check_token_ids(bare + spaced, "sampling.bad_words", info)
            sequences += [bare] if spaced[-len(bare) :] == bare else [bare, spaced]
        return sequences or None

    def _grammar(self, sampling: Sampling, info: CoreInfo, verbatim: bool) -> Grammar | None:
        if sampling.structured_outputs is None:
            return None
        if sampling.ignore_eos or not self._eos_token_ids:
            raise invalid("structured_outputs ends with EOS, so it needs a model with one, and no ignore_eos")
        special = [token for token in self._unmatched_token_ids if token < info.vocabulary_size]
        return read_constraint(
            sampling.structured_outputs, self._config.max_grammar_bytes, special, not verbatim
        )


def _values(top_count: int | None, positions: int) -> int:
    return 0 if top_count is None else (top_count + 1) * positions


def _read_defaults(model: dict[str, Any], model_name: str) -> dict[str, Any]:
    """A value that a request could not give would otherwise reach the core with every request."""
    defaults: dict[str, Any] = dict(_MODEL_DEFAULTS)
    for name, default in _MODEL_DEFAULTS.items():
        if model.get(name) is not None:
            try:
                defaults[name] = msgspec.convert(model[name], type(default), strict=False)
                check_range(name, defaults[name], *RANGES[name])
            except (msgspec.ValidationError, RequestError) as error:
                raise TailraceError(
                    f"correct {name} in the generation config of {model_name!r}: {error}"
                ) from None
    return defaults


def _pickled_processors(sampling: Sampling) -> list[bytes] | None:
    """A callable can only have come from this process. From the wire, only a `Pickled` has been verified."""
    processors = sampling.logits_processors or []
    check_count("logits_processors", processors, MAX_LOGITS_PROCESSORS)
    pickles = []
    for index, item in enumerate(processors):
        name = f"logits_processors[{index}]"
        pickled = Pickled.of(item, f"sampling.{name}") if callable(item) else item
        if not isinstance(pickled, Pickled):
            raise invalid(f"{name} must be a callable, or a signed pickle of one")
        pickles.append(pickled.data)
    return pickles or None


def _max_tokens(sampling: Sampling, prompt_length: int, info: CoreInfo) -> int:
    room = info.context_limit - prompt_length
    max_tokens = max(1, room) if sampling.max_tokens is None else sampling.max_tokens
    if max_tokens > room:
        raise RequestError(
            "too_large",
            f"the prompt's {prompt_length} tokens and sampling.max_tokens {max_tokens} pass the context "
            f"limit of {info.context_limit}: shorten the prompt or lower max_tokens",
        )
    if (sampling.min_tokens or 0) > max_tokens:
        raise invalid(f"min_tokens is {sampling.min_tokens}, above the {max_tokens} that may be generated")
    return max_tokens
