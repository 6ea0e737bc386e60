"""Whatever the store does, a request gets the same output."""

import asyncio
import threading
import time

import pytest

from tailrace.redis_io.kv_store import RedisTransport, check_store
from tailrace.wire.errors import TailraceError
from tailrace_engine.kv_transfer import connector, policy, transfers
from tailrace_engine.kv_transfer import planner as sharing
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.models.decoder import Decoder
from tailrace_kernels import staging
from tests.support.engines import content
from tests.support.kv_stores import BLOCK, PATIENCE_SECONDS, sampled, through, tokens
from tests.support.redis import Cluster, FaultyProxy, RedisServer, SentinelSet, tls_setup, wait_until

PROMPT = tokens(10 * BLOCK + 5)


def add(rig, core, prompt, **options):
    """Returns the request's key."""
    opened = rig.frontend.process_inputs(
        sampled(prompt, max_tokens=4, **options), core.info, seed=0, priority=0, arrival_ms=1, progress=[]
    )
    core.add(opened.core_request)
    return opened.key


def step_until(core, condition):
    wait_until(lambda: core.step() and condition())


def save_prompt(rig, store):
    """Returns the key of the sixth block."""
    core = rig.core(**through(store.url))
    rig.one(sampled(PROMPT[: 5 * BLOCK + 1]), core)
    earlier = set(store.call("KEYS", "*"))
    rig.one(sampled(PROMPT[: 6 * BLOCK + 1]), core)
    (sixth,) = set(store.call("KEYS", "*")) - earlier
    rig.one(sampled(PROMPT), core)
    return sixth


def cached_tokens(rig, core, prompt=PROMPT):
    result = rig.one(sampled(prompt), core)
    assert content(result) == content(rig.one(sampled(prompt)))
    return result.usage.cached_tokens


def flip_a_bit(store, key):
    store.call("SETBIT", key, 40_000, 1 - store.call("GETBIT", key, 40_000))


def swap_in_another(store, key):
    store.call("COPY", next(other for other in store.call("KEYS", "*") if other != key), key, "REPLACE")


