"""An encoder-decoder's generation config, applied as transformers' `generate` applies it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.checkpoint.model_config import Count
from tailrace_engine.frontend.errors import unsupported
from tailrace_engine.frontend.sampling_params import MAX_BAD_WORD_TOKENS, MAX_NGRAM_SIZE, option_against_beams
from tailrace_engine.messages import SamplingParams

Natural = Annotated[int, msgspec.Meta(ge=0)]

BEAMS_TAKE = ("repetition_penalty", "stop")
"""Generation configs pair beams with this penalty, and a caller who gives a stop may not know of beams."""

# Without a length, transformers stops after 20 tokens, which cuts most answers short. The whole context would
# be a long wait for a model that repeats itself, so an output gets this many, or twice the prompt's.
_LEAST_DEFAULT_TOKENS = 512
_SAMPLING_TOP_K = 50  # transformers' default
_FAMILY_DEFAULTS: dict[str, dict[str, int]] = {
    "bart": {"decoder_start_token_id": 2, "forced_eos_token_id": 2},
}
# These settings would change transformers' output and are not applied. Each has the value that turns it off.
_UNSERVED: dict[str, dict[str, object]] = {
    "any output": {
        **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
        **dict.fromkeys(("penalty_alpha", "token_healing"), 0),
        **dict.fromkeys(("sequence_bias", "begin_suppress_tokens", "forced_decoder_ids", "force_words_ids")),
        **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "stop_strings")),
    },
    "beam search": {"num_beam_groups": 1, "renormalize_logits": False},
    "sampling": {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None},
}


class GenerationConfig(msgspec.Struct, frozen=True, kw_only=True):
    """`SamplingParamsBuilder` reads the temperature, the filters and EOS. Lengths count the start token."""

    decoder_start_token_id: Natural = 0
    forced_bos_token_id: Natural | None = None
    forced_eos_token_id: Natural | Annotated[list[Natural], msgspec.Meta(min_length=1)] | None = None
    do_sample: bool = False
    top_k: int = _SAMPLING_TOP_K
    num_beams: Count = 1
    length_penalty: Annotated[float, msgspec.Meta(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_NGRAM_SIZE)] = 0
    encoder_no_repeat_ngram_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BAD_WORD_TOKENS)] = 0
    min_length: Natural = 0
    min_new_tokens: Natural | None = None
    max_length: Annotated[int, msgspec.Meta(ge=2)] | None = None
    max_new_tokens: Count | None = None
    bad_words_ids: list[Annotated[list[Natural], msgspec.Meta(min_length=1)]] = []
    suppress_tokens: list[Natural] = []
    unserved: dict[str, str] = {}  # a setting that is not applied, by the kind of output that it would change

    def decoder_prompt(self, sampling: Sampling) -> list[int]:
        """A forced first token is part of the output, unless a constraint would have to allow it."""
        if _is_constrained(sampling) and self.forced_bos_token_id is not None:
            return [self.decoder_start_token_id, self.forced_bos_token_id]
        return [self.decoder_start_token_id]

    def fill_in(self, given: Sampling, source_length: int, room: int) -> Sampling:
        """`given` with this config's choices where it makes none. The decoder has `room` for an output."""
        sampling = replace(given)
        if (
            given.best_of == 1 and (given.n or 1) == 1
        ):  # Some clients always send this, which asks for nothing.
            sampling.best_of = None
        if given.max_tokens is None or given.max_tokens_is_default:
            own = self.max_new_tokens or (self.max_length and self.max_length - 1)
            usual = own or max(_LEAST_DEFAULT_TOKENS, 2 * source_length)
            sampling.max_tokens = max(1, min(room, max(usual, given.min_tokens or 0)))
        if given.no_repeat_ngram_size is None and not _is_constrained(given):
            sampling.no_repeat_ngram_size = self.no_repeat_ngram_size
        samples = self._samples(given)
        if given.beam_width is None and self.num_beams > 1 and not samples:
            if option_against_beams(sampling, BEAMS_TAKE) is None:
                sampling.n = given.n or 1
                sampling.beam_width = max(self.num_beams, sampling.n)
        elif given.beam_width == 1 and (given.n or 1) == 1:  # One beam is a greedy search, and can stream.
            sampling.beam_width = sampling.length_penalty = sampling.early_stopping = None
            samples = bool(given.temperature)
        if sampling.beam_width:
            for name in "length_penalty", "early_stopping", "repetition_penalty":
                if getattr(given, name) is None:
                    setattr(sampling, name, getattr(self, name))
        elif not samples:
            sampling.temperature = 0.0
        elif self.do_sample and given.top_k is None:
            sampling.top_k = self.top_k
        kind = "beam search" if sampling.beam_width else "sampling" if samples else ""
        if kind in self.unserved:
            raise unsupported(
                f"the model's generation config sets {self.unserved[kind]} for {kind}, which is not served: "
                "remove it there, or give sampling.beam_width 1 and no temperature for a greedy output"
            )
        return sampling

    def add_rules(self, params: SamplingParams, given: Sampling, source: list[int]) -> SamplingParams:
        """Add the bans and the forced tokens. Where a request constrains its output, that alone decides."""
        if _is_constrained(given):
            return params
        least = max(0, self.min_length - 1) if self.min_new_tokens is None else self.min_new_tokens
        ends = [[token] for token in params.eos_token_ids]
        banned = [word for word in self.bad_words_ids if word not in ends]
        banned += [[token] for token in self.suppress_tokens] + (params.bad_token_sequences or [])
        if size := self.encoder_no_repeat_ngram_size:
            ngrams = zip(*(source[start:] for start in range(size)), strict=False)
            banned += map(list, dict.fromkeys(ngrams))
        eos = self.forced_eos_token_id
        return replace(
            params,
            min_tokens=min(least, params.max_tokens) if given.min_tokens is None else given.min_tokens,
            bad_token_sequences=banned or None,
            forced_bos_token_id=self.forced_bos_token_id,
            forced_eos_token_id=None if given.ignore_eos else min(eos) if isinstance(eos, list) else eos,
        )

    def _samples(self, given: Sampling) -> bool:
        """A request asks for sampling by a temperature, by a filter, or by more outputs than a search has."""
        if given.temperature is not None:
            return given.temperature > 0
        filters = given.top_p not in (None, 1) or (given.top_k or 0) > 0 or bool(given.min_p)
        return self.do_sample or filters or (given.best_of or 1) > 1 or (given.n or 1) > self.num_beams


