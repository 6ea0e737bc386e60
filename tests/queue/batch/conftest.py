import signal
import subprocess
from contextlib import ExitStack

import pytest
from tokenizers import Tokenizer

from tests.support.batch_files import QUEUE, batch
from tests.support.stand_in import expected_tokens
from tests.support.workers import TAILRACE, WorkerProcess

__all__ = ["batch"]


@pytest.fixture(scope="package")
def worker(redis_topology, tiny_model):
    """A worker whose model is the stand-in, which computes nothing."""
    options = {"stand_in_step_seconds": 0.001, "max_model_len": 2**20, "kv_cache_tokens": 2**21}
    with WorkerProcess(redis_topology.url, tiny_model, queue=QUEUE, **options) as process:
        yield process.wait_until_ready()


@pytest.fixture(scope="package")
def answer_to(tiny_model):
    """Gives the text of the three tokens with which the stand-in continues a raw prompt."""
    tokenizer = Tokenizer.from_file(f"{tiny_model}/tokenizer.json")
    return lambda prompt: tokenizer.decode(expected_tokens(tokenizer.encode(prompt).ids, 3))


@pytest.fixture
def folder(tmp_path, monkeypatch, redis_url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TAILRACE_REDIS", redis_url)
    monkeypatch.setenv("TAILRACE_QUEUE", QUEUE)
    return tmp_path


@pytest.fixture
def start_batch(folder):
    with ExitStack() as stack:
        # Where the tests are a shell's background job, a child would inherit that SIGINT is ignored.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

        def start(*options, name="in.jsonl", output="out.jsonl", stderr=subprocess.PIPE):
            process = subprocess.Popen([TAILRACE, "batch", name, "-o", output, *options], stderr=stderr)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
