"""The final hidden states that a generating request asked for, gathered as the core computes them."""

import numpy as np
from msgspec.structs import replace

from tailrace.wire.messages import Sampling
from tailrace_engine.config import EngineConfig
from tailrace_engine.frontend.errors import too_large, unsupported
from tailrace_engine.frontend.sampling_params import num_samples
from tailrace_engine.messages import CoreInfo, CoreRequest

_VALUE_BYTES = 4


class HiddenStates:
    """Sample 0 holds the prompt's rows before its own. The others' rows start where the prompt ends."""

    def __init__(
        self, sampling: Sampling, request: CoreRequest, info: CoreInfo, config: EngineConfig
    ) -> None:
        params, prompt_length, samples = request.params, len(request.prompt_token_ids), num_samples(sampling)
        if params.beam_width:
            raise unsupported("return_hidden_states cannot be used with sampling.beam_width")
        if not params.max_tokens:
            raise unsupported(
                "return_hidden_states needs a token to generate: for a prompt alone, use task embed with "
                "pooling.type all"
            )
        rows = prompt_length + samples * (params.max_tokens - 1)
        check_result_size(rows, info.hidden_size, config, "shorten the prompt, or lower max_tokens or n")
        self._prompt_length, self._width = prompt_length, info.hidden_size
        self._row_bytes = info.hidden_size * _VALUE_BYTES
        self._samples = [bytearray() for _ in range(samples)]

    def add(self, sample: int, rows: bytes) -> None:
        self._samples[sample] += rows

    def request_missing(self, request: CoreRequest) -> CoreRequest:
        """A copy of the request that asks the core for the states that are not here yet."""
        starts = {
            sample: len(self._samples[sample]) // self._row_bytes + (self._prompt_length if sample else 0)
            for sample in request.outputs
        }
        wanted = min(starts.values()), self._prompt_length + request.params.max_tokens
        return replace(request, states_from=starts, state_range=wanted)

    def joined(self, token_counts: dict[int, int]) -> np.ndarray:
        """The prompt's rows, then each given sample's. A last token is never fed back, so it has no row."""
        prompt_end = self._prompt_length * self._row_bytes
        parts = [self._samples[0][:prompt_end]]
        for sample, count in token_counts.items():
            start = 0 if sample else prompt_end
            parts.append(self._samples[sample][start : start + (count - 1) * self._row_bytes])
        return np.frombuffer(b"".join(parts), np.float32).reshape(-1, self._width)


def check_result_size(rows: int, width: int, config: EngineConfig, advice: str) -> None:
    if (size := rows * width * _VALUE_BYTES) > config.max_result_bytes:
        raise too_large(
            f"the result may have {rows} rows of {width} float32 values, which is {size} bytes, and the "
            f"limit is {config.max_result_bytes}: {advice}"
        )
