"""The progress bar, notes and summary of a batch, all on standard error."""

import sys
import time
from collections import Counter
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tailrace.batch.output import OutputRow
from tailrace.safe_text import excerpt, for_terminal

_LOG_SECONDS, _REDRAW_SECONDS = 10.0, 0.2
_BAR_WIDTH = 16


def note(message: str) -> None:
    print("tailrace:", for_terminal(" ".join(message.split())), file=sys.stderr)


class Progress:
    """A bar on a terminal or in a notebook, and a line every few seconds anywhere else."""

    def __init__(self, total: int) -> None:
        self.tokens = 0
        self._total = total
        self._done = self._done_before = self._done_at_last_check = 0
        self._failures: Counter[str] = Counter()
        self._first_messages: dict[str, str] = {}
        self._notes: set[str] = set()
        self._started = self._logged_at = time.monotonic()
        self._rate_start = self._started, 0, 0
        self._expects_worker, self._has_worker = False, True
        self._live: Live | None = None
        self._in_notebook = False

    @property
    def is_complete(self) -> bool:
        return self._done == self._total

    @property
    def failed(self) -> int:
        return self._failures.total()

    def count(self, row: OutputRow) -> None:
        self._done += 1
        if row.error:
            self._failures[row.error.code] += 1
            self._first_messages.setdefault(row.error.code, row.error.message)

    def start(self, *, expects_worker: bool) -> None:
        """Rows counted so far are an earlier run's, and no part of the rate."""
        self._done_before = self._done_at_last_check = self._done
        self._expects_worker = expects_worker
        self._started = self._logged_at = time.monotonic()
        self._rate_start = self._started, self._done, 0
        if self._done:
            note(f"resuming: {self._done:,} of {self._total:,} rows are already written")
        self._in_notebook = Console().is_jupyter
        if self._in_notebook:
            self._redraw()
        elif sys.stderr.isatty():
            self._live = Live(console=Console(stderr=True), get_renderable=self._bar, transient=True)
            self._live.start(refresh=True)

    def show(self) -> None:
        if self._in_notebook:
            if time.monotonic() - self._logged_at >= _REDRAW_SECONDS:
                self._redraw()
        elif self._live is None and time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            note(self._status())

    def note_once(self, subject: str, message: str) -> None:
        if subject not in self._notes:
            self._notes.add(subject)
            if self._in_notebook:
                print(file=sys.stderr)
            note(message)

    def set_has_worker(self, has_worker: bool) -> None:
        """The rate counts from the last moment without a worker.

        New rows show that there was one, although a Redis that lost its data lists none for a moment.
        """
        self._has_worker = has_worker or self._done > self._done_at_last_check
        self._done_at_last_check = self._done
        if not self._has_worker:
            self._rate_start = time.monotonic(), self._done, self.tokens
            if not self._expects_worker:
                self.note_once("worker", "the queue has no live worker; start one with `tailrace worker`")

    def stop(self, can_resume: bool = True) -> None:
        """Prints the summary, which counts the rows of earlier runs too."""
        if self._live:
            self._live.stop()
        if self._in_notebook:
            self._redraw(end="\n")
        seconds = time.monotonic() - self._started
        note(
            f"{self._done:,} of {self._total:,} rows written: {self._done - self.failed:,} succeeded, "
            f"{self.failed:,} failed; this run wrote {self._done - self._done_before:,} of them, with "
            f"{self.tokens:,} tokens, in {seconds:.1f} s"
        )
        for code, count in self._failures.most_common():
            example = excerpt(self._first_messages[code], 300)
            note(f"{count:,} failed with {excerpt(code)}, such as {example}")
        if can_resume and not self.is_complete:
            note("run the same command again to go on")

    def _status(self) -> str:
        moment, rows, tokens = self._rate_start
        seconds = max(time.monotonic() - moment, 1e-9)
        rate, token_rate = (self._done - rows) / seconds, (self.tokens - tokens) / seconds
        status = f"{self._done:,}/{self._total:,} rows" + (f", {self.failed:,} failed" if self.failed else "")
        if not rate or not token_rate:
            return status if self._has_worker else f"{status}, waiting for a worker"
        left = timedelta(seconds=round((self._total - self._done) / rate))
        return f"{status}, {rate:,.{1 if rate >= 1 else 3}f} rows/s, {token_rate:,.0f} tokens/s, {left} left"

    def _redraw(self, end: str = "") -> None:
        """Rich needs widgets in a notebook, while every notebook lets a carriage return rewrite a line."""
        self._logged_at = time.monotonic()
        bar = ("█" * (_BAR_WIDTH * self._done // self._total)).ljust(_BAR_WIDTH, "░")
        print(f"\r{bar} {self._status():80}", end=end, file=sys.stderr, flush=True)

    def _bar(self) -> RenderableType:
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(self._total, self._done, width=_BAR_WIDTH), Text(self._status()))
        return grid
