import asyncio
import os
import signal
import subprocess
from functools import partial

import pytest

from tailrace.cli import main
from tailrace.control.status import now_ms
from tailrace.redis_io.keys import QueueKeys
from tests.support.raw_queue import KEYS, RawQueue
from tests.support.redis import eventually
from tests.support.terminal import Terminal
from tests.support.workers import TAILRACE


async def add_aged(queue, now, hours, priority):
    fields = {"id": f"aged-{hours}", "json": "{}", "priority": priority}
    await queue.redis.xadd(KEYS.requests, fields, id=f"{now - hours * 3_600_000}-0")


async def test_the_oldest_wait_is_found_whatever_its_priority_and_leaves_out_what_runs(queue, one):
    async def depth():
        waiting, running, _, seconds = (await one.depths())[0]
        return waiting, running, round(seconds / 3600)

    assert (await one.depths())[0] == (0, 0, 0, 0)
    now = await now_ms(queue.redis)
    for hours, priority in ((9, -5), (7, 0), (5, 3), (3, 0), (1, -1)):
        await add_aged(queue, now, hours, priority)
    assert await depth() == (5, 0, 9)
    [oldest] = await one.take(slots=1)
    assert await depth() == (4, 1, 7)
    await one.take(slots=4)
    assert await depth() == (0, 5, 0)
    await queue.redis.xadd(KEYS.requests, {"json": "{}"}, id=f"{now - 3_600_000}-1")
    assert await depth() == (1, 5, 1)
    await one.lapse(oldest)
    assert await depth() == (2, 4, 9)


async def test_top_shows_every_queue_and_keeps_a_workers_text_as_text(queue, one, redis_url, capsys):
    await add_aged(queue, await now_ms(queue.redis), 2, 0)
    await RawQueue(queue.redis, QueueKeys(queue="other")).add("r", {})
    info = one.info
    info.model, info.device, info.url = "[red]m\x1b[2J", "cpu", "http://127.0.0.1:1"
    info.running, info.kv_cache_usage, info.tokens_per_second = 3, 0.25, 41.6
    await one.announce(info)

    async def rows(*flags):
        await asyncio.to_thread(pytest.raises, SystemExit, main, ["top", "--redis", redis_url, *flags])
        printed = capsys.readouterr()
        return [" ".join(line.split()) for line in (printed.out + printed.err).splitlines()]

    shown = await rows()
    assert r"default 1 2.0h 0 0 1 42 [red]m\x1b[2J" in shown
    assert "one default serving cpu 3 25% 42 http://127.0.0.1:1" in shown
    assert any(row.startswith("other 1 ") for row in shown)
    assert (await rows("--queue=new"))[3:] == ["new 0 - 0 0 0 0 -", "", "no live worker"]
    assert await rows("--interval=0") == ["tailrace: --interval must be from 0.1 to 3600, not 0.0"]


async def test_top_follows_changes_on_a_terminal_and_restores_it(queue, redis_url):
    command = [TAILRACE, "top", "--redis", redis_url, "--interval=0.1"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    environment = os.environ | {"TERM": "xterm"}
    with (
        Terminal() as terminal,
        subprocess.Popen(command, stdout=terminal.device, env=environment, preexec_fn=heed_ctrl_c) as top,
    ):
        try:
            await eventually(lambda: terminal.shows(b"no queue"))
            await queue.add("r", {})
            await eventually(lambda: terminal.shows(b"default"))
            top.send_signal(signal.SIGINT)
            await eventually(lambda: terminal.shows(rb"\x1b\[\?1049l") and top.poll() is not None)
            assert top.returncode == 130
        finally:
            top.kill()
