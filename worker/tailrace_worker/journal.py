"""Tells the log and the recorder what becomes of each request."""

import re

import structlog

from tailrace.consumer import Action, Claim
from tailrace.messages import Result, Usage
from tailrace_worker.monitoring.recorder import Recorder
from tailrace_worker.tracebacks import where_raised

# An error's message gives a value of the caller's, or another library's words, only after one of these.
_QUOTATION = re.compile(r"""(?<!\w)b?'|["`]|: |, not | \(""")


class Journal:
    """No line holds all of an error's message, which may quote the prompt."""

    def __init__(self, worker_name: str, recorder: Recorder) -> None:
        self.started, self.stepped = recorder.started, recorder.stepped  # too frequent to log
        self._recorder = recorder
        self._log = structlog.get_logger().bind(worker=worker_name)

    def claimed(self, claim: Claim) -> None:
        if claim.isolated and not claim.verdict:
            self._log.warning("running a request alone", request=claim.id, attempts=claim.attempts)
        elif claim.progress_length and not claim.verdict:
            self._log.info("resuming", request=claim.id, attempts=claim.attempts)
        else:
            self._log.debug("claimed", request=claim.id, attempts=claim.attempts)
        self._recorder.claimed(claim)

    def ended(self, claim: Claim, last: Result) -> None:
        usage = last.usage or Usage()
        self._log.info(
            "finished",
            request=claim.id,
            outcome=last.error.code if last.error else "finished",
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            attempts=claim.attempts,
            **({"cause": _own_words(last.error.message)} if last.error else {}),
        )
        self._recorder.ended(claim, last)

    def released(self, claim: Claim, action: Action) -> None:
        self._log.info("released", request=claim.id, action=action)
        self._recorder.released(claim, action)

    def lost(self, claim: Claim) -> None:
        self._log.warning("lease lost", request=claim.id)
        self._recorder.released(claim, "lease_lost")

    def faulted(self, claim: Claim, error: Exception) -> None:
        self._log.error("fault in the worker", request=claim.id, error=where_raised(error))


def _own_words(message: str) -> str:
    """The start of a message, up to where it may begin to quote the request."""
    start, *rest = _QUOTATION.split(message, maxsplit=1)
    return f"{start.rstrip()} ..." if rest else start
