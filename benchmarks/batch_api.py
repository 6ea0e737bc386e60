"""Runs one file through the Batches API twice with OpenAI's client, once through faults, and compares."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import openai

from benchmarks.command_line import Positive, run_command
from tailrace import TailraceError
from tests.support.batch_api import ENDED, jsonl, rows_of, start_batch
from tests.support.checkpoints import save_random_llama
from tests.support.gateway import CHAT, KEY_FLAGS, GatewayProcess
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import WorkerProcess

_STALL_SECONDS = 180
# The faults are spread over this much of the batch, so that the last still finds it running.
_FAULTY_PART = 0.75


class Deployment(ExitStack):
    """A Redis, a worker and two gateways. Each fault replaces what it kills."""

    def __init__(self, folder: Path, flags: list[str], worker_options: dict[str, Any]) -> None:
        super().__init__()
        self._snapshot, self._worker_options = folder / "dump.rdb", worker_options
        self._redis = RedisServer(f'dir "{folder}"')
        self._flags = [*KEY_FLAGS, "--queue=default", *flags]
        self._clients: dict[Any, openai.OpenAI] = {}
        self._all_gateways: list[Any] = []

    def start(self) -> None:
        self.enter_context(self._redis)
        self._start_gateway()
        self._start_gateway()
        self._start_worker()

    @property
    def client(self) -> openai.OpenAI:
        return next(iter(self._clients.values())).with_options(max_retries=8)

    def count_logged(self, event: str) -> int:
        return sum(len(gateway.logged(event)) for gateway in self._all_gateways)

    def kill_the_running_gateway(self) -> None:
        gateway = self._running_gateway()
        gateway.kill()
        del self._clients[gateway]
        self._start_gateway()

    def pause_the_running_gateway_past_its_lease(self) -> None:
        gateway, turns = self._running_gateway(), self.count_logged("batch_turn")
        gateway.pause()

        def has_moved_on() -> bool:
            """The batch may have ended just before the pause. The undisturbed one ended earlier."""
            return self.count_logged("batch_turn") > turns or self.count_logged("batch_ended") > 1

        wait_until(has_moved_on, _STALL_SECONDS)
        gateway.resume()

    def kill_the_worker(self) -> None:
        self._worker.kill()
        self._start_worker()

    def kill_redis_and_lose_everything(self) -> None:
        self._snapshot.unlink(missing_ok=True)
        self._redis.restart()

    def kill_redis_and_lose_a_second(self) -> None:
        self._redis.call("SAVE")
        time.sleep(1)
        self._redis.restart()

    def _running_gateway(self) -> Any:
        def last_turn(gateway: Any) -> str:
            return max((line["timestamp"] for line in gateway.logged("batch_turn")), default="")

        return max(self._clients, key=last_turn)

    def _start_gateway(self) -> None:
        gateway = self.enter_context(GatewayProcess(self._redis.url, *self._flags))
        self._all_gateways.append(gateway)
        self._clients[gateway] = self.enter_context(gateway.client())

    def _start_worker(self) -> None:
        self._worker = self.enter_context(WorkerProcess(self._redis.url, **self._worker_options))
        self._worker.wait_until_ready()


FAULTS: list[Callable[[Deployment], None]] = [
    Deployment.kill_the_running_gateway,
    Deployment.kill_redis_and_lose_a_second,
    Deployment.kill_the_worker,
    Deployment.pause_the_running_gateway_past_its_lease,
    Deployment.kill_redis_and_lose_everything,
]


def input_file(rows: int) -> bytes:
    """Distinct chats: half greedy, half sampled with a seed, and one in a hundred not valid."""

    def body(number: int) -> dict[str, Any]:
        sampling = (
            {"top_p": 7} if number % 100 == 7 else {"seed": number} if number % 2 else {"temperature": 0}
        )
        messages = [{"role": "user", "content": f"Row {number}"}]
        return {"model": "default", "messages": messages, "max_tokens": 2 + number % 9, **sampling}

    return bytes(jsonl(map(body, range(rows)), CHAT))


def run_batch(deployment: Deployment, data: bytes, num_faults: int) -> tuple[list[bytes], Counter[str]]:
    """The output and error rows, without what differs between any two runs, and the faults that were made."""
    batch, faults, made = start_batch(deployment.client, data, CHAT), cycle(FAULTS), Counter[str]()
    done = done_at_fault = 0
    moved_at = time.monotonic()
    while (batch := deployment.client.batches.retrieve(batch.id)).status not in ENDED:
        counts = batch.request_counts
        assert counts
        if counts.completed + counts.failed > done:
            done, moved_at = counts.completed + counts.failed, time.monotonic()
        if time.monotonic() - moved_at > _STALL_SECONDS:
            raise TailraceError(f"the batch has stalled after {dict(made)}: {batch}")
        is_due = done > max(done_at_fault, _FAULTY_PART * counts.total * made.total() / max(num_faults, 1))
        if made.total() < num_faults and is_due and done < counts.total:
            (fault := next(faults))(deployment)
            made[fault.__name__.replace("_", " ")] += 1
            done_at_fault = done
        time.sleep(0.25)
    if batch.status != "completed":
        raise TailraceError(f"the batch did not complete: {batch}")
    rows = [
        row for id in (batch.output_file_id, batch.error_file_id) for row in rows_of(deployment.client, id)
    ]
    assert batch.usage
    totals = batch.to_dict()["request_counts"], batch.usage.input_tokens, batch.usage.output_tokens
    return [*map(_comparable, rows), json.dumps(totals).encode()], made


def _comparable(row: dict[str, Any]) -> bytes:
    body = row["response"]["body"]
    if not row["error"]:
        del body["id"], body["created"], body["usage"]["prompt_tokens_details"]["cached_tokens"]
    return json.dumps([row["custom_id"], row["response"]["status_code"], body, row["error"]]).encode()


def compare_runs(deployment: Deployment, rows: int, num_faults: int) -> Counter[str]:
    """Raises unless both runs give the same rows, each once. Returns the faults that were made."""
    data, runs = input_file(rows), []
    for name, count in ("undisturbed", 0), ("with faults", num_faults):
        started = time.monotonic()
        output, made = run_batch(deployment, data, count)
        print(f"{name}: {output[-1].decode()} in {time.monotonic() - started:.0f} s", flush=True)
        if sorted(json.loads(row)[0] for row in output[:-1]) != sorted(
            f"r{number}" for number in range(rows)
        ):
            raise TailraceError(f"the run {name} does not have each row exactly once")
        runs.append(output)
    if different := [pair for pair in zip(*runs, strict=True) if pair[0] != pair[1]]:
        raise TailraceError(f"{len(different)} rows differ, such as {different[0]}")
    print(*(f"{count} x {fault}" for fault, count in made.items()), sep="\n")
    return made


def batch_api(*, rows: Positive = 20_000, faults: Positive = 15, storage: str | None = None) -> None:
    """Compare a batch that runs through kills of gateways, workers and Redis with an undisturbed one.

    The model is a small random Llama. `storage` is the gateways' own option, and by default a new folder.
    """
    with tempfile.TemporaryDirectory(prefix="tailrace-batch-api-") as name:
        folder = Path(name)
        flags = [f"--storage={storage or folder / 'storage'}", "--batch-lease-seconds=2"]
        worker = {"model": str(save_random_llama(folder / "model")), "device": "cpu", "lease_seconds": 2}
        with Deployment(folder, flags, worker) as deployment:
            deployment.start()
            compare_runs(deployment, rows, faults)
            print(f"{rows} rows are the same; {deployment.count_logged('batch_turn') - 2} takeovers")


if __name__ == "__main__":
    run_command(batch_api)
