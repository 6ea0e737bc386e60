"""The real engine with a pause before each step, so that short requests last long enough to be struck."""

import os
import time
from typing import Any

from tailrace_engine.startup import start_core

PAUSE_VARIABLE = "CHAOS_STEP_SECONDS"
PACED_CORE = f"{__name__}:paced_core"


def paced_core(checkpoint: Any, config: Any) -> Any:
    core: Any = start_core(checkpoint, config)
    step, seconds = core.step, float(os.environ[PAUSE_VARIABLE])

    def step_after_a_pause() -> Any:
        time.sleep(seconds)
        return step()

    core.step = step_after_a_pause
    return core
