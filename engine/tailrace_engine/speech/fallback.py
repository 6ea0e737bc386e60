"""Whether a window's output is kept, or dropped as invented, or the window is decoded again."""

import math
import zlib
from typing import Literal, NamedTuple

import numpy as np

from tailrace.messages import Output
from tailrace_engine.speech.plan import RATE, Plan
from tailrace_engine.speech.sound import quietest_moment

# These three thresholds are those of Whisper's own decoder.
COMPRESSION_RATIO_THRESHOLD = 2.4
LOGPROB_THRESHOLD = -1.0
NO_SPEECH_THRESHOLD = 0.6

SILENT_AMPLITUDE = 1e-4  # About three steps of 16-bit sound. The model is confident of words even in zeros.
SHORTEST_LOOP_SPLIT_SECONDS = 8
SHORTEST_SPLIT_SECONDS = 4


class Verdict(NamedTuple):
    action: Literal["keep", "drop", "probe", "split", "retry"]
    cut: int = 0  # The sample at which to split.


def judge(
    plan: Plan, number: int, retries: int, tokens_before: int, output: Output, probe: Output | None
) -> Verdict:
    """`probe` is the output of the window's no-speech pass, if a verdict has asked for one."""
    start, end = plan.bounds[number : number + 2]
    if np.abs(plan.samples[start:end]).max(initial=0) < SILENT_AMPLITUDE:
        return Verdict("drop")
    if isinstance(output.stop_reason, str):  # The core may still be running this pass, so none can follow it.
        return Verdict("keep")
    if probe is None:
        is_unsure = (output.cumulative_logprob or 0) < LOGPROB_THRESHOLD * len(output.token_ids)
        if is_unsure and plan.tokens.no_speech is not None:
            return Verdict("probe")
    elif math.exp(probe.cumulative_logprob or 0) > NO_SPEECH_THRESHOLD:
        return Verdict("drop")

    loops = _compression_ratio(plan, output) > COMPRESSION_RATIO_THRESHOLD
    ran_out = output.finish_reason == "length" and tokens_before + len(output.token_ids) != plan.max_tokens
    # Splitting comes first, because speech that does repeat itself survives it, but not a higher temperature.
    shortest = SHORTEST_LOOP_SPLIT_SECONDS if loops else SHORTEST_SPLIT_SECONDS
    if (loops or ran_out) and not retries and end - start > shortest * RATE:
        margin = (end - start) // 4
        return Verdict("split", quietest_moment(plan.samples, RATE, start + margin, end - margin))
    if (loops or (ran_out and retries)) and retries < len(plan.retry_temperatures):
        return Verdict("retry")
    return Verdict("keep")


def _compression_ratio(plan: Plan, output: Output) -> float:
    """From the tokens, since a request may ask for no text."""
    special = plan.tokenizer.special_token_ids
    text = b"".join(plan.tokenizer.token_bytes(token) for token in output.token_ids if token not in special)
    return len(text) / len(zlib.compress(text))
