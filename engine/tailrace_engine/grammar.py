"""Token masks for structured output. They are computed in threads, so a slow grammar delays only itself."""

import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tailrace.errors import RequestError
from tailrace_engine.checked_grammar import CheckedGrammar
from tailrace_engine.core_messages import Grammar
from tailrace_engine.grammar_matcher import Matcher, Vocabulary
from tailrace_engine.grammar_trial import TooComplexError, Trials, compile_grammar, load_tokenizer
from tailrace_engine.scheduling.sequence import Sequence

BUDGET_BYTES = 512 << 20  # for the matchers of all grammars in use; one request may have half
_LIGHT_BYTES = 1 << 20  # Up to this size a grammar never waits for room, so hogs hold up no ordinary one.
_QUICK_TRIAL_SECONDS = 0.25  # A grammar that needs more CPU time is tried again in the slow lane.
_REMEMBERED_GRAMMARS = 64
_STEP_WAIT_SECONDS = 0.002
_IDLE_WAIT_SECONDS = 0.02
_SLOW_MASK_SECONDS = 0.05
# A mask takes long when it builds lexer states, so its time stands for the memory that a matcher gains.
_GROWING_MASK_SECONDS = 0.003
_GROWTH_SECONDS = 1.0  # for all sequences together
_LEAST_GROWTH_SECONDS = 0.03  # for each


class _State(NamedTuple):
    matcher: Matcher
    mask: bytes
    is_slow: bool
    growth_seconds: float