def _is_constrained(sampling: Sampling) -> bool:
    return sampling.structured_outputs is not None or sampling.allowed_token_ids is not None


def read_generation_config(checkpoint: Checkpoint) -> GenerationConfig:
    """Older checkpoints keep these settings in config.json."""
    model = checkpoint.read_json("config.json")
    model = _FAMILY_DEFAULTS.get(model["model_type"], {}) | model
    stated = checkpoint.read_json("generation_config.json") or model
    settings: dict[str, Any] = {"decoder_start_token_id": model.get("decoder_start_token_id") or 0}
    settings |= {name: value for name, value in stated.items() if value is not None}
    settings["unserved"] = unserved = {
        kind: name
        for kind, neutral in _UNSERVED.items()
        for name, off in neutral.items()
        if settings.get(name, off) not in (off, [], {})
    }
    if name := unserved.get("any output"):
        raise TailraceError(
            f"the generation config of {checkpoint.name!r} sets {name}, which is not served: remove it from "
            "a copy of the model"
        )
    try:
        config = msgspec.convert(settings, GenerationConfig, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = excerpt(str(error), 200)
        raise TailraceError(f"correct the generation config of {checkpoint.name!r}: {problem}") from None
    eos, size = config.forced_eos_token_id, model.get("vocab_size")
    named = [config.decoder_start_token_id, config.forced_bos_token_id or 0, *config.suppress_tokens]
    named += [*(eos if isinstance(eos, list) else [eos or 0]), *map(max, config.bad_words_ids)]
    if isinstance(size, int) and max(named) >= size:
        raise TailraceError(
            f"correct the generation config of {checkpoint.name!r}: its token {max(named)} is outside the "
            f"vocabulary of {size}"
        )
    return config
