"""The passes through the core that detect the language, decode a window, and probe a window for speech."""

import hashlib
from dataclasses import dataclass
from dataclasses import replace as replace_options

from msgspec.structs import replace

from tailrace_engine.checkpoint import Checkpoint
from tailrace_engine.core_messages import AudioWindow, CoreRequest, Extras, SamplingParams, SideWork
from tailrace_engine.generation import Generation
from tailrace_engine.speech.sound import Samples
from tailrace_engine.speech.task_tokens import DecoderPrompt, TaskTokens
from tailrace_engine.text.options import Options
from tailrace_engine.text.tokenizer import Tokenizer

RATE = 16_000
WINDOW_SECONDS = 30
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_ENCODER_POSITIONS = 1500


@dataclass(slots=True, kw_only=True)
class Plan:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    tokens: TaskTokens
    base: CoreRequest
    options: Options
    prompt: DecoderPrompt
    max_tokens: int | None  # of an output, over all windows
    samples: Samples
    bounds: list[int]

    @property
    def has_fallback(self) -> bool:
        """Several outputs cannot each have windows of their own, and a forced length is not the model's."""
        options, params = self.options, self.options.params
        if options.stops and options.samples > 1:  # The core may still run a sample that a string has ended.
            return False
        return options.n == 1 and not (params.min_tokens or params.ignored_eos_token_ids)

    @property
    def retry_temperatures(self) -> list[float]:
        return [each for each in FALLBACK_TEMPERATURES if each > self.options.params.temperature]

    def detection(self, progress: list[bytes]) -> Generation:
        params = SamplingParams(max_tokens=1, allowed_token_ids=list(self.tokens.languages))
        return self._first_token(0, params, progress)

    def probe(self, number: int, progress: list[bytes]) -> Generation:
        """Its output's logprob is that of the window holding no speech."""
        assert self.tokens.no_speech is not None
        params = SamplingParams(max_tokens=1, allowed_token_ids=[self.tokens.no_speech], logprobs=0)
        return self._first_token(number, params, progress)

    def set_language(self, token_id: int) -> None:
        assert self.prompt.language_place is not None
        self.prompt.token_ids[self.prompt.language_place] = token_id
        self.prompt = self.prompt._replace(language_place=None)

    def window(self, number: int, tokens_before: int, progress: list[bytes]) -> Generation:
        """A window that is sent as it is decoded."""
        options = replace_options(self.options, params=self._window_params(tokens_before))
        return self._generation(number, self.prompt.token_ids, options, progress)

    def attempt(self, number: int, tokens_before: int, retries: int, progress: list[bytes]) -> Generation:
        """A window that gives one whole result, with its logprob, to be judged."""
        params, samples = self._window_params(tokens_before), self.options.samples
        params = replace(params, logprobs=params.logprobs or 0)
        if retries:
            samples = 1 if params.beam_width else samples
            params = replace(params, temperature=self.retry_temperatures[retries - 1], beam_width=0)
        options = replace_options(self.options, params=params, samples=samples)
        return self._generation(number, self.prompt.token_ids, options, progress, retries, is_whole=True)

    def _window_params(self, tokens_before: int) -> SamplingParams:
        params = self.options.params
        if self.max_tokens is None:
            return params
        return replace(params, max_tokens=min(params.max_tokens, self.max_tokens - tokens_before))

    def _first_token(self, number: int, params: SamplingParams, progress: list[bytes]) -> Generation:
        options = replace_options(
            self.options, params=params, samples=1, n=1, stops=[], detokenize=False, reports_logprobs=False
        )
        return self._generation(number, [self.tokens.start], options, progress)

    def _generation(
        self,
        number: int,
        prompt: list[int],
        options: Options,
        progress: list[bytes],
        retries: int = 0,
        *,
        is_whole: bool = False,
    ) -> Generation:
        samples = self.samples[self.bounds[number] : self.bounds[number + 1]]
        digest = hashlib.sha256(hashlib.sha256(self.base.cache_salt.encode()).digest())
        digest.update(samples.data)
        is_greedy = self.options.params.temperature == 0 and self.options.seed is None
        seed = 0 if retries and is_greedy else self.base.seed  # A greedy request always gets the same text.
        request = replace(
            self.base,
            prompt_token_ids=prompt,
            params=options.params,
            seed=(seed + (number << 32) + (retries << 56)) % 2**64,  # Positions start again in each pass.
            cache_salt=digest.hexdigest(),
            extras=Extras(audio=AudioWindow(digest.digest(), samples)),
            side_work=(SideWork(0, 1, _ENCODER_POSITIONS),),
        )
        picks_at_the_end = options.params.beam_width or options.samples > options.n
        options = replace_options(
            options, kind="final" if picks_at_the_end or is_whole else "delta", returns_token_matrix=False
        )
        return Generation(request, options, self.tokenizer, self.checkpoint, progress)
