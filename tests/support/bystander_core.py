"""The real engine core, which also counts the steps in which another tenant's stream gets no token."""

import os
from pathlib import Path

from tailrace_engine.core.engine_core import EngineCore
from tailrace_engine.startup import start_core

BYSTANDER_TOKENS = 30_001  # A request with this `max_tokens` is the bystander.
REPORT_VARIABLE = "TAILRACE_TEST_MISSED_STEPS"


class BystanderCore(EngineCore):
    """Appends a byte to the report file for each step that skips the bystander after its first token."""

    def __init__(self, checkpoint, config):
        vars(self).update(vars(start_core(checkpoint, config)))
        self._bystander, self._has_begun = None, False

    def add(self, request):
        if request.params.max_tokens == BYSTANDER_TOKENS:
            self._bystander, self._has_begun = request.key, False
        super().add(request)

    def abort(self, key, index=None):
        if key == self._bystander:
            self._bystander, self._has_begun = None, False
        super().abort(key, index)

    def step(self):
        step = super().step()
        if any(update.key == self._bystander and update.token_id is not None for update in step.updates):
            self._has_begun = True
        elif self._has_begun:
            with Path(os.environ[REPORT_VARIABLE]).open("ab") as report:
                report.write(b".")
        return step
