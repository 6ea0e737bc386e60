"""Asks the proposer for drafts after each step, and gives the scheduler those that are worth verifying."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate

from tailrace_engine.config import EngineConfig
from tailrace_engine.core.engine_core import EngineCore, Plugin
from tailrace_engine.core.grammars import Grammars
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.sampling.thinking import AnyMatcher
from tailrace_engine.speculation.proposer import USUAL_EVIDENCE, Draft, Proposer
from tailrace_engine.step_plan import StepPlan

_LEAST_GAIN = 1.03  # A smaller gain would be lost in the error of the estimates.
_LEAST_MASK_SECONDS = 0.002
_LEVELS = (1, 2, 3, 4, 6, 8, 12, 16)  # Evidence between two of these counts as the lower.
_PRIOR_WEIGHT = 4  # in draft tokens
_MEMORY = 0.98


class Speculator(Plugin):
    """In its methods, a step has `busy` real tokens and `spare` slots for draft tokens."""

    def __init__(self, proposer: Proposer, core: EngineCore, config: EngineConfig) -> None:
        self.proposer, self._scheduler, self._masks = proposer, core.scheduler, DraftMasks(core.grammars)
        self.costs = proposer.measure(core.runner, core.scheduler.max_samples)
        self._max_step_tokens = core.info.max_step_tokens
        self._step_seconds: list[float] = self.costs.seconds(range(1 + self._max_step_tokens)).tolist()
        self._max_drafts, self._backs_off = config.speculative_tokens, config.speculation_backoff
        self._overall = AcceptanceRates()
        self._rates: dict[int, AcceptanceRates] = {}  # by row
        self._unscored: dict[int, tuple[int, Draft]] = {}  # by row, the last draft and its first position
        self._proposed: list[Sequence] = []
        self._attending = 0.0  # the seconds that the next step's real tokens spend in attention

    def before_schedule(self) -> None:
        """Proposing waits until now, so that the last step's tokens have gone out and its masks are ready."""
        scheduler = self._scheduler
        busy = scheduler.num_ready_tokens()
        ready = [sequence for sequence in scheduler.running if sequence.num_ready_tokens]
        spare = min(self._max_step_tokens - busy, scheduler.max_samples - len(ready))
        if spare <= 0 or not ready:
            return
        self._attending = self._attention_seconds(ready)
        if self._backs_off and not self._best(busy, [(spare, spare, spare * self._attending / len(ready))]):
            return  # Not even drafts that were all accepted would help.
        drafts = self._choose(self._propose(list(filter(_may_draft, ready)), busy, spare), busy, spare)
        constrained = {s: tokens for s, tokens in drafts.items() if s.request.params.grammar is not None}
        patience = max(_LEAST_MASK_SECONDS, self._step_seconds[busy] / 2)
        for sequence, masks in self._masks.after_each(constrained, patience).items():
            sequence.draft_masks, drafts[sequence] = masks, drafts[sequence][: len(masks)]
        for sequence, token_ids in drafts.items():
            sequence.draft_token_ids = token_ids
        self._proposed = list(drafts)

    def after_schedule(self, plan: StepPlan) -> None:
        for sequence in self._proposed:
            sequence.draft_token_ids, sequence.draft_masks = [], []
        self._proposed = []
        for new in plan.new_rows:
            self.proposer.set_row(new)
            self._rates[new.row] = AcceptanceRates(self._overall)
            self._unscored.pop(new.row, None)

    def _propose(self, sequences: list[Sequence], busy: int, spare: int) -> dict[Sequence, Draft]:
        """A draft follows the tokens that the host has read, so it starts with any that are in flight."""
        for sequence in sequences:
            if sequence.row in self._unscored:
                start, draft = self._unscored.pop(sequence.row)
                actual = sequence.token_ids[start : start + len(draft.token_ids)]
                self._rates[sequence.row].score(draft, actual)
        if not sequences or not (depth := self._depth(sequences, busy, spare)):
            return {}
        wanted = {s: s.num_unread_tokens + min(depth, s.max_length - s.num_tokens - 1) for s in sequences}
        drafts = self.proposer.propose(wanted)
        self._unscored |= {s.row: (len(s.token_ids), draft) for s, draft in drafts.items()}
        return drafts

    def _depth(self, sequences: list[Sequence], busy: int, spare: int) -> int:
        """How many tokens to ask for. That must be decided before the proposer's time is spent."""
        if not self._backs_off or not self.proposer.seconds(sequences, 1):
            return min(self._max_drafts, spare)
        depths = range(1, 1 + min(self._max_drafts, spare // len(sequences)))
        chances = [self._rates[s.row].chances(USUAL_EVIDENCE, len(depths)) for s in sequences]
        attending = self._attention_seconds(sequences)
        choices = [
            (depth * len(sequences), gain, depth * attending + self.proposer.seconds(sequences, depth))
            for depth, gain in zip(depths, accumulate(map(sum, zip(*chances, strict=True))), strict=True)
        ]
        depth = self._best(busy, choices)
        if not depth:
            self._overall.fade()
        return depth

    def _choose(self, drafts: dict[Sequence, Draft], busy: int, spare: int) -> dict[Sequence, list[int]]:
        """The likeliest drafts of all sequences, as many as make the step give the most tokens a second."""
        candidates = [
            (chance, s)
            for s, (token_ids, evidence) in drafts.items()
            for chance in self._rates[s.row].chances(evidence, len(token_ids))[s.num_unread_tokens :]
        ]
        candidates = sorted(candidates, key=lambda candidate: -candidate[0])[:spare]
        if self._backs_off:
            gains = accumulate(chance for chance, _ in candidates)
            attending = accumulate(self._attention_seconds([s]) for _, s in candidates)
            choices = zip(range(1, 1 + len(candidates)), gains, attending, strict=True)
            del candidates[self._best(busy, choices) :]
        counts = Counter(sequence for _, sequence in candidates)
        return {s: drafts[s].token_ids[s.num_unread_tokens :][:count] for s, count in counts.items()}

    def _attention_seconds(self, sequences: list[Sequence]) -> float:
        """For one token of each."""
        return self.costs.attention_seconds * sum([s.num_computed_tokens for s in sequences])

    def _best(self, busy: int, choices: Iterable[tuple[int, float, float]]) -> int:
        """Which choice, from 1, gives the step the most tokens a second. 0 if none helps.

        A choice is the slots that it adds, the tokens that it is expected to bring, and its other seconds.
        """
        best, highest = 0, _LEAST_GAIN * busy / (self._step_seconds[busy] + self._attending)
        for number, (slots, gain, seconds) in enumerate(choices, 1):
            rate = (busy + gain) / (self._step_seconds[busy + slots] + self._attending + seconds)
            if rate > highest:
                best, highest = number, rate
        return best


def _may_draft(sequence: Sequence) -> bool:
    """A request's own logits processors may keep state, so they must never see a rejected token."""
    request = sequence.request
    if request.params.beam_width or request.params.logits_processors or request.state_range:
        return False
    return sequence.num_ready_tokens == 1 and sequence.num_tokens + 1 < sequence.max_length


class DraftMasks:
    """A grammar's masks at draft positions. A thread computes them, and a step uses those done in time."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._thread = ThreadPoolExecutor(1, "grammar-ahead")
        self._job: Future[None] | None = None

    def after_each(self, drafts: dict[Sequence, list[int]], seconds: float) -> dict[Sequence, list[bytes]]:
        """The mask after each draft token, up to the first that the grammar rules out."""
        masks: dict[Sequence, list[bytes]] = {sequence: [] for sequence in drafts}
        if drafts and (self._job is None or self._job.done()):
            work = [(self._grammars.copy_matcher(s), drafts[s], masks[s]) for s in drafts]
            self._job = self._thread.submit(_follow, work, time.monotonic() + seconds)
            wait([self._job], seconds)
        return {sequence: done.copy() for sequence, done in masks.items()}


def _follow(work: list[tuple[AnyMatcher, list[int], list[bytes]]], deadline: float) -> None:
    for matcher, token_ids, masks in work:
        for token_id in token_ids:
            if time.monotonic() > deadline or not matcher.try_consume_tokens([token_id]):
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            masks.append(mask)


class AcceptanceRates:
    """How often draft tokens have been accepted lately, by the strength of the evidence for them.

    A sequence's rates start from the `overall` ones, which start from the rule of succession.
    """

    def __init__(self, overall: "AcceptanceRates | None" = None) -> None:
        self._overall = overall
        self._accepted, self._tried = [0.0] * len(_LEVELS), [0.0] * len(_LEVELS)

    def chances(self, evidence: int, count: int) -> list[float]:
        """For each of `count` draft tokens, the chance that it and all before it are accepted."""
        chances, chance = [], 1.0
        for place in range(count):
            chance *= self._rate(_level(evidence + place))
            chances.append(chance)
        return chances

    def score(self, draft: Draft, actual: list[int]) -> None:
        """Learn from the tokens that came, whether or not the draft was verified."""
        for place, (drafted, token_id) in enumerate(zip(draft.token_ids, actual, strict=False)):
            level = _level(draft.evidence + place)
            self._accepted[level] = self._accepted[level] * _MEMORY + (drafted == token_id)
            self._tried[level] = self._tried[level] * _MEMORY + 1
            if drafted != token_id:
                break
        if self._overall:
            self._overall.score(draft, actual)

    def fade(self) -> None:
        """Trust the past a little less, so that a proposer that was given up is tried again some time."""
        self._accepted = [count * _MEMORY for count in self._accepted]
        self._tried = [count * _MEMORY for count in self._tried]

    def _rate(self, level: int) -> float:
        prior = self._overall._rate(level) if self._overall else (_LEVELS[level] + 1) / (_LEVELS[level] + 2)
        return (self._accepted[level] + _PRIOR_WEIGHT * prior) / (self._tried[level] + _PRIOR_WEIGHT)


def _level(evidence: int) -> int:
    return bisect_right(_LEVELS, evidence) - 1
