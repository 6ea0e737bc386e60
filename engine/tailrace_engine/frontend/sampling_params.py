"""Validates a request's `sampling`, and turns it into the core's `SamplingParams`. Nothing is clamped."""

from collections.abc import Collection, Sized
from typing import Any

import msgspec

from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.messages import OutputKind, Request, Sampling, StructuredOutputs
from tailrace.wire.pickles import Pickled
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, too_large, unsupported
from tailrace_engine.frontend.structured_outputs.grammar import build_grammar, unmatched_token_ids
from tailrace_engine.frontend.tokenizer import Tokenizer, check_token_ids, check_unicode
from tailrace_engine.messages import CoreInfo, Grammar, SamplingParams
from tailrace_engine.sampling.allowed_tokens import check_first_token

MAX_STOP_LENGTH = 256  # characters of a stop string or a bad word
MAX_STOP_TOKEN_IDS = 256
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_TOKENS = 32  # Every step compares the output with each word, padded to the longest.
MAX_LOGITS_PROCESSORS = 16
MAX_NGRAM_SIZE = 64  # Every step makes one pass over a sequence for each token of an n-gram.

# A model's generation config overrides these defaults.
_MODEL_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, 2**63),
    "best_of": (1, 2**63),
    "beam_width": (1, 2**63),
    "temperature": (0, 1000),
    "top_p": (1e-30, 1),
    "top_k": (-1, 2**31 - 1),
    "min_p": (0, 1),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, 2**63),
    "min_tokens": (0, 2**63),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
    "logprobs": (-1, 2**63),
    "prompt_logprobs": (-1, 2**63),
    "length_penalty": (-10, 10),
    "no_repeat_ngram_size": (0, MAX_NGRAM_SIZE),
}
# Beams rank by raw logprobs and are detokenized only at the end, so each option must have a listed value.
_OFF_FOR_BEAMS: dict[str, tuple[Any, ...]] = {
    "best_of": (),
    "temperature": (0, 1),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "stop": ([],),
}


def num_outputs(sampling: Sampling) -> int:
    return sampling.n or sampling.beam_width or 1


def num_samples(sampling: Sampling) -> int:
    """How many sequences are generated, of which the best `num_outputs` are returned."""
    return sampling.beam_width or sampling.best_of or num_outputs(sampling)


def output_kind(sampling: Sampling, wanted: OutputKind | None) -> OutputKind:
    """Nothing can be streamed if the outputs are only chosen at the end."""
    is_ranked = sampling.beam_width or num_samples(sampling) > num_outputs(sampling)
    return "final" if is_ranked else wanted or "delta"


def explicit_seed(sampling: Sampling) -> int | None:
    return None if sampling.seed == -1 else sampling.seed


def stop_strings(sampling: Sampling) -> list[str]:
    return [sampling.stop] if isinstance(sampling.stop, str) else sampling.stop or []


def option_against_beams(sampling: Sampling, beams_take: Collection[str]) -> str | None:
    """The first option that beam search cannot apply, other than those in `beams_take`."""
    given = (name for name, off in _OFF_FOR_BEAMS.items() if getattr(sampling, name) not in (None, *off))
    return next((name for name in given if name not in beams_take), None)