class Grammars:
    """Keeps each constrained sequence paused until the mask for its next token is ready."""

    def __init__(self, folder: str, vocabulary_size: int) -> None:
        self._tokenizer_file = Path(folder, "tokenizer.json")
        self._vocabulary_size = vocabulary_size
        self._tools = cache(self._load_tools)
        self._loading = threading.Lock()
        # Compiling can take seconds and a mask takes milliseconds, so they do not queue behind each other.
        # Nor does either queue behind a large grammar, or one whose last mask was slow.
        self._slow_lane = ThreadPoolExecutor(4, "grammar-slow")
        self._compilers = ThreadPoolExecutor(8, "grammar-compile")
        self._maskers = ThreadPoolExecutor(2, "grammar-mask")
        self._checks: dict[tuple[Grammar, frozenset[int]], Future[CheckedGrammar]] = {}  # the oldest first
        self._heavy: set[CheckedGrammar] = set()  # those that may be compiled now
        self._starting: list[tuple[Future[CheckedGrammar], list[Sequence]]] = []
        self._holders: dict[Sequence, CheckedGrammar] = {}
        self._states: dict[Sequence, _State] = {}
        self._pending: dict[Future[list[_State]], list[Sequence]] = {}
        self._recent: list[Future[list[_State]]] = []

    def start(self, grammar: Grammar, sequences: list[Sequence]) -> None:
        """Bring a request's sequences up to the tokens that they already have, once the grammar has room."""
        params = sequences[0].request.params
        self._starting.append((self._check(grammar, params.eos_token_ids), sequences))
        for sequence in sequences:
            sequence.paused = True

    def advance(self, parent: Sequence, children: list[Sequence], gained: int = 1) -> None:
        """Each child, of which one is the parent itself, has `gained` tokens since the parent's mask."""
        state = self._states.pop(parent)
        self._holders |= dict.fromkeys(children, self._holders[parent])
        pool = self._slow_lane if state.is_slow else self._maskers
        share = max(_LEAST_GROWTH_SECONDS, _GROWTH_SECONDS / len(self._holders))
        future = pool.submit(_advance, state, [child.token_ids[-gained:] for child in children], share)
        self._pause(children, future)
        if not state.is_slow:
            self._recent.append(future)

    def mask(self, sequence: Sequence) -> bytes:
        return self._states[sequence].mask

    def copy_matcher(self, sequence: Sequence) -> Matcher:
        return self._states[sequence].matcher.deep_copy()

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self._holders.pop(sequence, None)

    def resume_ready(self, idle: bool) -> list[tuple[Sequence, RequestError]]:
        """Unpause the sequences whose masks are done, and return those whose grammar failed."""
        for future, sequences in list(self._pending.items()):
            if all(sequence.finished for sequence in sequences):
                future.cancel()
                del self._pending[future]
        failed = self._start_checked() if self._starting else []
        if not (self._pending or self._starting):
            self._recent = []
            return failed
        if idle:
            checks = [check for check, _ in self._starting if not check.done()]
            awaited: list[Future[Any]] = [*self._pending, *checks]
            wait(awaited, _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        wait(self._recent, _STEP_WAIT_SECONDS)
        self._recent = []
        for future in [future for future in self._pending if future.done()]:
            sequences = self._pending.pop(future)
            if (error := future.exception()) is not None:
                failed.append((sequences[0], _as_request_error(error)))
                continue
            for sequence, state in zip(sequences, future.result(), strict=True):
                if not sequence.finished:
                    self._states[sequence], sequence.paused = state, False
        return failed

    def _pause(self, sequences: list[Sequence], future: Future[list[_State]]) -> None:
        self._pending[future] = sequences
        for sequence in sequences:
            sequence.paused = True

    def _start_checked(self) -> list[tuple[Sequence, RequestError]]:
        """Start the requests whose grammars have passed their check and have room. Returns the failures."""
        failed, starting, self._starting = [], self._starting, []
        for check, all_sequences in starting:
            if not (sequences := [sequence for sequence in all_sequences if not sequence.finished]):
                continue
            try:
                if not check.done():
                    self._starting.append((check, sequences))
                elif (refusal := check.exception()) is not None:
                    # Raising a remembered error would add this frame, and so these sequences, to it.
                    failed.append((sequences[0], _as_request_error(refusal)))
                elif not self._admit(check.result(), sequences):
                    self._starting.append((check, sequences))
            except RequestError as error:
                failed.append((sequences[0], _as_request_error(error)))
        self._trim({check for check, _ in self._starting})
        return failed

    def _admit(self, grammar: CheckedGrammar, sequences: list[Sequence]) -> bool:
        is_heavy = grammar.size > _LIGHT_BYTES
        if is_heavy:
            if (needed := _bytes_of(dict.fromkeys(sequences, grammar))) > BUDGET_BYTES // 2:
                raise RequestError(
                    "too_large",
                    f"sampling.structured_outputs takes {needed >> 20} MiB for these samples, and the limit "
                    f"is {BUDGET_BYTES >> 21} MiB: simplify it, or ask for fewer",
                )
            if _bytes_of(self._holders | dict.fromkeys(sequences, grammar)) > BUDGET_BYTES:
                return False
        self._holders |= dict.fromkeys(sequences, grammar)
        if is_heavy:
            for idle in self._heavy - set(self._holders.values()):
                idle.release()
            self._heavy = {each for each in self._holders.values() if each.size > _LIGHT_BYTES}
        outputs = [sequence.token_ids[sequence.prompt_length :] for sequence in sequences]
        pool = self._slow_lane if is_heavy else self._compilers
        self._pause(sequences, pool.submit(lambda: _branch(grammar.new_matcher(), outputs)))
        return True

    def _check(self, grammar: Grammar, eos_token_ids: frozenset[int]) -> Future[CheckedGrammar]:
        """Equal grammars share one check, and so one compiled form or one refusal."""
        check = self._checks.pop((grammar, eos_token_ids), None)
        if check is None:
            check = Future()
            self._compilers.submit(self._settle, check, grammar, eos_token_ids, is_slow=False)
        self._checks[grammar, eos_token_ids] = check
        return check

    def _trim(self, wanted: set[Future[CheckedGrammar]]) -> None:
        """Forget the checks that nobody waits for any more, and all but the newest of those that are done."""
        for age, (key, check) in enumerate(reversed(list(self._checks.items()))):
            if check not in wanted and (check.cancel() or age >= _REMEMBERED_GRAMMARS):
                del self._checks[key]

    def _settle(
        self, check: Future[CheckedGrammar], grammar: Grammar, eos_token_ids: frozenset[int], is_slow: bool
    ) -> None:
        if check.cancelled():
            return
        with suppress(InvalidStateError):  # It may be cancelled at any moment.
            try:
                with self._loading:
                    trials, vocabulary = self._tools(eos_token_ids)
                seconds = None if is_slow else _QUICK_TRIAL_SECONDS
                text, size = trials.run(grammar.text, grammar.is_source, seconds)
            except Exception as error:
                if isinstance(error, TooComplexError) and not is_slow:
                    self._slow_lane.submit(self._settle, check, grammar, eos_token_ids, is_slow=True)
                else:
                    check.set_exception(_as_request_error(error))
            else:
                compile_it = partial(compile_grammar, vocabulary.tokenizer, text)
                check.set_result(CheckedGrammar(size, vocabulary, compile_it))

    def _load_tools(self, eos_token_ids: frozenset[int]) -> tuple[Trials, Vocabulary]:
        if not self._tokenizer_file.exists():
            raise RequestError("unsupported", "sampling.structured_outputs needs a model with tokenizer.json")
        arguments = str(self._tokenizer_file), self._vocabulary_size, eos_token_ids
        return Trials(*arguments), Vocabulary(load_tokenizer(*arguments))


def _bytes_of(holders: dict[Sequence, CheckedGrammar]) -> int:
    """Each sequence has a copy of its grammar's matcher, as has each beam to come, besides the original."""
    copies = {}
    for sequence, grammar in holders.items():
        width = sequence.request.params.beam_width
        copies[sequence.request.key, 0 if width else sequence.index] = grammar.size * max(width, 1)
    return sum(copies.values()) + sum(grammar.size for grammar in set(holders.values()))


def _advance(state: _State, continuations: list[list[int]], share_seconds: float) -> list[_State]:
    grown = state.growth_seconds
    if grown > share_seconds:
        state.matcher.drop_caches()
        grown = 0.0
    states = _branch(state.matcher, continuations)
    return [each._replace(growth_seconds=grown + each.growth_seconds) for each in states]


def _branch(matcher: Matcher, continuations: list[list[int]]) -> list[_State]:
    """The state after each continuation. The last one takes over `matcher`."""
    matchers = [matcher.deep_copy() for _ in continuations[1:]] + [matcher]
    states = []
    for branch, token_ids in zip(matchers, continuations, strict=True):
        branch.consume_tokens(token_ids)
        started = time.thread_time()
        mask = branch.compute_bitmask()
        if branch.is_error():
            raise ValueError(branch.get_error())
        seconds = time.thread_time() - started
        growth_seconds = seconds if seconds > _GROWING_MASK_SECONDS else 0.0
        states.append(_State(branch, mask, seconds > _SLOW_MASK_SECONDS, growth_seconds))
    return states


def _as_request_error(error: BaseException) -> RequestError:
    """Always a new error, with no traceback, so that it keeps nothing alive and no two requests share it."""
    if isinstance(error, RequestError):
        return RequestError(error.code, error.message)
    return RequestError(
        "invalid_request", f"sampling.structured_outputs: {' '.join(str(error).split())[:300]}"
    )
