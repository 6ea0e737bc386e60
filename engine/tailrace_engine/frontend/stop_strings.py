"""Stop strings, which are matched against text and so never reach the core."""


class StopStrings:
    """Finds stop strings in streamed text, and holds back whatever may turn out to start one."""

    def __init__(self, stops: list[str], include_match: bool) -> None:
        self.matched: str | None = None
        self._stops, self._include_match = stops, include_match
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""

    def push(self, text: str, may_stop: bool) -> str:
        """Returns the text that is safe to send. Once `matched` is set, the output has ended."""
        window = self._held + text
        if may_stop:
            # Of the matches that end in the new text, the first to end wins, then the first listed.
            end = len(window) + 1
            for stop in self._stops:
                start = window.find(stop, max(0, len(self._held) - len(stop) + 1))
                if start >= 0 and start + len(stop) < end:
                    self.matched, end = stop, start + len(stop)
            if self.matched is not None:
                self._held = ""
                return window[: end if self._include_match else end - len(self.matched)]
        hold_from = next(
            (start for start in range(len(window)) if self._starts_a_stop(window, start)), len(window)
        )
        self._held = window[hold_from:]
        return window[:hold_from]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _starts_a_stop(self, window: str, start: int) -> bool:
        if window[start] not in self._first_characters:
            return False
        tail = window[start:]
        return any(stop.startswith(tail) for stop in self._stops)
