"""The real core, which preempts or stalls each request at a chosen token, and logs those events.

A request is identified by its seed. Events are triggered by token counts, so nothing depends on timing.
"""

import os
from collections import Counter, defaultdict
from pathlib import Path

from tailrace_engine.core.engine_core import EngineCore
from tailrace_engine.core.sequence import Status
from tailrace_engine.messages import CoreRequest, SamplingParams
from tailrace_engine.speculation import speculator
from tailrace_engine.startup import start_core

WATCHED_CORE = f"{__name__}:watched_core"
EVENTS_VARIABLE, STALLS_VARIABLE = "WATCHED_CORE_EVENTS", "WATCHED_CORE_STALLS"
MASK_PATIENCE = speculator, "_LEAST_MASK_SECONDS", 30  # Or a busy host drops drafts under a grammar.
_INTRUDER = -1


def watched_core(checkpoint, config):
    """The core factory for a worker, which takes its settings from the environment."""
    setattr(*MASK_PATIENCE)
    return WatchedCore(checkpoint, config, os.environ[EVENTS_VARIABLE], STALLS_VARIABLE in os.environ)


def read_events(path):
    """Each request's events, by seed: some of `drafted`, `accepted`, `swap`, `recompute` and `stalled`."""
    events = defaultdict(set)
    for line in Path(path).read_text().splitlines():
        seed, event = line.split()
        events[int(seed)].add(event)
    return events


class WatchedCore(EngineCore):
    """If `config` sets a preemption mode, an urgent prompt that fills the KV cache preempts each request.

    With `stalls`, each request gets a few tokens and then no more, so a kill finds all of them half done.
    """

    def __init__(self, checkpoint, config, events_path, stalls=False):
        vars(self).update(vars(start_core(checkpoint, config)))
        self._events_path, self._events = events_path, set()
        self._stalls, self._preempts = stalls, config.preemption != "auto"
        self._seeds, self._tokens, self._preempted = {}, Counter(), set()
        self._intruders, self._has_intruder = 0, False
        launch = self.runner.launch

        def watched_launch(plan):
            for sequence in self.scheduler.running:
                if sequence.scheduled_drafts:
                    self._note(sequence.request.key, "drafted")
            for sequence in self.scheduler.waiting:
                if sequence.row >= 0:  # it has run before
                    self._preempted.add(sequence.request.key)
                    self._note(
                        sequence.request.key, "swap" if sequence.status is Status.SWAPPED else "recompute"
                    )
            return launch(plan)

        self.runner.launch = watched_launch

    def add(self, request):
        self._seeds[request.key] = request.seed
        super().add(request)

    def load(self):
        load = super().load()
        load.added -= self._intruders
        return load

    def step(self):
        step = super().step()
        sampled = Counter((u.key, u.index) for u in step.updates if u.token_id is not None or u.beam_round)
        if sampled.pop((_INTRUDER, 0), None):
            self._has_intruder = False
        self._tokens += sampled
        for (key, index), count in sampled.items():
            if count > 1:
                self._note(key, "accepted")
            if self._tokens[key, index] > self._seeds[key] % 7:
                self._disturb(key)
        step.updates = [update for update in step.updates if update.key != _INTRUDER]
        step.displaced = []  # Otherwise a worker would requeue preempted requests, not swap them in.
        return step

    def _disturb(self, key):
        if self._stalls:
            self._note(key, "stalled")
            self.abort(key)
        elif self._preempts and key not in self._preempted and not self._has_intruder:
            self._intruders, self._has_intruder = self._intruders + 1, True
            prompt = [3 + self._intruders] * (self.info.kv_cache_tokens - 1)
            params = SamplingParams(max_tokens=1)
            intruder = CoreRequest(
                key=_INTRUDER, prompt_token_ids=prompt, params=params, outputs={0: []}, priority=-1
            )
            super().add(intruder)

    def _note(self, key, event):
        if key != _INTRUDER and (key, event) not in self._events:
            self._events.add((key, event))
            with open(self._events_path, "a") as file:
                print(self._seeds[key], event, file=file)