class SamplingParamsBuilder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: EngineConfig,
        tokenizer: Tokenizer,
        beams_take: Collection[str] = (),
    ) -> None:
        self._config, self._tokenizer, self._beams_take = config, tokenizer, beams_take
        model = checkpoint.read_json("generation_config.json") or checkpoint.read_json("config.json")
        self._defaults = _read_defaults(model, checkpoint.name)
        listed = model.get("eos_token_id")
        listed = listed if isinstance(listed, list) else [listed]
        self._eos_token_ids = frozenset([*listed, tokenizer.pretrained.eos_token_id]) - {None}
        self._unmatched_token_ids = sorted(unmatched_token_ids(tokenizer) - self._eos_token_ids)

    def build(
        self, request: Request, prompt_length: int, info: CoreInfo, verbatim: bool = False
    ) -> SamplingParams:
        sampling = request.sampling or Sampling()
        _check_sampling(sampling, self._config, info)
        _check_combinations(sampling, self._beams_take)
        n, samples = num_outputs(sampling), num_samples(sampling)
        max_tokens = _max_tokens(sampling, prompt_length, info)
        logprobs = self._top_count(sampling.logprobs, "logprobs", info)
        prompt_logprobs = self._top_count(sampling.prompt_logprobs, "prompt_logprobs", info)
        of_prompt = _num_logprobs(prompt_logprobs, prompt_length)
        is_streamed = output_kind(sampling, request.output) == "delta"
        total = of_prompt + _num_logprobs(logprobs, samples * max_tokens)
        at_once = of_prompt + (0 if is_streamed else _num_logprobs(logprobs, n * max_tokens))
        self._check_logprob_values(sampling, total, at_once)
        constraint = sampling.structured_outputs
        params = SamplingParams(
            max_tokens=max_tokens,
            min_tokens=sampling.min_tokens or 0,
            eos_token_ids=frozenset() if sampling.ignore_eos else self._eos_token_ids,
            ignored_eos_token_ids=self._eos_token_ids if sampling.ignore_eos else frozenset(),
            stop_token_ids=frozenset(sampling.stop_token_ids or ()),
            logit_bias=sampling.logit_bias,
            allowed_token_ids=sampling.allowed_token_ids,
            bad_token_sequences=self._bad_token_sequences(sampling.bad_words or [], info),
            grammar=None if constraint is None else self.grammar(sampling, info, constraint, verbatim),
            logits_processors=_pickled_processors(sampling),
            logprobs=0 if logprobs is None and samples > n else logprobs,  # `best_of` ranks by logprob.
            prompt_logprobs=prompt_logprobs,
            beam_width=sampling.beam_width or 0,
            length_penalty=1.0 if sampling.length_penalty is None else sampling.length_penalty,
            early_stopping=sampling.early_stopping or False,
            no_repeat_ngram_size=sampling.no_repeat_ngram_size or 0,
            blank_tokens=0 if request.prompt_embeds is None else prompt_length,
            **self._with_model_defaults(sampling, info),
        )
        if params.allowed_token_ids is not None:
            check_first_token(params)
        return params

    def _with_model_defaults(self, sampling: Sampling, info: CoreInfo) -> dict[str, Any]:
        """The options whose defaults come from the model. Beam search uses none of them."""
        if sampling.beam_width:
            return {"repetition_penalty": sampling.repetition_penalty or 1.0}
        given = {name: getattr(sampling, name) for name in self._defaults}
        options = self._defaults | {name: value for name, value in given.items() if value is not None}
        if not 0 < options["top_k"] < info.vocabulary_size:
            options["top_k"] = 0
        return options

    def _top_count(self, count: int | None, name: str, info: CoreInfo) -> int | None:
        if count is None:
            return None
        limit = info.vocabulary_size
        if self._config.max_logprobs != -1:
            limit = min(limit, self._config.max_logprobs)
        wanted = info.vocabulary_size if count == -1 else count
        if wanted > limit:
            raise _too_large(f"{name} asks for {wanted} tokens at each position", limit)
        return wanted

    def _check_logprob_values(self, sampling: Sampling, total: int, at_once: int) -> None:
        if total > self._config.max_logprob_values:
            what = f"logprobs and prompt_logprobs may come to {total} values at this n and max_tokens"
            raise _too_large(what, self._config.max_logprob_values)
        if sampling.max_logprob_values is not None and at_once > sampling.max_logprob_values:
            what = f"logprobs and prompt_logprobs may come to {at_once} values that are delivered at once"
            raise _too_large(what, sampling.max_logprob_values)

    def _bad_token_sequences(self, words: list[str], info: CoreInfo) -> list[list[int]] | None:
        """A word is banned both as it is tokenized at the start of a text and as it is after a space."""
        sequences = []
        for word in words:
            bare, spaced = (
                self._tokenizer.encode(lead + word.lstrip(), "sampling.bad_words", add_special_tokens=False)
                for lead in ("", " ")
            )
            if not bare:
                raise _invalid("bad_words has a string that is only white space")
            if len(bare) > MAX_BAD_WORD_TOKENS:
                raise _too_large(f"bad_words has a string of {len(bare)} tokens", MAX_BAD_WORD_TOKENS)
            check_token_ids(bare + spaced, "sampling.bad_words", info)
            sequences += [bare] if spaced[-len(bare) :] == bare else [bare, spaced]
        return sequences or None

    def grammar(
        self, sampling: Sampling, info: CoreInfo, constraint: StructuredOutputs, verbatim: bool = False
    ) -> Grammar:
        if sampling.ignore_eos or not self._eos_token_ids:
            raise _invalid(
                "structured_outputs ends with EOS, so it needs a model with one, and no ignore_eos"
            )
        special = [token for token in self._unmatched_token_ids if token < info.vocabulary_size]
        return build_grammar(constraint, self._config.max_grammar_bytes, special, not verbatim)


def _num_logprobs(top_count: int | None, positions: int) -> int:
    return 0 if top_count is None else (top_count + 1) * positions


def _read_defaults(model: dict[str, Any], model_name: str) -> dict[str, Any]:
    """The model's defaults are validated too, or a bad one would reach the core with every request."""
    defaults: dict[str, Any] = dict(_MODEL_DEFAULTS)
    for name, default in _MODEL_DEFAULTS.items():
        if model.get(name) is not None:
            try:
                defaults[name] = msgspec.convert(model[name], type(default), strict=False)
                _check_range(name, defaults[name], *_RANGES[name])
            except (msgspec.ValidationError, RequestError) as error:
                raise TailraceError(
                    f"correct {name} in the generation config of {model_name!r}: {error}"
                ) from None
    return defaults


