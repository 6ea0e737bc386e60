import threading

import pytest

from tailrace.redis_io.kv_store import RedisTransport
from tailrace_engine.kv_transfer import planner, policy, transfers
from tests.support.engines import Rig
from tests.support.kv_stores import PATIENCE_SECONDS, through
from tests.support.redis import RedisServer


class Valve:
    """Holds up a `ValvedTransport`'s reads, and calls `on_read` in the thread of each."""

    def __init__(self):
        self.is_open, self.on_read, self.reads = threading.Event(), lambda: None, 0
        self.is_open.set()


class ValvedTransport(RedisTransport):
    def __init__(self, valve, **arguments):
        super().__init__(**arguments)
        self._valve = valve

    def get(self, keys, most_bytes):
        self._valve.reads += 1
        self._valve.is_open.wait(PATIENCE_SECONDS)
        self._valve.on_read()
        return super().get(keys, most_bytes)


@pytest.fixture
def valve():
    valve = Valve()
    yield valve
    valve.is_open.set()


@pytest.fixture
def valved(store, valve):
    return through(store.url, f"{__name__}:ValvedTransport", valve=valve)


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    """So that no transfer is given up or outlasts `Rig.run`, however loaded the machine. Rests are short."""
    monkeypatch.setattr(planner, "LINGER_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(policy, "_LONGEST_WAIT_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(transfers, "_PROBE_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr("tailrace.redis_io.kv_store.TIMEOUT_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(policy, "REST_SECONDS", 0.05)


@pytest.fixture(scope="session")
def rig(tiny_model):
    return Rig(tiny_model)


@pytest.fixture
def store():
    with RedisServer("maxmemory 256mb") as server:
        yield server
