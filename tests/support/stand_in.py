"""A STAND-IN for a model, to time and stress host code. It computes nothing, and picks tokens by a formula.

The scheduler and everything above it are real. A prompt that starts with one of the marked tokens makes the
stand-in misbehave.
"""

import os
import signal
import time

from tailrace_engine.messages import CoreInfo
from tailrace_engine.startup import start_core
from tailrace_engine.step_plan import StepResult

STAND_IN = "tests.support.stand_in:stand_in_core"
STEP_SECONDS_VARIABLE = "STAND_IN_STEP_SECONDS"
KILLS_WORKER, RAISES, HANGS = 381, 382, 383
BLOCK_SIZE = 16


def next_token(token_ids):
    """The token is never a special token of the small test checkpoints."""
    return 3 + (token_ids[0] * 101 + token_ids[-1] * 31 + len(token_ids) * 7) % 377


def expected_tokens(prompt, count):
    token_ids = list(prompt)
    for _ in range(count):
        token_ids.append(next_token(token_ids))
    return token_ids[len(prompt) :]


class StandInRunner:
    def __init__(self, checkpoint, config):
        model = checkpoint.read_json("config.json")
        context_limit = config.max_model_len or model["max_position_embeddings"]
        max_seqs = config.max_seqs or 64
        self.info = CoreInfo(
            device="cpu",
            kernels="stand-in",
            vocabulary_size=model["vocab_size"],
            context_limit=context_limit,
            max_seqs=max_seqs,
            max_step_tokens=config.max_step_tokens or 512,
            block_size=BLOCK_SIZE,
            kv_blocks=(config.kv_cache_tokens or max_seqs * context_limit) // BLOCK_SIZE,
            swap_blocks=0,
        )
        self._step_seconds = float(os.environ.get(STEP_SECONDS_VARIABLE, 0))
        self._rows = {}

    def launch(self, plan):
        for row in plan.new_rows:
            self._rows[row.row] = list(row.token_ids)
            self._misbehave(row.token_ids[0])
        sampled = []
        for span in plan.spans:
            if span.samples:
                token_ids = self._rows[span.row]
                sampled.append(next_token(token_ids))
                token_ids.append(sampled[-1])
        if self._step_seconds:
            time.sleep(self._step_seconds)
        return lambda: StepResult(token_ids=sampled)

    def _misbehave(self, first_token):
        if first_token == KILLS_WORKER:
            os.kill(os.getppid(), signal.SIGKILL)
            signal.pause()
        elif first_token == RAISES:
            raise RuntimeError("the stand-in was told to fail")
        elif first_token == HANGS:
            signal.pause()


def stand_in_core(checkpoint, config):
    return start_core(checkpoint, config, StandInRunner(checkpoint, config))
