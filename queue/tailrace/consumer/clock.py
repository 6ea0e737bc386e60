"""Redis's clock, which stamps each request's arrival, as seen from a host whose own may differ."""

import time


def host_ms() -> int:
    return time.time_ns() // 1_000_000


class RedisClock:
    def __init__(self) -> None:
        self.ahead_ms = 0
        """What to add to a moment on this host's clock to get the same moment on Redis's."""

    def observe(self, redis_ms: int, asked_ms: int) -> None:
        """Redis read `redis_ms` during a call that began at this host's `asked_ms` and has just ended.

        The offset moves only as far as that reading demands, so a slow reply does not make the time jump.
        """
        least, most = redis_ms - host_ms(), redis_ms - asked_ms + 1
        self.ahead_ms = max(least, min(self.ahead_ms, most))

    def now_ms(self) -> int:
        return host_ms() + self.ahead_ms