DAMAGE = {
    "missing": lambda store, key: store.call("DEL", key),
    "one bit": flip_a_bit,
    "cut short": lambda store, key: store.call("SET", key, store.call("GET", key)[:-1]),
    "too long": lambda store, key: store.call("APPEND", key, "x"),
    "another version": lambda store, key: store.call("SETRANGE", key, 3, "9"),
    "another key's": swap_in_another,
    "a list": lambda store, key: (store.call("DEL", key), store.call("RPUSH", key, "x")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_block_is_recomputed_and_replaced(rig, store, damage):
    DAMAGE[damage](store, save_prompt(rig, store))
    core = rig.core(**through(store.url))
    assert cached_tokens(rig, core) == 5 * BLOCK
    counts = core.load().attached(TransferCounts)
    assert (counts.saved, counts.lost) == (BLOCK, 0 if damage == "missing" else 5 * BLOCK)
    assert cached_tokens(rig, rig.core(**through(store.url))) == 10 * BLOCK


def test_every_entry_expires_unless_it_is_asked_for(rig, store):
    sixth = save_prompt(rig, store)
    assert all(0 < store.call("TTL", key) <= 600 for key in store.call("KEYS", "*"))
    store.call("EXPIRE", sixth, 200)
    cached_tokens(rig, rig.core(**through(store.url)))
    assert store.call("TTL", sixth) > 200


def test_a_prefix_that_stays_in_the_cache_is_saved_again_after_the_store_lost_it(rig, store, monkeypatch):
    monkeypatch.setattr(sharing, "REFRESH_SECONDS", 0.0)
    core = rig.core(**through(store.url))
    rig.one(sampled(PROMPT[: 2 * BLOCK + 1]), core)
    store.empty()
    rig.one(sampled(PROMPT), core)
    assert cached_tokens(rig, rig.core(**through(store.url))) == 10 * BLOCK


def test_a_full_store_still_serves_what_it_has(rig, store):
    save_prompt(rig, store)
    core = rig.core(**through(store.url))
    store.call("CONFIG", "SET", "maxmemory", 1)
    assert cached_tokens(rig, core, PROMPT + tokens(40)) == 10 * BLOCK
    assert "is full" in core.load().attached(TransferCounts).problem


def test_a_store_that_is_dead_at_start_is_used_once_it_is_back(rig, store):
    store.kill()
    core = rig.core(**through(store.url))
    assert cached_tokens(rig, core, tokens(70, seed=1)) == 0
    assert "cannot reach" in core.load().attached(TransferCounts).problem
    store.start()
    save_prompt(rig, store)
    time.sleep(policy.REST_SECONDS)  # the least that must pass; any more does no harm
    assert cached_tokens(rig, core) == 10 * BLOCK


def test_a_silent_store_is_given_up_and_memory_stays_bounded(rig, store, monkeypatch):
    monkeypatch.setattr(sharing, "LINGER_SECONDS", 0.0)
    core = rig.core(**through(store.url) | {"kv_load": "auto", "kv_buffer_bytes": 8 * 8192})
    store.call("CLIENT", "PAUSE", 600_000)
    for seed in range(4):
        assert cached_tokens(rig, core, tokens(200, seed)) == 0
    assert core.load().attached(TransferCounts).problem == "the store did not answer in time"
    pieces = core.runner.transfers._pieces.values()
    assert sum(piece.end - piece.start for piece in pieces if piece.transfer.order.kind == "save") == 4


def test_a_load_that_hangs_holds_up_no_other_request_and_is_given_up(rig, store, valve, valved, monkeypatch):
    save_prompt(rig, store)
    core = rig.core(**valved)
    valve.is_open.clear()
    reads = valve.reads
    key = add(rig, core, PROMPT)
    step_until(core, lambda: valve.reads > reads)
    add(rig, core, [5, 6, 7])
    step_until(core, lambda: core.load().computed_tokens == 6 and not core.load().running)
    assert core.load().waiting == 1
    core.abort(key)
    step_until(core, lambda: not core.has_work)

    monkeypatch.setattr(policy.Policy, "lookup_seconds", lambda *_: 60.0)
    monkeypatch.setattr(policy, "_LONGEST_WAIT_SECONDS", 0.1)
    assert cached_tokens(rig, core) == 0
    assert core.load().attached(TransferCounts).lost == 10 * BLOCK


@pytest.mark.parametrize("interruption", ["abort", "reset"])
def test_an_interrupted_load_frees_its_blocks_and_never_writes_them(rig, store, valve, valved, interruption):
    save_prompt(rig, store)
    core, other = rig.core(**valved, kv_cache_tokens=12 * BLOCK), tokens(11 * BLOCK + 1, seed=1)
    valve.is_open.clear()
    key = add(rig, core, PROMPT)
    step_until(core, lambda: core.load().free_blocks == 2)
    if interruption == "reset":
        core.reset_prefix_cache()
        step_until(core, lambda: core.load().computed_tokens == len(PROMPT) + 3)
    core.abort(key)
    assert cached_tokens(rig, core, other) == 0  # it takes every block
    valve.is_open.set()
    while core.runner.transfers._pieces:
        rig.one(sampled([5], max_tokens=1), core)
    assert cached_tokens(rig, core, other) == 11 * BLOCK
    assert core.load().attached(TransferCounts).loaded == 0


def test_a_sample_that_ends_while_it_is_held_does_not_hold_its_siblings(rig, store, valve, valved):
    save_prompt(rig, store)
    core = rig.core(**valved)
    valve.is_open.clear()
    add(rig, core, PROMPT)
    step_until(core, lambda: core.load().free_blocks < core.info.kv_blocks)
    key = add(rig, core, PROMPT, n=2)
    step_until(core, lambda: core.load().attached(TransferCounts).hit == 20 * BLOCK)
    core.step()  # its first sample now waits for the other request's load
    core.abort(key, 0)
    valve.is_open.set()
    step_until(core, lambda: not core.has_work)


class MadeUpClock(threading.local):
    """Each thread's time passes only when that thread says so."""

    now = 0.0
    monotonic = staticmethod(time.monotonic)

    def perf_counter(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds


def test_it_loads_only_while_that_is_measured_to_be_quicker(rig, store, valve, valved, monkeypatch):
    """By a made-up clock, the model takes 20 ms a block. The store takes 60 ms a block, and then 1 ms."""
    prompts = [tokens(2 * BLOCK + 1, seed) for seed in range(12)]
    rig.run(map(sampled, prompts), rig.core(**through(store.url)))
    clock, forward = MadeUpClock(), Decoder.forward

    def timed_forward(model, token_ids, *arguments):
        clock.spend(0.02 * len(token_ids) / BLOCK)
        return forward(model, token_ids, *arguments)

    for module in connector, staging, transfers:
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(Decoder, "forward", timed_forward)
    monkeypatch.setattr(policy, "_SHORTEST_WAIT_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(policy, "REST_SECONDS", 0.0)  # so that each load that is declined brings a trial
    valve.on_read = lambda: clock.spend(2 * 0.06)
    core = rig.core(**valved | {"kv_load": "auto", "max_step_tokens": 64, "kv_buffer_bytes": 4 * 8192})
    assert [cached_tokens(rig, core, prompt) for prompt in prompts[:6]] == [0] * 6
    assert core.load().attached(TransferCounts).declined == 6 * 2 * BLOCK
    valve.on_read = lambda: clock.spend(2 * 0.001)
    # Three of the last five trials must be quick.
    assert [cached_tokens(rig, core, prompt) for prompt in prompts[6:]] == [0] * 3 + [2 * BLOCK] * 3


async def test_the_queues_own_redis_is_refused_by_any_name(store):
    async with FaultyProxy(store) as proxy:
        for url in store.url + "/3", f"redis://localhost:{store.port}", proxy.url:
            with pytest.raises(TailraceError, match="the queue's own Redis"):
                await asyncio.to_thread(check_store, url, store.url)


def test_a_wrong_password_is_refused_and_an_outage_or_no_limit_is_a_warning(store):
    with RedisServer() as other:
        assert check_store(store.url, other.url) is None
        assert "no maxmemory" in check_store(other.url, store.url)
        with pytest.raises(TailraceError, match="refused access") as refusal:
            check_store(f"redis://someone:hunter2@127.0.0.1:{store.port}", other.url)
        assert "hunter2" not in str(refusal.value)
        store.kill()
        assert "cannot reach" in check_store(store.url, other.url)


def test_the_documented_rights_are_enough(rig, store, redis_url):
    rights = "~tailrace:kv:default:* +expire +getrange +set +unlink"
    store.call("ACL", "SETUSER", "worker", "on", ">secret", *rights.split())
    url = f"redis://worker:secret@127.0.0.1:{store.port}"
    assert check_store(url, redis_url) is None
    flip_a_bit(store, save_prompt(rig, store))
    assert [cached_tokens(rig, rig.core(**through(url))) for _ in range(2)] == [5 * BLOCK, 10 * BLOCK]


def test_a_cluster_holds_blocks_on_every_node(store):
    values = {bytes([number]): b"value %d" % number for number in range(30)}
    with Cluster() as cluster:
        assert "no maxmemory" in check_store(cluster.url, store.url)
        transport = RedisTransport(cluster.url, "tailrace", "default", 600)
        transport.put(values)
        transport.delete([b"\0"])
        assert transport.touch(list(values)) == [False] + [True] * 29
        assert transport.get(list(values), 100) == [b"", *list(values.values())[1:]]
        assert all(node.call("DBSIZE") for node in cluster.nodes)


def test_sentinels_unix_sockets_and_tls_reach_a_store_too(tmp_path):
    config, tls_url, certificate = tls_setup(tmp_path)
    with SentinelSet() as watched, RedisServer(f"unixsocket {tmp_path}/s", *config):
        for url in watched.url, f"unix://{tmp_path}/s", f"{tls_url}&ssl_ca_certs={certificate}":
            transport = RedisTransport(url, "tailrace", "default", 600)
            transport.put({b"key": url.encode()})
            assert transport.get([b"key"], 1000) == [url.encode()]
        with pytest.raises(TailraceError, match="the queue's own Redis"):
            check_store(watched.url, watched.master.url)
