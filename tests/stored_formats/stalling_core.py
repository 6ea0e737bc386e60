"""The real core, which stops serving each request after a few tokens, so that it stays half done."""

from collections import Counter

from tailrace_engine.core.engine_core import EngineCore

TOKENS = 6


class StallingCore(EngineCore):
    def __init__(self, checkpoint, config):
        super().__init__(checkpoint, config)
        self._tokens = Counter()

    def step(self):
        step = super().step()
        for update in step.updates:
            self._tokens[update.key, update.index] += update.token_id is not None or bool(update.beam_round)
            if self._tokens[update.key, update.index] == TOKENS or update.pooled is not None:
                self.abort(update.key)
        return step
