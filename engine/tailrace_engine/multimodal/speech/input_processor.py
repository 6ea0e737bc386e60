"""Validates a request to a speech model, and loads its audio."""

from msgspec.structs import replace

from tailrace.wire.messages import Request, Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import invalid, unsupported
from tailrace_engine.frontend.sampling_params import SamplingParamsBuilder
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreInfo, CoreRequest
from tailrace_engine.multimodal.speech.audio import SAMPLE_RATE, WINDOW_SECONDS, load_audio, window_bounds
from tailrace_engine.multimodal.speech.decoder_prompt import WhisperTokens
from tailrace_engine.multimodal.speech.output_processor import TranscriptionState
from tailrace_engine.multimodal.speech.passes import Passes

_SERVED_FIELDS = {
    *("audio", "transcription", "prompt", "prompt_token_ids", "task", "sampling", "output"),
    *("return_token_matrix", "cache_salt", "trace_headers"),
}
_UNSUPPORTED_OPTIONS = ("prompt_logprobs", "structured_outputs")
_SINGLE_WINDOW_OPTIONS = ("stop", "min_tokens", "ignore_eos")  # Each window would apply these separately.


class SpeechProcessor:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig, tokenizer: Tokenizer) -> None:
        self._checkpoint, self._tokenizer = checkpoint, tokenizer
        self._tokens = WhisperTokens(checkpoint, tokenizer)
        self._params = SamplingParamsBuilder(checkpoint, config, tokenizer)
        self._max_seconds = config.max_audio_seconds

    def process(
        self, request: Request, base: CoreRequest, info: CoreInfo, progress: list[bytes]
    ) -> TranscriptionState:
        _check_fields(request)
        prompt = self._tokens.decoder_prompt(request, info)
        audio = load_audio(request.audio, self._max_seconds)
        given = request.sampling or Sampling()
        sampling = replace(given, n=1 if given.n is None else given.n)
        if given.temperature is None:
            sampling.temperature = 0.0
        if len(audio) > WINDOW_SECONDS * SAMPLE_RATE:
            _check_for_windows(sampling)
            if given.max_tokens is not None:  # The limit covers all windows, so it may exceed the context.
                remaining = info.context_limit - len(prompt.token_ids)
                sampling.max_tokens = min(given.max_tokens, max(1, remaining))
        params = self._params.build(replace(request, sampling=sampling), len(prompt.token_ids), info)
        passes = Passes(
            checkpoint=self._checkpoint,
            tokenizer=self._tokenizer,
            tokens=self._tokens,
            base=replace(base, params=params),
            sampling=sampling,
            prompt=prompt,
            max_tokens=given.max_tokens,
            audio=audio,
            bounds=window_bounds(audio),
        )
        return TranscriptionState(request, passes, progress)


def _check_fields(request: Request) -> None:
    if request.task not in (None, "generate"):
        raise unsupported(f"task {request.task} is not served by a speech model")
    if request.audio is None:
        raise invalid("the request has no audio, and this model transcribes speech")
    for field in request.__struct_fields__:
        value = getattr(request, field)
        if field not in _SERVED_FIELDS and value is not None and value is not False:
            raise unsupported(f"{field} cannot be used with audio")
    for name in _UNSUPPORTED_OPTIONS:
        if getattr(request.sampling, name, None) is not None:
            raise unsupported(f"sampling.{name} cannot be used with audio")


def _check_for_windows(sampling: Sampling) -> None:
    refused = [name for name in _SINGLE_WINDOW_OPTIONS if getattr(sampling, name)]
    if (sampling.n or 1) > 1:
        refused.append("n above 1")
    if refused:
        raise unsupported(f"sampling.{refused[0]} cannot be used with audio over {WINDOW_SECONDS} s")
