"""A fleet of release 0.1.0 is replaced under load, workers first, and workers of both releases die."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.support.redis import RedisServer, wait_until
from tests.upgrade import programs
from tests.upgrade.programs import SECONDS
from tests.upgrade.releases import NEW, OLD
from tests.upgrade.workload import (
    STALL_TOKENS,
    Shards,
    assert_same_result,
    calls,
    read_stream,
    requests,
    said,
)

QUEUE = "default"
CALLS = {name: call for name, call in calls(QUEUE).items() if name != "wide-entry"}


class Fleet(ExitStack):
    def __init__(self, model):
        super().__init__()
        self._model, self.work, self.workers = model, requests(model.tokenizer), {}
        self.sent = {}  # the name of each request, by its id
        server = self.enter_context(RedisServer())
        self.url, self.shards = server.url, self.enter_context(Shards(server, [QUEUE]))

    def start(self, release, name):
        worker = release.worker(self.url, self._model.folder, name=name)
        self.workers[name] = self.enter_context(worker).wait_until_ready()

    def send(self, prefix):
        """That release's client sends one request of each kind."""
        names = {f"{prefix}-{name}": name for name in self.work}
        OLD.run(programs.submit, self.url, QUEUE, {id: self.work[name] for id, name in names.items()})
        self.sent |= names
        return list(names)

    def results(self, ids):
        return OLD.run(programs.results, self.url, QUEUE, list(ids))

    @contextmanager
    def under_load(self):
        is_over = threading.Event()

        def keep_sending():
            for number in count():
                self.results(self.send(f"load{number}"))
                if is_over.is_set():
                    return

        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(keep_sending)
            try:
                yield
            finally:
                is_over.set()
            load.result()

    def stop(self, name, number, gateway):
        """Signal a worker that has a half-done request of each kind. Returns the streams that it began."""
        others = [other for other in self.workers if other != name]
        self._call("pause", others)
        self.workers[name].stall.after(STALL_TOKENS)
        streams = {kind: read_stream(gateway, *call, count=1) for kind, call in CALLS.items()}
        ids = self.send(f"held-by-{name}")
        wait_until(lambda: all(map(self.shards.is_half_done, ids)), SECONDS)
        assert {self.shards.state(id, "worker") for id in ids} == {name}
        self._call("resume", others)
        (worker := self.workers.pop(name)).send_signal(number)
        wait_until(lambda: worker.exit_status is not None, SECONDS)
        assert {result["metrics"]["worker"] for result in self.results(ids).values()} <= set(others)
        return streams

    def _call(self, method, names):
        for name in names:
            OLD.tailrace("call", method, "--worker", name, "--timeout=60", redis=self.url)


def test_nothing_is_lost_or_repeated(model):
    with Fleet(model) as fleet:
        fleet.start(OLD, "old-1")
        fleet.start(OLD, "old-2")
        OLD.run(programs.call, fleet.url, QUEUE, ("load_adapter", model.adapter))
        whole = fleet.results(fleet.send("whole"))
        old_gateway = fleet.enter_context(OLD.gateway(fleet.url))
        expected = {name: said(read_stream(old_gateway, *call)) for name, call in CALLS.items()}

        fleet.start(NEW, "new-1")
        with fleet.under_load():
            begun = [fleet.stop("old-1", signal.SIGKILL, old_gateway)]
            begun.append(fleet.stop("new-1", signal.SIGKILL, old_gateway))  # Only an old worker is left.
            fleet.start(NEW, "new-2")
            begun.append(fleet.stop("old-2", signal.SIGTERM, old_gateway))

        read = []
        for name, chunks in (stream for streams in begun for stream in streams.items()):
            more = read_stream(old_gateway, *CALLS[name], after=chunks[-1]["event_id"], count=2)
            read.append((name, chunks + more))
        old_gateway.kill()
        gateway = fleet.enter_context(NEW.gateway(fleet.url))
        for name, chunks in read:
            rest = read_stream(gateway, *CALLS[name], after=chunks[-1]["event_id"])
            assert said(chunks + rest) == expected[name], name

        for id, result in fleet.results(fleet.sent).items():
            name = fleet.sent[id]
            assert_same_result(id, result, whole[f"whole-{name}"], model.tokenizer)
            if name != "pooling":
                fleet.shards.check_stream(id, fleet.work[name].get("output", "delta"))
        assert sorted(fleet.shards.accounted_ids()) == sorted(fleet.shards.ids("results"))
        status = json.loads(NEW.tailrace("status", "--json", redis=fleet.url))
        assert (status["waiting"], status["running"], status["dead"]) == (0, 0, 0)
        print(len(fleet.shards.accounted_ids()), "requests")
