import subprocess

import pytest

from tailrace.redis_io.private_redis import free_port
from tailrace.safe_text import for_terminal
from tests.support.engines import Rig, ask
from tests.support.redis import wait_until
from tests.support.workers import TAILRACE, descendants, is_running


def refusal(*arguments):
    finished = subprocess.run([TAILRACE, "worker", *arguments], capture_output=True, text=True, timeout=100)
    assert finished.returncode == 1
    [line] = (finished.stdout + finished.stderr).splitlines()
    return line


def test_an_unreachable_redis_gives_one_line_without_the_password(tiny_model):
    port = free_port()
    line = refusal("--model", tiny_model, "--redis", f"redis://user:hunter2@127.0.0.1:{port}")
    assert ("cannot reach" in line, str(port) in line, "hunter2" in line) == (True, True, False)


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--redis", "localhost:6379", "URL"),
        ("--model", "no/such/model", "no/such/model"),
        ("--lease-seconds", "nan", "--lease-seconds"),
    ],
)
def test_a_wrong_option_gives_one_line(redis_url, option, value, cause):
    arguments = {"--redis": redis_url} | {option: value}
    assert cause in refusal(*(word for pair in arguments.items() for word in pair))


def test_run_prints_the_answer_and_leaves_no_process(tiny_model, tmp_path):
    options = ["--raw", "--temperature", "0", "--max-tokens", "12", "--kv-cache-tokens", "2048"]
    started = set()
    (tmp_path / "prompt").write_text("Paris is")
    with (
        (tmp_path / "prompt").open() as prompt,
        subprocess.Popen(
            [TAILRACE, "run", "-", "--model", tiny_model, *options],
            stdin=prompt,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as run,
    ):
        wait_until(lambda: started.update(descendants(run.pid)) or run.poll() is not None, seconds=180)
        printed, complaints = run.communicate()
    assert (run.returncode, complaints) == (0, b"")
    expected = Rig(tiny_model).one(ask("Paris is", max_tokens=12)).text
    assert printed.decode() == for_terminal(expected).removesuffix("\n") + "\n"
    assert len(started) >= 2
    assert not any(map(is_running, started))
