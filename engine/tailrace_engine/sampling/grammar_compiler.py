"""Checks each new grammar in the sandbox, and caches the outcome for all requests with the same grammar."""

import threading
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from functools import cache
from pathlib import Path

from llguidance import LLMatcher

from tailrace.wire.errors import RequestError
from tailrace_engine.messages import Grammar
from tailrace_engine.sampling.grammar_matcher import Matcher, Vocabulary
from tailrace_engine.sampling.grammar_sandbox import Sandbox, TooComplexError, compile_grammar, load_tokenizer

_QUICK_CHECK_SECONDS = 0.25  # A grammar that needs more CPU time is checked again in the slow pool.
_CACHED_GRAMMARS = 64


class CompiledGrammar:
    """A grammar that passed the sandbox. This process compiles it when a matcher is first needed."""

    def __init__(self, text: str, size: int, vocabulary: Vocabulary) -> None:
        self.size = size  # the bytes that each copy of its matcher takes
        self._text, self._vocabulary, self._lock = text, vocabulary, threading.Lock()
        self._compiled: LLMatcher | None = None

    def new_matcher(self) -> Matcher:
        with self._lock:
            compiled = self._compiled or compile_grammar(self._vocabulary.tokenizer, self._text)
            self._compiled = compiled
        return Matcher(compiled, self._vocabulary)

    def release(self) -> None:
        """Free the compiled form, which `new_matcher` makes again if it is needed."""
        self._compiled = None


class GrammarCompiler:
    def __init__(self, folder: str, vocabulary_size: int, pool: Executor, slow_pool: Executor) -> None:
        self._tokenizer_file, self._vocabulary_size = Path(folder, "tokenizer.json"), vocabulary_size
        self._pool, self._slow_pool = pool, slow_pool
        self._backend, self._loading = cache(self._load_backend), threading.Lock()
        self._cache: dict[tuple[Grammar, frozenset[int]], Future[CompiledGrammar]] = {}  # the oldest first

    def submit(self, grammar: Grammar, eos_token_ids: frozenset[int]) -> Future[CompiledGrammar]:
        """Equal grammars share one future, and so one compiled form or one error."""
        future = self._cache.pop((grammar, eos_token_ids), None)
        if future is None:
            future = Future()
            self._pool.submit(self._check, future, grammar, eos_token_ids, is_slow=False)
        self._cache[grammar, eos_token_ids] = future
        return future

    def trim(self, awaited: set[Future[CompiledGrammar]]) -> None:
        """Of the futures that are not `awaited`, cancel the unfinished, and keep only the newest finished."""
        for age, (key, future) in enumerate(reversed(list(self._cache.items()))):
            if future not in awaited and (future.cancel() or age >= _CACHED_GRAMMARS):
                del self._cache[key]

    def _check(
        self, future: Future[CompiledGrammar], grammar: Grammar, eos_token_ids: frozenset[int], is_slow: bool
    ) -> None:
        if future.cancelled():
            return
        with suppress(InvalidStateError):  # `trim` may cancel the future at any moment.
            try:
                with self._loading:
                    sandbox, vocabulary = self._backend(eos_token_ids)
                seconds = None if is_slow else _QUICK_CHECK_SECONDS
                text, size = sandbox.check(grammar.text, grammar.is_source, seconds)
            except Exception as error:
                if isinstance(error, TooComplexError) and not is_slow:
                    self._slow_pool.submit(self._check, future, grammar, eos_token_ids, is_slow=True)
                else:
                    future.set_exception(as_request_error(error))
            else:
                future.set_result(CompiledGrammar(text, size, vocabulary))

    def _load_backend(self, eos_token_ids: frozenset[int]) -> tuple[Sandbox, Vocabulary]:
        if not self._tokenizer_file.exists():
            raise RequestError("unsupported", "sampling.structured_outputs needs a model with tokenizer.json")
        arguments = str(self._tokenizer_file), self._vocabulary_size, eos_token_ids
        return Sandbox(*arguments), Vocabulary(load_tokenizer(*arguments))


def as_request_error(error: BaseException) -> RequestError:
    """Always a new error, with no traceback, so that it keeps nothing alive and no two requests share it."""
    if isinstance(error, RequestError):
        return RequestError(error.code, error.message)
    if "NoExtensionBias" in str(error):  # This is llguidance's word for an empty mask.
        error = ValueError("the model's vocabulary has no token for the text that must come next")
    return RequestError(
        "invalid_request", f"sampling.structured_outputs: {' '.join(str(error).split())[:300]}"
    )
