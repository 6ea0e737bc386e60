"""One Redis and one gateway serve most tests, with a queue for each kind of worker."""

from contextlib import ExitStack

import pytest

from tests.support.gateway import KEY_FLAGS, GatewayProcess, Site, client, http
from tests.support.redis import wait_until
from tests.support.workers import WorkerProcess

__all__ = ["client", "http"]


@pytest.fixture(scope="package")
def site():
    with Site() as server:
        yield server


@pytest.fixture(scope="package")
def stand_in_options():
    return {"stand_in_step_seconds": 0.002, "max_model_len": 2**17, "kv_cache_tokens": 2**18}


@pytest.fixture(scope="package")
def gateway(site, tiny_model, stand_in_options):
    """The queue `tiny` has a small random model. The queue `stand-in` computes nothing, slowly."""
    with ExitStack() as stack:
        gateway = stack.enter_context(GatewayProcess(site.url, *KEY_FLAGS, "--max-body-bytes=200000"))
        workers = [
            stack.enter_context(WorkerProcess(site.url, tiny_model, queue=queue, **options))
            for queue, options in (("tiny", {"device": "cpu"}), ("stand-in", stand_in_options))
        ]
        for worker in workers:
            worker.wait_until_ready()
        with gateway.http() as http:
            wait_until(lambda: len(http.get("/v1/models").json()["data"]) >= 3)
        yield gateway
