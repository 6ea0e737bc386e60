"""A small random model of each kind, each with a real worker on its own queue, behind one gateway."""

from contextlib import ExitStack

import pytest

from tailrace import Client
from tests.support.batch_files import batch
from tests.support.checkpoints import save_random_adapter
from tests.support.gateway import KEY_FLAGS, MAX_UPLOAD_BYTES, GatewayProcess, Site, client, http
from tests.support.pooling import save_random
from tests.support.workers import WorkerProcess

__all__ = ["batch", "client", "http"]


@pytest.fixture(scope="package")
def site():
    with Site() as server:
        yield server


@pytest.fixture(scope="package")
def adapter(tiny_model, tmp_path_factory):
    save_random_adapter(tiny_model, folder := tmp_path_factory.mktemp("adapter"))
    return folder


@pytest.fixture(scope="package")
def ranker(tmp_path_factory):
    """The folder and transformers' model of a BERT reranker, which also serves embeddings."""
    folder = tmp_path_factory.mktemp("ranker")
    return str(folder), save_random(folder, "BertForSequenceClassification", num_labels=1)


@pytest.fixture(scope="package")
def workers(site, tiny_model, adapter, ranker, tiny_vision_model, random_whisper):
    queues = {
        "text": (tiny_model, {"lora": (f"pirate={adapter}",)}),
        "bert": (ranker[0], {}),
        "vision": (tiny_vision_model, {}),
        "speech": (random_whisper, {}),
    }
    with ExitStack() as stack:
        started = [
            stack.enter_context(WorkerProcess(site.url, model, queue=queue, device="cpu", **options))
            for queue, (model, options) in queues.items()
        ]
        yield [worker.wait_until_ready() for worker in started]


@pytest.fixture(scope="package")
def gateway(site, workers):
    media = "--allowed-media-domains=127.0.0.1", "--media-fetch-seconds=120"
    with GatewayProcess(site.url, *KEY_FLAGS, *media, f"--max-upload-bytes={MAX_UPLOAD_BYTES}") as gateway:
        yield gateway


@pytest.fixture
def direct(site, workers):
    """Sends a request straight to a queue, with no gateway or batch command in between."""

    def generate(queue, **fields):
        with Client(site.url, queue=queue) as producer:
            return producer.generate(fields, timeout=60)

    return generate


@pytest.fixture
def folder(tmp_path, monkeypatch, site, workers):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TAILRACE_REDIS", site.url)
    return tmp_path