def _pickled_processors(sampling: Sampling) -> list[bytes] | None:
    """A callable can only have come from this process. From the wire, only a `Pickled` has been verified."""
    processors = sampling.logits_processors or []
    _check_count("logits_processors", processors, MAX_LOGITS_PROCESSORS)
    pickles = []
    for index, item in enumerate(processors):
        name = f"logits_processors[{index}]"
        pickled = Pickled.of(item, f"sampling.{name}") if callable(item) else item
        if not isinstance(pickled, Pickled):
            raise _invalid(f"{name} must be a callable, or a signed pickle of one")
        pickles.append(pickled.data)
    return pickles or None


def _max_tokens(sampling: Sampling, prompt_length: int, info: CoreInfo) -> int:
    remaining = info.context_limit - prompt_length
    max_tokens = max(1, remaining) if sampling.max_tokens is None else sampling.max_tokens
    if max_tokens > remaining:
        raise too_large(
            f"the prompt's {prompt_length} tokens and sampling.max_tokens {max_tokens} pass the context "
            f"limit of {info.context_limit}: shorten the prompt or lower max_tokens"
        )
    if (sampling.min_tokens or 0) > max_tokens:
        raise _invalid(f"min_tokens is {sampling.min_tokens}, above the {max_tokens} that may be generated")
    return max_tokens


def _check_sampling(sampling: Sampling, config: EngineConfig, info: CoreInfo) -> None:
    for name, bounds in _RANGES.items():
        if (value := getattr(sampling, name)) is not None:
            _check_range(name, value, *bounds)
            if name in ("n", "best_of", "beam_width") and value > config.max_n:
                raise _too_large(f"{name} is {value}", config.max_n)
    _check_strings("stop", stop_strings(sampling), config.max_stop_strings)
    _check_strings("bad_words", sampling.bad_words or [], MAX_BAD_WORDS)
    _check_tokens(sampling, info)


def _check_strings(name: str, texts: list[str], limit: int) -> None:
    _check_count(name, texts, limit)
    for text in texts:
        if not text:
            raise _invalid(f"{name} has an empty string")
        if len(text) > MAX_STOP_LENGTH:
            raise _too_large(f"{name} has a string of {len(text)} characters", MAX_STOP_LENGTH)
        check_unicode(text, f"sampling.{name}")


def _check_tokens(sampling: Sampling, info: CoreInfo) -> None:
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        token_ids = getattr(sampling, name) or ()
        _check_count(
            name, token_ids, MAX_STOP_TOKEN_IDS if name == "stop_token_ids" else info.vocabulary_size
        )
        check_token_ids(token_ids, f"sampling.{name}", info)
    for token_id, bias in (sampling.logit_bias or {}).items():
        _check_range(f"logit_bias[{token_id}]", bias, -100, 100)
    if sampling.allowed_token_ids == []:
        raise _invalid("allowed_token_ids is empty, so no token could be sampled")


def _check_combinations(sampling: Sampling, beams_take: Collection[str]) -> None:
    # A decoder's prompt that -1 would cut leaves no room for an output, and is refused as too long.
    if sampling.truncate_prompt_tokens not in (None, -1):
        raise unsupported(
            "a length in sampling.truncate_prompt_tokens is served only for T5 and BART: shorten the prompt"
        )
    name = "beam_width" if sampling.beam_width else "best_of"
    if (samples := getattr(sampling, name)) and sampling.n and samples < sampling.n:
        raise _invalid(f"{name} is {samples}, below n, which is {sampling.n}")
    if sampling.stop and sampling.detokenize is False:
        raise _invalid("stop needs text, and detokenize is false")
    if sampling.max_tokens == 0 and (sampling.prompt_logprobs is None or sampling.beam_width):
        raise _invalid("max_tokens is 0, which only scores a text: give prompt_logprobs and no beam_width")
    if sampling.beam_width:
        if refused := option_against_beams(sampling, beams_take):
            raise unsupported(f"sampling.{refused} cannot be used with beam_width")
    elif sampling.length_penalty not in (None, 1):
        raise _invalid("length_penalty applies to beam search: give beam_width too")
    elif sampling.early_stopping:
        raise _invalid("early_stopping applies to beam search: give beam_width too")


def _check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN fails this test too.
        bounds = (
            f"at least {lowest}" if highest == 2**63 and value < lowest else f"from {lowest} to {highest}"
        )
        raise _invalid(f"{name} must be {bounds}, not {value}")


def _check_count(name: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise _too_large(f"{name} has {len(items)} items", limit)


def _invalid(problem: str) -> RequestError:
    return invalid(f"sampling.{problem}")


def _too_large(problem: str, limit: int) -> RequestError:
    return too_large(f"sampling.{problem}, and the limit is {limit}")
