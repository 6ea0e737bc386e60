"""The real core, which can stop serving each request after some tokens, so that it stays half done.

The workers of release 0.1.0 run this file too, so it imports nothing from Tailrace.
"""

import os
import pkgutil
from collections import Counter
from pathlib import Path

STALLING_CORE = "tests.support.stalling_core:stalling_core"
_VARIABLE = "STALLING_CORE"


class Stall:
    """Give a worker `STALLING_CORE` as its core, and `environment` as further variables."""

    def __init__(self, path):
        self._path = Path(path)
        self._path.touch()

    def environment(self, core_factory):
        return {_VARIABLE: f"{core_factory} {self._path}"}

    def after(self, tokens):
        """From now on, drop each request once it has gained that many tokens, or one pooled input."""
        self._path.write_text(str(tokens))


def stalling_core(checkpoint, config):
    factory, path = os.environ[_VARIABLE].split(" ", 1)
    core = pkgutil.resolve_name(factory)(checkpoint, config)
    step, tokens = core.step, Counter()

    def step_and_stall():
        output = step()
        if limit := Path(path).read_text():
            for update in output.updates:
                tokens[update.key, update.index] += update.token_id is not None or bool(update.beam_round)
                if tokens[update.key, update.index] >= int(limit) or update.pooled is not None:
                    core.abort(update.key)
        return output

    core.step = step_and_stall
    return core
