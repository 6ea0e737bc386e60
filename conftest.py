"""Fixtures and hooks for both `tests` and `benchmarks/tests`."""

import gc
import os
from collections import Counter

import pytest

pytest.register_assert_rewrite("tests.support")

pytest_plugins = [
    "tests.support.checkpoints",
    "tests.support.images",
    "tests.support.interpreter",
    "tests.support.raw_queue",
    "tests.support.redis",
    "tests.support.storage",
    "tests.support.workers",
]

# Each of these folders runs in one pytest process, so that the servers that its files share start only once.
SHARING_FOLDERS = ("tests/end_to_end/gateway_and_batch/", "tests/queue/batch/", "tests/queue/gateway/")
# The longest folders and files start first, so that no process is left to run one alone at the end.
LONGEST_FIRST = (
    *SHARING_FOLDERS,
    "tests/docs/test_snippets.py",
    "benchmarks/tests/",
    "tests/kernels/",
    "tests/end_to_end/",
    "tests/worker/",
    "tests/stored_formats/",
    "tests/examples/",
    "tests/fuzz/",
    "tests/engine/",
)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests that are marked `slow`")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class FolderOrFileScheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return next(filter(nodeid.startswith, SHARING_FOLDERS), super()._split_scope(nodeid))

    return FolderOrFileScheduling(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        quick, slow, cases_seen = [], [], Counter()
        for item in items:
            test, marker = item.nodeid.partition("[")[0], item.get_closest_marker("slow")
            cases_seen[test] += 1
            (slow if marker and cases_seen[test] > marker.kwargs.get("keep", 0) else quick).append(item)
        config.hook.pytest_deselected(items=slow)
        items[:] = quick
    items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in LONGEST_FIRST])


@pytest.fixture(scope="session", autouse=True)
def private_data_folder(tmp_path_factory):
    """A gateway with no `--storage` would otherwise make a folder in the home of whoever runs the tests."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


def pytest_sessionstart():
    from tests.support.workers import WorkerProcess

    WorkerProcess.forks_core = True


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector away from the imported libraries: a walk of them takes up to a second."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
