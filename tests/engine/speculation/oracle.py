"""A proposer for tests, which has seen the answers."""

import random

from tailrace_engine.config import EngineConfig
from tailrace_engine.speculation.costs import StepCosts
from tailrace_engine.speculation.proposer import Draft, Proposer
from tailrace_engine.startup import start_core
from tests.support.checkpoints import VOCABULARY


class Oracle(Proposer):
    """Continues any of the token lists that a sequence is the start of, and is `wrong` that often."""

    def __init__(self, requests, results, wrong=0.0, cost=0.0, step_costs=None):
        pairs = zip(requests, results, strict=True)
        self._known = [r.prompt_token_ids + o.token_ids for r, result in pairs for o in result.outputs]
        self._random, self.wrong, self._cost, self.calls = random.Random(0), wrong, cost, 0
        self._step_costs = step_costs or StepCosts({1: 1.0})

    def measure(self, target, largest):
        return self._step_costs

    def seconds(self, sequences, depth):
        return self._cost * depth

    def propose(self, wanted):
        self.calls += 1
        return {
            sequence: Draft([self._spoil(token) for token in known[len(sequence.token_ids) :][:count]])
            for sequence, count in wanted.items()
            for known in self._known
            if known[: len(sequence.token_ids)] == sequence.token_ids
        }

    def _spoil(self, token):
        return (token + 1) % VOCABULARY if self._random.random() < self.wrong else token


def core_with(rig, proposer, **options):
    defaults = {"device": "cpu", "kv_cache_tokens": 8192, "speculation_backoff": False, "threads": 1}
    defaults["ngram_speculation"] = False
    return start_core(rig.checkpoint, EngineConfig(**defaults | options), proposer=proposer)
