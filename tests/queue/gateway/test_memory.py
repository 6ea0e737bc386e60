"""What keeps a gateway small. `benchmarks/gateway_memory.py` measures how small."""

import asyncio
import subprocess
import sys

from tailrace import AsyncClient, Request
from tailrace.gateway.limits import Admission
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.retry import Link
from tailrace.wire.errors import QueueFullError


def test_a_gateway_starts_without_numpy():
    program = "import sys, tailrace.cli.gateway, tailrace.gateway.server; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


async def test_a_burst_of_several_round_trips_fills_the_queue_in_order(redis_url, redis_client):
    link = Link(redis_url, QueueKeys(), 5)
    async with AsyncClient(redis_url) as client:
        admission = Admission(link, link.keys, client, 600)
        calls = (admission.submit({str(number): Request(prompt="x")}, {}) for number in range(700))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        await admission.aclose()
    await link.aclose()
    assert [type(outcome) for outcome in outcomes] == [type(None)] * 600 + [QueueFullError] * 100
    entries = await redis_client.xrange(link.keys.requests)
    assert [int(fields[b"id"]) for _, fields in entries] == list(range(600))
