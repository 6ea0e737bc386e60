"""Redis's FAILOVER, with one address that moves to the new primary while open connections stay behind."""

import asyncio
from contextlib import ExitStack, aclosing

import httpx2
import pytest

from tailrace import AsyncClient
from tailrace.redis_io.connection import connect
from tailrace.redis_io.kv_store import RedisTransport
from tailrace.wire.errors import RedisAccessError
from tests.support.gateway import KEY_FLAGS, USES_COMPLETIONS, GatewayProcess, text_of
from tests.support.raw_queue import KEYS, token_request
from tests.support.redis import FaultyProxy, RedisServer, eventually, wait_until
from tests.support.stand_in import expected_tokens
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

TOKENS = 40


@pytest.fixture
def servers():
    with (
        RedisServer("repl-diskless-sync-delay 0") as old,
        RedisServer(f"replicaof 127.0.0.1 {old.port}") as new,
    ):
        wait_until(lambda: new.call("INFO")["master_link_status"] == "up")
        yield old, new


async def fail_over(old, new):
    """Promote `new` and stop `old` from replicating, so that a reader that stays on `old` sees no more."""
    old.call("FAILOVER")
    await eventually(lambda: old.call("INFO")["master_failover_state"] == "no-failover")
    assert (old.call("INFO")["role"], new.call("INFO")["role"]) == ("slave", "master")
    new.call("ACL", "SETUSER", "default", "-psync", "-sync")
    new.call("CLIENT", "KILL", "TYPE", "replica")


@USES_COMPLETIONS
async def test_open_streams_finish_whole_and_nothing_is_ready_until_the_address_has_moved(
    servers, tiny_model
):
    old, new = servers
    async with FaultyProxy(old) as address, AsyncClient(address.url) as client:
        with ExitStack() as stack:
            gate = stack.enter_context(StepGate())
            options = {"stand_in_step_seconds": 0, "gate": gate, "lease_seconds": 2}
            worker = stack.enter_context(WorkerProcess(address.url, tiny_model, **options))
            gateway = stack.enter_context(GatewayProcess(address.url, *KEY_FLAGS, "--queue=default"))
            await worker.ready()
            openai = stack.enter_context(await asyncio.to_thread(gateway.client))
            probes = stack.enter_context(httpx2.Client(timeout=60, trust_env=False, verify=False))

            async def readiness_is(status):
                urls = f"{worker.url}/readyz", f"{gateway.url}/readyz"
                return all([(await asyncio.to_thread(probes.get, url)).status_code == status for url in urls])

            native, chunks = [], []

            async def read_natively():
                async for delta in await client.stream(token_request([5], TOKENS), timeout=60):
                    native.extend(delta.outputs[0].token_ids)

            def read_through_the_gateway():
                for chunk in openai.completions.create(
                    model="default", prompt=[6], max_tokens=TOKENS, temperature=0, stream=True
                ):
                    chunks.append(chunk)

            async def both_have_begun():
                return native and chunks

            readers = asyncio.gather(read_natively(), asyncio.to_thread(read_through_the_gateway))
            await eventually(lambda: old.call("ZCARD", KEYS.leases) == 2)
            await gate.allow_until(both_have_begun)
            # Each reader waits in XREAD, and so do the worker's listener and its inbox.
            await eventually(lambda: old.call("INFO")["blocked_clients"] >= 4)
            assert await readiness_is(200)

            await fail_over(old, new)
            await gate.allow(3)
            await eventually(lambda: readiness_is(503))
            assert not readers.done()

            address.server = new
            await gate.blocks_in_use()
            gate.open()
            await asyncio.wait_for(readers, 60)
            assert native == expected_tokens([5], TOKENS)
            undisturbed = await client.generate(token_request([6], TOKENS), timeout=60)
            assert undisturbed.outputs[0].token_ids == expected_tokens([6], TOKENS)
            assert text_of(chunks) == undisturbed.text
            await eventually(lambda: readiness_is(200))
            assert (await client.call("stats", timeout=60))[0].error is None


async def test_a_connection_that_was_idle_during_the_failover_and_only_reads_moves_too(servers):
    old, new = servers
    async with FaultyProxy(old) as address, AsyncClient(address.url) as client:
        assert (await client.status()).waiting == 0
        await fail_over(old, new)
        address.server = new
        new.call("XADD", KEYS.requests, "*", "json", "{}")

        async def sees_the_request():
            return (await client.status()).waiting == 1

        await eventually(sees_the_request)


async def test_a_server_that_does_not_tell_its_role_is_left_at_the_first_refused_write():
    with RedisServer('rename-command HELLO ""') as old, RedisServer() as new:
        async with FaultyProxy(old) as address, AsyncClient(address.url, reconnect_seconds=20) as client:
            await client.submit("before")
            old.call("REPLICAOF", "127.0.0.1", new.port)
            address.server = new
            await client.submit("after")
        async with aclosing(connect(new.url)) as redis:
            assert await redis.xlen(KEYS.requests) == 1


async def test_the_kv_store_follows_its_address(servers):
    old, new = servers
    async with FaultyProxy(old) as address:
        store = RedisTransport(address.url, "tailrace", "default", 60)
        await asyncio.to_thread(store.put, {b"before": b"1"})
        await fail_over(old, new)
        address.server = new
        with pytest.raises(RedisAccessError, match="read only"):
            await asyncio.to_thread(store.put, {b"after": b"2"})
        await asyncio.to_thread(store.put, {b"after": b"2"})
        assert await asyncio.to_thread(store.get, [b"before", b"after"], 9) == [b"1", b"2"]
