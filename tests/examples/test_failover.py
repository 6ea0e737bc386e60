import subprocess
import sys

import psutil
import pytest

from examples import failover
from tests.support.workers import assert_all_end


@pytest.mark.slow
def test_the_example_kills_a_worker_gets_the_same_bytes_and_leaves_no_process(tiny_model):
    options = ["--model", tiny_model, "--max-tokens", "950", "--lease-seconds", "1", "--threads", "1"]
    with subprocess.Popen([sys.executable, failover.__file__, *options], stdout=subprocess.PIPE) as example:
        try:
            assert any(failover.QUESTION.encode() in line for line in example.stdout)
            started = [child.pid for child in psutil.Process(example.pid).children(recursive=True)]
            printed = example.stdout.read().decode()
            assert example.wait() == 0
        finally:
            example.terminate()
    killed, survivor = ("a", "b") if "[SIGKILL to worker-a]" in printed else ("b", "a")
    assert f"[SIGKILL to worker-{killed}]" in printed
    assert f"worker-{survivor} finished it" in printed
    assert printed.endswith("  token_ids: identical\n  text: identical\n  logprobs: identical\n")
    assert len(started) >= 4  # Redis, its watchdog, and the two processes of at least the survivor
    assert_all_end(started)
