"""The real core, which also counts the steps that pass a bystander's stream over."""

import os
from pathlib import Path

from tailrace_engine.core import EngineCore

BYSTANDER_TOKENS = 30_001  # A request with this `max_tokens` is the bystander.
REPORT_VARIABLE = "TAILRACE_TEST_MISSED_STEPS"


class BystanderCore(EngineCore):
    """The report gains a byte for each step that gave a bystander no token after its first."""

    _bystander, _has_begun = None, False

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
