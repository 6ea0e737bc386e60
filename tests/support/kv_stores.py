"""Requests and engine options for tests of KV transfer."""

import random

from tailrace_engine.config import Injected
from tests.support.engines import ask

BLOCK = 16
PATIENCE_SECONDS = 300.0


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 384), k=count)


def sampled(prompt, **options):
    """A seeded request with logprobs, which show a difference in the last bit of the KV cache."""
    usual = {"temperature": 1.0, "seed": 3, "max_tokens": 8, "ignore_eos": True, "logprobs": 3}
    return ask(prompt, **usual | options)


def through(url, factory="tailrace.redis_io.kv_store:RedisTransport", queue="default", **more):
    """Engine options for the store at `url`. Loading is forced, since a tiny model recomputes faster."""
    arguments = {"url": url, "namespace": "tailrace", "queue": queue, "ttl_seconds": 600, **more}
    return {"kv_transport": Injected(factory, arguments), "kv_load": "always"}
