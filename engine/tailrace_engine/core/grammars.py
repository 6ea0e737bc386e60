"""The grammar manager, which computes token masks in threads so that a slow grammar delays only itself."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from tailrace.wire.errors import RequestError
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.messages import Grammar, Thinking
from tailrace_engine.sampling.grammar_compiler import CompiledGrammar, GrammarCompiler, as_request_error
from tailrace_engine.sampling.thinking import AnyMatcher, ThinkingMatcher

BUDGET_BYTES = 512 << 20  # All matchers in use share this much memory, and one request may take half.
_LIGHT_BYTES = 1 << 20  # A grammar up to this size is always admitted, so large ones cannot delay it.
_STEP_WAIT_SECONDS = 0.002  # A step waits this long for the masks that the previous step asked for.
_IDLE_WAIT_SECONDS = 0.02
_SLOW_MASK_SECONDS = 0.05
# A mask is slow when it builds lexer states, so its time is a measure of the memory that a matcher gains.
# A matcher drops its caches when its slow masks have used up its share of `_GROWTH_SECONDS`.
_GROWING_MASK_SECONDS = 0.003
_GROWTH_SECONDS = 1.0  # shared among all sequences
_LEAST_GROWTH_SECONDS = 0.03  # the smallest share


class _State(NamedTuple):
    matcher: AnyMatcher
    mask: bytes
    is_slow: bool
    growth_seconds: float


class Grammars:
    """Keeps each constrained sequence paused until the mask for its next token is ready."""

    def __init__(self, folder: str, vocabulary_size: int) -> None:
        # Compiling can take seconds and a mask takes milliseconds, so each has its own pool. A third pool
        # takes large grammars, and those whose last mask was slow.
        self._slow_pool = ThreadPoolExecutor(4, "grammar-slow")
        self._compile_pool = ThreadPoolExecutor(8, "grammar-compile")
        self._mask_pool = ThreadPoolExecutor(2, "grammar-mask")
        self._compiler = GrammarCompiler(folder, vocabulary_size, self._compile_pool, self._slow_pool)
        self._heavy: set[CompiledGrammar] = set()  # the large grammars that may hold a compiled form
        self._starting: list[tuple[Future[CompiledGrammar], list[Sequence]]] = []
        self._grammar_of: dict[Sequence, CompiledGrammar] = {}
        self._states: dict[Sequence, _State] = {}
        self._pending: dict[Future[list[_State]], list[Sequence]] = {}
        self._recent: list[Future[list[_State]]] = []  # the quick masks submitted in this step

    def start(self, grammar: Grammar, sequences: list[Sequence]) -> None:
        """Pause a new request's sequences until its grammar is compiled and has read their output."""
        params = sequences[0].request.params
        eos_token_ids = params.eos_token_ids | params.ignored_eos_token_ids
        check = self._compiler.submit(Grammar(grammar.text, grammar.is_source), eos_token_ids)
        self._starting.append((check, sequences))
        for sequence in sequences:
            sequence.awaits_grammar = True

    def advance(self, parent: Sequence, children: list[Sequence], gained: int = 1) -> None:
        """Start on the next mask of each child, which has `gained` tokens since the parent's mask.

        The parent is one of the children. Only beam search gives it others.
        """
        state = self._states.pop(parent)
        self._grammar_of |= dict.fromkeys(children, self._grammar_of[parent])
        pool = self._slow_pool if state.is_slow else self._mask_pool
        share = max(_LEAST_GROWTH_SECONDS, _GROWTH_SECONDS / len(self._grammar_of))
        future = pool.submit(_advance, state, [child.token_ids[-gained:] for child in children], share)
        self._pause(children, future)
        if not state.is_slow:
            self._recent.append(future)

    def mask(self, sequence: Sequence) -> bytes:
        return self._states[sequence].mask

    def copy_matcher(self, sequence: Sequence) -> AnyMatcher:
        return self._states[sequence].matcher.deep_copy()

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        self._grammar_of.pop(sequence, None)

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
                failed.append((sequences[0], as_request_error(error)))
                continue
            for sequence, state in zip(sequences, future.result(), strict=True):
                if not sequence.finished:
                    self._states[sequence], sequence.awaits_grammar = state, False
        return failed

    def _pause(self, sequences: list[Sequence], future: Future[list[_State]]) -> None:
        self._pending[future] = sequences
        for sequence in sequences:
            sequence.awaits_grammar = True

    def _start_checked(self) -> list[tuple[Sequence, RequestError]]:
        """Start the requests whose grammars passed the sandbox and fit the budget. Returns the failures."""
        failed, starting, self._starting = [], self._starting, []
        for check, all_sequences in starting:
            if not (sequences := [sequence for sequence in all_sequences if not sequence.finished]):
                continue
            try:
                if not check.done():
                    self._starting.append((check, sequences))
                elif (refusal := check.exception()) is not None:
                    # Raising a cached error would add this frame to it, and keep these sequences alive.
                    failed.append((sequences[0], as_request_error(refusal)))
                elif not self._admit(check.result(), sequences):
                    self._starting.append((check, sequences))
            except RequestError as error:
                failed.append((sequences[0], as_request_error(error)))
        self._compiler.trim({check for check, _ in self._starting})
        return failed

    def _admit(self, grammar: CompiledGrammar, sequences: list[Sequence]) -> bool:
        is_heavy = grammar.size > _LIGHT_BYTES
        if is_heavy:
            if (needed := _bytes_of(dict.fromkeys(sequences, grammar))) > BUDGET_BYTES // 2:
                raise RequestError(
                    "too_large",
                    f"sampling.structured_outputs takes {needed >> 20} MiB for these samples, and the limit "
                    f"is {BUDGET_BYTES >> 21} MiB: simplify it, or ask for fewer",
                )
            if _bytes_of(self._grammar_of | dict.fromkeys(sequences, grammar)) > BUDGET_BYTES:
                return False
        self._grammar_of |= dict.fromkeys(sequences, grammar)
        if is_heavy:
            for idle in self._heavy - set(self._grammar_of.values()):
                idle.release()
            self._heavy = {each for each in self._grammar_of.values() if each.size > _LIGHT_BYTES}
        outputs = [sequence.token_ids[sequence.prompt_length :] for sequence in sequences]
        pool = self._slow_pool if is_heavy else self._compile_pool
        source = sequences[0].request.params.grammar
        thinking = source.thinking if source else None
        self._pause(sequences, pool.submit(lambda: _branch(_new_matcher(grammar, thinking), outputs)))
        return True


def _new_matcher(grammar: CompiledGrammar, thinking: Thinking | None) -> AnyMatcher:
    matcher = grammar.new_matcher()
    return matcher if thinking is None else ThinkingMatcher(matcher, thinking)


def _bytes_of(grammar_of: dict[Sequence, CompiledGrammar]) -> int:
    """The memory of each grammar's matcher, and of a copy for each sequence and each future beam."""
    copies = {}
    for sequence, grammar in grammar_of.items():
        width = sequence.request.params.beam_width
        copies[sequence.request.key, 0 if width else sequence.index] = grammar.size * max(width, 1)
    return sum(copies.values()) + sum(grammar.size for grammar in set(grammar_of.values()))


def _advance(state: _State, continuations: list[list[int]], share_seconds: float) -> list[_State]:
    grown = state.growth_seconds
    if grown > share_seconds:
        state.matcher.drop_caches()
        grown = 0.0
    states = _branch(state.matcher, continuations)
    return [each._replace(growth_seconds=grown + each.growth_seconds) for each in states]


def _branch(matcher: AnyMatcher, continuations: list[list[int]]) -> list[_State]:
    """The state after each continuation. The last state reuses `matcher`, and the others copy it."""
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
