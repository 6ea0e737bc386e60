"""`tailrace top`."""

import asyncio
import sys
import time
from contextlib import aclosing
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from tailrace.cli.options import Namespace, Switch
from tailrace.control.status import QueueDepth, WorkerInfo, each_worker_once, live_workers, queue_depth
from tailrace.redis_io.connection import connect, explaining_errors
from tailrace.redis_io.keys import DEFAULT_NAMESPACE, QueueKeys
from tailrace.redis_io.retry import cancellable
from tailrace.redis_io.url import DEFAULT_URL, redact
from tailrace.routing.routes import Layout, Route, logical_names, read_route
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError, check_option

# A scan for queues visits every key in Redis, so the pause after it is this many times its duration.
_PAUSE_AFTER_SCAN = 50
_WIDTH_OFF_TERMINAL = 1000


def top(
    *,
    redis: str = DEFAULT_URL,
    queue: Annotated[tuple[str, ...], Parameter(negative=())] = (),
    namespace: Namespace = DEFAULT_NAMESPACE,
    interval: float = 1.0,
    once: Switch = False,
) -> None:
    """Watch queues and their workers, until Ctrl-C.

    Parameters
    ----------
    redis
        URL of Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://.
    queue
        A queue to show. Repeatable. Without it, every queue of the namespace is shown.
    interval
        Seconds between refreshes.
    once
        Print the tables and exit, as when the output is not a terminal.
    """
    check_option("interval", interval, 0.1, 3600)
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OFF_TERMINAL)
    is_live = sys.stdout.isatty() and not console.is_dumb_terminal and not once

    async def watch() -> None:
        async with aclosing(connect(redis)) as connection:
            view = _View(connection, redis, namespace, queue)
            tables = await view.read()
            if not is_live:
                console.print(tables)
                return
            with Live(tables, console=console, screen=True, auto_refresh=False) as live:
                while True:
                    await asyncio.sleep(interval)
                    try:
                        live.update(await cancellable(view.read()), refresh=True)
                    except TailraceError as error:
                        live.update(Text(str(error), "red"), refresh=True)

    asyncio.run(watch())


class _View:
    def __init__(self, redis: Any, url: str, namespace: str, names: tuple[str, ...]) -> None:
        self._redis, self._url, self._namespace = redis, url, namespace
        self._names = list(dict.fromkeys(names))
        self._next_scan_at = float("inf") if names else 0.0

    async def read(self) -> Group:
        with explaining_errors(self._url):
            if (started := time.monotonic()) >= self._next_scan_at:
                self._names = await logical_names(self._redis, self._namespace)
                self._next_scan_at = time.monotonic() + _PAUSE_AFTER_SCAN * (time.monotonic() - started)
            return await self._tables()

    async def _tables(self) -> Group:
        queues = _table(["QUEUE"], ["WAITING", "OLDEST", "RUNNING", "DEAD", "WORKERS", "TOKENS/S"], ["MODEL"])
        workers = _table(["WORKER", "QUEUE", "STATE", "DEVICE"], ["RUNNING", "KV", "TOKENS/S"], ["URL"])
        routes = [await read_route(self._redis, QueueKeys(self._namespace, name)) for name in self._names]
        for layout in dict.fromkeys([layout for route in routes for layout in await self._shown(route)]):
            depths = [await queue_depth(self._redis, shard) for shard in layout.shards]
            by_shard = [await live_workers(self._redis, shard) for shard in layout.shards]
            alive = each_worker_once(by_shard)
            rate = sum(worker.tokens_per_second for worker in alive)
            model = alive[0].model if alive else "-"
            _add_row(queues, layout.name, *_counts(depths), len(alive), round(rate), model)
            if len(layout.shards) > 1:
                for number, (depth, serving) in enumerate(zip(depths, by_shard, strict=True)):
                    _add_row(queues, f"  shard {number}", *_counts([depth]), len(serving))
            for worker in alive:
                _add_worker(workers, layout.name, worker)
        aliases = [Text(f"{route.name} -> {route.queues[0].name}") for route in routes if route.is_alias]
        title = Text(f"{self._namespace} at {redact(self._url)}, {time.strftime('%H:%M:%S')}")
        return Group(
            title,
            *aliases,
            "",
            queues if self._names else "no queue",
            "",
            workers if workers.row_count else "no live worker",
        )

    async def _shown(self, route: Route) -> list[Layout]:
        """Leave out earlier queues that never existed, since an alias always lists its own name as one."""
        current, *earlier = route.queues
        return [current, *[queue for queue in earlier if await self._redis.exists(queue.shards[0].requests)]]


def _counts(depths: list[QueueDepth]) -> tuple[object, ...]:
    waiting, running, dead, waits = zip(*depths, strict=True)
    return sum(waiting), _duration(max(waits)) if any(waiting) else "-", sum(running), sum(dead)


def _table(names: list[str], numbers: list[str], last: list[str]) -> Table:
    columns = [
        *(Column(title, overflow="fold") for title in names),
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        *(Column(title, overflow="fold") for title in last),
    ]
    return Table(*columns, box=None, pad_edge=False, collapse_padding=True)


def _add_worker(table: Table, queue: str, worker: WorkerInfo) -> None:
    activity = "serving" if worker.running else "idle"
    state = "draining" if worker.draining else "paused" if worker.paused else activity
    load = (worker.running, f"{worker.kv_cache_usage:.0%}", round(worker.tokens_per_second))
    _add_row(table, worker.name, queue, state, worker.device, *load, worker.url or "-")


def _add_row(table: Table, *cells: object) -> None:
    """The cells are `Text`, so that brackets in a name are not read as markup."""
    table.add_row(*(Text(excerpt(str(cell), 200)) for cell in cells))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f}s"
    return f"{seconds / 60:.0f}m" if seconds < 6000 else f"{seconds / 3600:.1f}h"
