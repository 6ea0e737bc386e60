"""A grammar that all the requests with its text share, and the memory that it takes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from llguidance import LLMatcher

from tailrace_engine.grammar_matcher import Matcher, Vocabulary


@dataclass(eq=False)
class CheckedGrammar:
    """A grammar that is known to be safe to compile in this process."""

    size: int  # in bytes, of each copy of its matcher
    vocabulary: Vocabulary
    compile: Callable[[], LLMatcher]
    _compiled: LLMatcher | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def new_matcher(self) -> Matcher:
        with self._lock:
            self._compiled = compiled = self._compiled or self.compile()
        return Matcher(compiled, self.vocabulary)

    def release(self) -> None:
        self._compiled = None
