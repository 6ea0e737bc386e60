"""The passes through the core that detect the language, decode a window, and probe a window for speech."""

import hashlib
import math
import zlib
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from tailrace.wire.messages import Output, Request, Sampling
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend.output_processor import GenerationState
from tailrace_engine.frontend.sampling_params import explicit_seed, num_outputs, num_samples
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.messages import CoreRequest, EncoderInput, SamplingParams
from tailrace_engine.multimodal.speech.audio import SAMPLE_RATE, Samples, quietest_moment
from tailrace_engine.multimodal.speech.decoder_prompt import DecoderPrompt, WhisperTokens

FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# These three thresholds are those of Whisper's own decoder.
COMPRESSION_RATIO_THRESHOLD = 2.4
LOGPROB_THRESHOLD = -1.0
NO_SPEECH_THRESHOLD = 0.6

SILENT_AMPLITUDE = 1e-4  # About three steps of 16-bit audio. The model is confident of words even in zeros.
SHORTEST_LOOP_SPLIT_SECONDS = 8
SHORTEST_SPLIT_SECONDS = 4


class Decision(NamedTuple):
    action: Literal["keep", "drop", "probe", "split", "retry"]
    cut: int = 0  # The sample at which to split.


@dataclass(slots=True, kw_only=True)
class Passes:
    """Makes a `GenerationState` for each pass over one request's audio."""

    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tokens: WhisperTokens
    base: CoreRequest
    sampling: Sampling
    prompt: DecoderPrompt
    max_tokens: int | None  # of an output, over all windows
    audio: Samples
    bounds: list[int]  # Window `i` is `audio[bounds[i] : bounds[i + 1]]`.

    @property
    def has_fallback(self) -> bool:
        """Several outputs cannot each have windows of their own, and a forced length is not the model's."""
        sampling, params = self.sampling, self.base.params
        if sampling.stop and num_samples(sampling) > 1:  # The core may run a sample past its stop string.
            return False
        return num_outputs(sampling) == 1 and not (params.min_tokens or params.ignored_eos_token_ids)

    @property
    def retry_temperatures(self) -> list[float]:
        return [each for each in FALLBACK_TEMPERATURES if each > self.base.params.temperature]

    def detect_language(self, progress: list[bytes]) -> GenerationState:
        params = SamplingParams(max_tokens=1, allowed_token_ids=list(self.tokens.languages))
        return self._first_token(0, params, progress)

    def set_language(self, token_id: int) -> None:
        assert self.prompt.language_position is not None
        self.prompt.token_ids[self.prompt.language_position] = token_id
        self.prompt = self.prompt._replace(language_position=None)

    def probe(self, window: int, progress: list[bytes]) -> GenerationState:
        """The logprob of this pass's output is that of the window holding no speech."""
        assert self.tokens.no_speech is not None
        params = SamplingParams(max_tokens=1, allowed_token_ids=[self.tokens.no_speech], logprobs=0)
        return self._first_token(window, params, progress)

    def decode(
        self, window: int, tokens_before: int, progress: list[bytes], retries: int | None
    ) -> GenerationState:
        """With `retries`, the fallback gets one whole result with its logprob. Otherwise it is streamed."""
        sampling, params = self.sampling, self.base.params
        if self.max_tokens is not None:
            params = replace(params, max_tokens=min(params.max_tokens, self.max_tokens - tokens_before))
        if retries is not None:
            params = replace(params, logprobs=params.logprobs or 0)
        if retries:
            sampling = replace(sampling, beam_width=None)
            params = replace(params, temperature=self.retry_temperatures[retries - 1], beam_width=0)
        work = self._core_request(window, self.prompt.token_ids, params, retries or 0)
        work.attach(self.tokens.rules(self.prompt))
        request = Request(sampling=sampling, output="delta" if retries is None else "final")
        return GenerationState(request, work, self.tokenizer, self.checkpoint, progress)

    def _first_token(self, window: int, params: SamplingParams, progress: list[bytes]) -> GenerationState:
        request = Request(sampling=Sampling(detokenize=False))
        work = self._core_request(window, [self.tokens.start], params, 0)
        return GenerationState(request, work, self.tokenizer, self.checkpoint, progress)

    def _core_request(
        self, window: int, prompt: list[int], params: SamplingParams, retries: int
    ) -> CoreRequest:
        audio = self.audio[self.bounds[window] : self.bounds[window + 1]]
        digest = hashlib.sha256(hashlib.sha256(self.base.cache_salt.encode()).digest())
        digest.update(audio.data)
        is_greedy = self.base.params.temperature == 0 and explicit_seed(self.sampling) is None
        seed = 0 if retries and is_greedy else self.base.seed  # A greedy request always gets the same text.
        return replace(
            self.base,
            prompt_token_ids=prompt,
            params=params,
            seed=(seed + (window << 32) + (retries << 56)) % 2**64,  # Positions start again in each pass.
            cache_salt=digest.hexdigest(),
            encoder_input=EncoderInput(digest.digest(), audio),
        )

    def decide(
        self, number: int, retries: int, tokens_before: int, output: Output, probe: Output | None
    ) -> Decision:
        """The fallback: keep a window's output, drop it as a hallucination, or decode the window again.

        `probe` is the output of the window's no-speech pass, if an earlier decision asked for one.
        """
        start, end = self.bounds[number : number + 2]
        if np.abs(self.audio[start:end]).max(initial=0) < SILENT_AMPLITUDE:
            return Decision("drop")
        if isinstance(output.stop_reason, str):  # The core may still run this pass, so none can follow it.
            return Decision("keep")
        if probe is None:
            is_unsure = (output.cumulative_logprob or 0) < LOGPROB_THRESHOLD * len(output.token_ids)
            if is_unsure and self.tokens.no_speech is not None:
                return Decision("probe")
        elif math.exp(probe.cumulative_logprob or 0) > NO_SPEECH_THRESHOLD:
            return Decision("drop")

        loops = self._compression_ratio(output) > COMPRESSION_RATIO_THRESHOLD
        num_tokens = tokens_before + len(output.token_ids)
        ran_out = output.finish_reason == "length" and num_tokens != self.max_tokens
        # Splitting comes first: speech that does repeat itself survives that, but not a higher temperature.
        shortest = SHORTEST_LOOP_SPLIT_SECONDS if loops else SHORTEST_SPLIT_SECONDS
        if (loops or ran_out) and not retries and end - start > shortest * SAMPLE_RATE:
            margin = (end - start) // 4
            return Decision("split", quietest_moment(self.audio, start + margin, end - margin))
        if (loops or (ran_out and retries)) and retries < len(self.retry_temperatures):
            return Decision("retry")
        return Decision("keep")

    def _compression_ratio(self, output: Output) -> float:
        """The ratio is computed from the tokens, since a request may ask for no text."""
        special = self.tokenizer.special_token_ids
        text = b"".join(self.tokenizer.token_bytes(t) for t in output.token_ids if t not in special)
        return len(text) / len(zlib.compress(text))
