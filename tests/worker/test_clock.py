"""Every moment in a result is on Redis's clock, whatever the worker's says."""

import os
import time

import pytest

from tailrace.control.status import now_ms
from tests.support.raw_queue import token_request
from tests.support.scraping import scrape
from tests.support.stand_in import stand_in_core
from tests.support.workers import WorkerProcess

SKEW_VARIABLE = "CLOCK_SKEW_SECONDS"
MOMENTS = "arrival_ms", "first_scheduled_ms", "first_token_ms", "last_token_ms", "finish_ms"


def skew_clock():
    true_time_ns, skew = time.time_ns, int(os.environ[SKEW_VARIABLE])
    time.time_ns = lambda: true_time_ns() + skew * 10**9


def skewed_core(checkpoint, config):
    skew_clock()
    return stand_in_core(checkpoint, config)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("skew_seconds", [-3600, 3600])
async def test_a_worker_whose_clock_is_an_hour_off(queue, redis_url, tiny_model, skew_seconds):
    options = {"env": {SKEW_VARIABLE: str(skew_seconds)}, "core_factory": f"{__name__}:skewed_core"}
    with WorkerProcess(redis_url, tiny_model, before_serving=skew_clock, **options) as worker:
        await worker.ready()
        before = await now_ms(queue.redis)
        await queue.add("r", token_request([5], 9))
        await queue.add("refused", {})
        metrics, refused = [(await queue.finished(name))[-1]["metrics"] for name in ("r", "refused")]
        after = await now_ms(queue.redis) + 2  # Each clock is read to the millisecond.

        moments = [before, *(metrics[name] for name in MOMENTS), after]
        assert moments == sorted(moments)
        assert before <= refused["arrival_ms"] <= refused["finish_ms"] <= after
        scraped = scrape(worker.url)
        for name in ("queue_time", "time_to_first_token", "request_duration"):
            assert scraped[f"{name}_seconds_sum"] <= 2 * (after - before) / 1000
