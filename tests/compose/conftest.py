"""These tests need a container engine, so they are collected only under scripts/test-compose."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.compose.load import SUBJECTS, Load, stream
from tests.compose.stack import Stack

collect_ignore_glob = [] if "TAILRACE_TEST_COMPOSE" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("stack"))
    try:
        # The first start has one worker, so that the model is fetched and the kernels are compiled once.
        stack.compose("up", "--wait", f"--{os.environ['TAILRACE_TEST_COMPOSE']}")
        yield stack
    finally:
        stack.down("--volumes", "--timeout=1")


@pytest.fixture(autouse=True)
def logs_for_a_failure(stack):
    yield
    print(stack.compose("--profile=*", "logs", "--no-color", "--tail=30"))


@pytest.fixture(scope="session")
def undisturbed(stack):
    """The output for each subject, from one worker."""
    stack.scale(1)
    with stack.client() as client, ThreadPoolExecutor(len(SUBJECTS)) as pool:
        outputs = {a.subject: a.output for a in pool.map(lambda subject: stream(client, subject), SUBJECTS)}
    assert len({output.text for output in outputs.values()}) == len(SUBJECTS)
    return outputs


@pytest.fixture
def checked_load(stack, undisturbed):
    """A load whose every answer must have the text, tokens and logprobs of the undisturbed one."""

    @contextmanager
    def run():
        with Load(stack) as load:
            yield load
        assert {answer.subject for answer in load.answers} == set(SUBJECTS)
        for answer in load.answers:
            assert answer.output == undisturbed[answer.subject], answer.id
        print(f"{len(load.answers)} streams were identical")

    return run


@pytest.fixture
def workers(stack):
    stack.scale(3)
    containers = stack.containers("worker")
    assert len(containers) == 3
    return containers
