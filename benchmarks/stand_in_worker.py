"""A real worker around the tests' STAND-IN model, which costs nothing, so that only host code is timed.

`python -m benchmarks.stand_in_worker MODEL SEQUENCES [CONTEXT]` serves the Redis in `TAILRACE_REDIS`.
"""

import os
import sys

from tailrace.cli.options import QueueOptions
from tailrace_engine import EngineConfig
from tailrace_worker.options import WorkerOptions
from tailrace_worker.startup import serve
from tests.support.stand_in import STAND_IN

PROMPT_TOKENS = range(48, 380)  # These exclude the tokens that make the stand-in misbehave.


def stand_in_config(model: str, sequences: int, context: int = 8192) -> EngineConfig:
    """Use a GPU's batch sizes, since only with a GPU is host code the bottleneck."""
    return EngineConfig(
        model=model, max_seqs=sequences, max_step_tokens=8192, max_model_len=context, kv_cache_tokens=2**19
    )


if __name__ == "__main__":
    serve(
        QueueOptions(redis=os.environ["TAILRACE_REDIS"]),
        stand_in_config(sys.argv[1], *map(int, sys.argv[2:])),
        WorkerOptions(drain_seconds=0),
        core_factory=STAND_IN,
    )
