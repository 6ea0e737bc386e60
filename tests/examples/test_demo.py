import io
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from rich.console import Console

from examples import demo
from tests.support.workers import assert_all_end


@contextmanager
def started_demo(*options):
    """It starts with SIGINT ignored, as a shell's background job does."""
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", sys.executable, demo.__file__, *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def descendants_once_started(process):
    """Redis, its watchdog, the worker and its core."""
    while len(found := psutil.Process(process.pid).children(recursive=True)) < 4:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    return [child.pid for child in found]


@pytest.mark.slow
def test_the_demo_answers_every_question_and_leaves_no_process(tiny_model):
    with started_demo("--model", tiny_model) as process:
        started = descendants_once_started(process)
        printed = process.stdout.read()
        assert process.wait() == 0
    assert all(f"> {question}\n" in printed for question in demo.QUESTIONS)
    assert re.search(r"6 requests, \d+ tokens in .* tokens per second\n$", printed)
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", printed)  # A random model emits such bytes.
    assert_all_end(started)


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_ctrl_c_or_sigterm_ends_the_demo_quietly_and_leaves_no_process(tiny_model, send, number):
    with started_demo("--model", tiny_model) as process:
        started = descendants_once_started(process)
        send(process.pid, number)
        assert (process.stderr.read(), process.wait()) == ("", 130)
    assert_all_end(started)


def test_the_demo_ends_when_its_worker_cannot_start(tmp_path):
    with started_demo("--model", str(tmp_path / "missing")) as process:
        complaint = process.stderr.read()
        assert process.wait() == 1
    assert "is not a folder" in complaint
    assert "Traceback" not in complaint


def test_a_models_text_cannot_drive_the_terminal():
    console = Console(file=io.StringIO(), width=120)
    console.print(demo.side_by_side([demo.Chat("Hello?", "\x1b[2J[bold]x[/nope]")], console))
    assert r"\x1b[2J[bold]x[/nope]" in console.file.getvalue()
