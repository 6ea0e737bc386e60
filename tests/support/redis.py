"""Real Redis servers for tests.

TAILRACE_TEST_REDIS_SERVER picks the server's binary. TAILRACE_TEST_REDIS_TOPOLOGY (single, sentinel or
cluster) picks what the `redis_url` fixture points at.
"""

import asyncio
import os
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest
import redis

from tailrace.redis_io.connection import connect
from tailrace.redis_io.private_redis import PrivateRedis, free_port

# The start of a transaction, as a power loss in the middle of a write leaves it in the append-only file.
TORN_WRITE = b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$4\r\ntorn\r\n$5\r\nwrite\r\n*1\r\n$4\r\nEXE"


def wait_until(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, "the condition did not come true in time"
        time.sleep(0.01)


async def eventually(condition, seconds=30):
    """Wait for a function, plain or async, to return something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            value = condition()
            if value := await value if hasattr(value, "__await__") else value:
                return value
            await asyncio.sleep(0.005)


class RedisServer(PrivateRedis):
    """One server with no password. `config` is lines of redis.conf, such as "appendonly yes"."""

    def __init__(self, *config):
        super().__init__(config, executable=os.environ.get("TAILRACE_TEST_REDIS_SERVER"), with_password=False)

    def restart(self):
        """Kill the server and start it on the same port. It comes back empty unless it persists."""
        self.kill()
        self.start()

    def call(self, *command):
        with redis.Redis("127.0.0.1", self.port, protocol=2) as admin:
            return admin.execute_command(*command)

    def empty(self):
        self.call("FLUSHALL")


def mend_append_only_file(file):
    """Cut a torn write off its end, as the manual says to do after a power loss."""
    tool = shutil.which("redis-check-aof") or "valkey-check-aof"
    command = [tool, "--fix", file.with_name("appendonly.aof.manifest")]
    subprocess.run(command, input=b"y\n", capture_output=True, check=True)


def tls_setup(folder):
    """Makes one certificate for both ends. Returns redis.conf lines, a client's URL, and the certificate."""
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    files = f"tls-key-file {key}", f"tls-cert-file {certificate}", f"tls-ca-cert-file {certificate}"
    url = f"rediss://127.0.0.1:{port}?ssl_certfile={certificate}&ssl_keyfile={key}"
    return (f"tls-port {port}", *files), url, certificate


class SentinelServer(RedisServer):
    def _command(self, config_file):
        return [*super()._command(config_file), "--sentinel"]

    def _is_ready(self, log):
        return "+monitor" in log


class SentinelSet(ExitStack):
    """A master, its replica and a sentinel."""

    def __enter__(self):
        with ExitStack() as stack:
            self.master = stack.enter_context(RedisServer("repl-diskless-sync-delay 0"))
            self.replica = stack.enter_context(RedisServer(f"replicaof 127.0.0.1 {self.master.port}"))
            wait_until(lambda: self.replica.call("INFO")["master_link_status"] == "up")
            self.sentinel = stack.enter_context(
                SentinelServer(f"sentinel monitor main 127.0.0.1 {self.master.port} 1")
            )
            self.push(stack.pop_all())
        self.url = f"redis+sentinel://127.0.0.1:{self.sentinel.port}/main"
        return self

    def is_ready_to_fail_over(self):
        return any(b"ok" in fields for fields in self.sentinel.call("SENTINEL", "REPLICAS", "main"))

    def stop_replicating(self):
        """Cut the replica off, so that it falls behind the master."""
        wait_until(self.is_ready_to_fail_over)
        self.master.call("ACL", "SETUSER", "default", "-psync", "-sync")
        self.master.call("CLIENT", "KILL", "TYPE", "replica")

    def fail_over(self):
        """Kill the master, and return once the sentinel names the replica in its place."""
        wait_until(self.is_ready_to_fail_over)
        self.master.kill()
        self.sentinel.call("SENTINEL", "FAILOVER", "main")
        wait_until(lambda: self.sentinel.call("SENTINEL MASTER", "main")["port"] == self.replica.port)
        self.master = self.replica

    def empty(self):
        self.master.empty()


class Cluster(ExitStack):
    """Three masters that share the slots."""

    def __enter__(self):
        bus_ports = [free_port() for _ in range(3)]
        with ExitStack() as stack:
            self.nodes = [
                stack.enter_context(RedisServer("cluster-enabled yes", f"cluster-port {port}"))
                for port in bus_ports
            ]
            for number, node in enumerate(self.nodes):
                node.call("CLUSTER", "SET-CONFIG-EPOCH", number + 1)  # Tied epochs could undo a slot's move.
                node.call("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
                for other, bus_port in zip(self.nodes[:number], bus_ports, strict=False):
                    node.call("CLUSTER", "MEET", "127.0.0.1", other.port, bus_port)
            wait_until(
                lambda: all(b"cluster_state:ok" in node.call("CLUSTER", "INFO") for node in self.nodes)
            )
            self.push(stack.pop_all())
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        return self

    def move_slot_of(self, key):
        """Migrate the slot that holds `key`, which must exist, to another node."""
        slot = self.nodes[0].call("CLUSTER", "KEYSLOT", key)
        target, _, source = sorted(self.nodes, key=lambda node: node.call("CLUSTER", "COUNTKEYSINSLOT", slot))
        target_id = target.call("CLUSTER", "MYID")
        target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source.call("CLUSTER", "MYID"))
        source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.call("CLUSTER", "GETKEYSINSLOT", slot, 100):
            source.call("MIGRATE", "127.0.0.1", target.port, "", 0, 5000, "KEYS", *keys)
        for node in (target, source):
            node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def empty(self):
        for node in self.nodes:
            node.empty()


class FaultyProxy:
    """`async with FaultyProxy(server) as proxy:` forwards `proxy.url` to a `RedisServer`."""

    def __init__(self, server):
        self.server = server
        self.connections_opened = 0
        self.replies_dropped = 0
        self.refusing = False
        self._doomed_commands = []
        self._transports = set()
        self._handlers = set()

    def drop_reply_to(self, marker):
        """The next command with the bytes `marker` runs, but its connection is cut before the reply."""
        self._doomed_commands.append(marker)

    def cut(self):
        """Cut every open connection. New ones are cut too while `refusing` is set."""
        for transport in list(self._transports):
            transport.abort()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self.refusing = True
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._handlers)

    async def _serve(self, from_client, to_client):
        self._handlers.add(asyncio.current_task())
        self.connections_opened += 1
        transports = {to_client.transport}
        doomed = False

        async def forward(reader, writer):
            nonlocal doomed
            with suppress(OSError):
                while (data := await reader.read(2**16)) and not writer.is_closing():
                    if reader is not from_client and doomed:
                        self.replies_dropped += 1
                        break
                    if reader is from_client and self._doomed_commands and self._doomed_commands[0] in data:
                        doomed = self._doomed_commands.pop(0)
                    writer.write(data)
                    await writer.drain()
            for transport in transports:
                transport.abort()

        with suppress(OSError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server.port)
            transports.add(to_server.transport)
            self._transports |= transports
            if not self.refusing:
                await asyncio.gather(forward(from_client, to_server), forward(from_server, to_client))
        for transport in transports:
            transport.abort()
        self._transports -= transports
        self._handlers.discard(asyncio.current_task())


@pytest.fixture(scope="session")
def redis_topology():
    topologies = {"single": RedisServer, "sentinel": SentinelSet, "cluster": Cluster}
    with topologies[os.environ.get("TAILRACE_TEST_REDIS_TOPOLOGY", "single")]() as topology:
        yield topology


@pytest.fixture
def redis_url(redis_topology):
    """An empty Redis. A test that kills or reconfigures a server starts a `RedisServer` of its own."""
    redis_topology.empty()
    return redis_topology.url


@pytest.fixture
async def redis_client(redis_url):
    connection = connect(redis_url)
    yield connection
    await connection.aclose()
