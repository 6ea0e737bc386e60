"""Records what this release stores, in a new folder: `python -m tests.stored_formats.record`.

Run it once for each release that changes a stored format, and never change an earlier release's folder.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import redis
from transformers import AutoTokenizer

from tailrace import Client, WireLimits, __version__
from tailrace.redis_io.keys import QueueKeys
from tailrace_engine.checkpoint.files import resolve
from tailrace_worker.startup import ENGINE_CORE
from tests.stored_formats import snapshots
from tests.support.checkpoints import REAL_MODEL, save_random_adapter
from tests.support.redis import RedisServer, wait_until
from tests.support.stalling_core import STALLING_CORE, Stall
from tests.support.workers import TAILRACE, WorkerProcess, descendants, is_running

ALIAS, QUEUE, WEIGHTS = "chat", "chat-v1", {"acme": 3.0}
FAR_DEADLINE = 2**45  # in the year 3084
SECONDS = 300
STALL_TOKENS = 6


def completion(prompt, max_tokens=12, fields=(), **sampling):
    sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | sampling
    return {"prompt": prompt, "sampling": sampling, **dict(fields)}


CHAT = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
TEXTS = ["A mill.", *["Water leaves the mill by the tailrace, and joins the river below the weir. " * 5] * 2]
FINISHED = {
    "finished": completion("Paris is", 4, logprobs=1),
    "finished-tensors": completion(
        "One, two,", 3, {"return_token_matrix": True, "return_hidden_states": True}
    ),
}
HALF_DONE = {
    "half-chat": CHAT | {"sampling": completion("")["sampling"]},
    "half-samples": completion("Once upon a time", n=2, temperature=1, top_k=3, logprobs=1),
    "half-final": completion("Water boils at", fields={"output": "final"}, logprobs=2, prompt_logprobs=1),
    "half-cumulative": completion("日本の首都は", fields={"output": "cumulative"}),
    "half-beams": completion("The best way to learn is", beam_width=3, n=2, logprobs=0),
    "half-grammar": completion("Pi is ", ignore_eos=False, structured_outputs={"regex": r"3\.[0-9]{8}"}),
    "half-adapter": completion("The river", fields={"lora": "tuned"}, logprobs=1),
    "half-states": completion("Red,", 8, {"return_hidden_states": True}),
    "half-pooling": {"inputs": TEXTS, "task": "embed", "pooling": {"type": "mean", "normalize": True}},
}
WAITING = {
    "waiting": completion("The sun rises in", 4),
    "waiting-aux": completion("A tensor of token ids, " * 6, 4),
    "waiting-blob": completion("A tensor in a blob, " * 16, 4),
    "waiting-json": completion("Written by hand:", 4),
    "waiting-unindexed": completion("No worker has seen", 4),
}
DOOMED = {"cancelled": "cancelled", "overdue": "deadline_exceeded"}
DEAD = {"id": "finished", "request": completion("The same id and other bytes", 4)}

# A worker saves unstreamed output only every few seconds, so the rows in flight must last longer than that.
BATCH_ROWS = {
    "written": completion("Two and two make", 2),
    "in-flight": completion("The history of the water mill", 600),
    "in-flight-too": completion("A list of rivers:", 600),
    "unsent": completion("Last of all", 2),
}
BATCH_OPTIONS = ["--model", REAL_MODEL, "--temperature", "0"]


def record_queue(folder, tokenizer):
    """Returns what a reader had been given of some half-done requests, and the names of the shards."""
    with (
        RedisServer() as server,
        redis.Redis.from_url(server.url) as raw,
        tempfile.NamedTemporaryFile() as stall_file,
    ):

        def tailrace(*arguments):
            command = [TAILRACE, *map(str, arguments), "--redis", server.url]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

        def with_tensor(name):
            token_ids = np.array(tokenizer.encode(WAITING[name]["prompt"]))
            return {"prompt_token_ids": token_ids, "sampling": WAITING[name]["sampling"]}

        def saved(name):
            return sum(raw.llen(keys.progress(name)) for keys in shards)

        def is_indexed(name):
            return any(raw.exists(keys.state(name)) for keys in shards)

        shards = [QueueKeys(queue=name) for name in tailrace("shards", QUEUE, 2).split()]
        for tenant, weight in WEIGHTS.items():
            tailrace("weight", tenant, weight, "--queue", QUEUE)
        (stall := Stall(stall_file.name)).after(STALL_TOKENS)
        options = {"queue": QUEUE, "name": "recorder", "max_step_tokens": 64, "accounting": True}
        options |= {"core_factory": STALLING_CORE, "env": stall.environment(ENGINE_CORE)}
        with (
            WorkerProcess(server.url, REAL_MODEL, kv_cache_tokens=4096, **options) as worker,
            Client(server.url, queue=ALIAS, limits=WireLimits(max_entry_bytes=700)) as small,
            Client(server.url, queue=ALIAS) as client,
        ):
            worker.wait_until_ready()
            tailrace("alias", ALIAS, QUEUE)
            [reply] = client.call("load_adapter", {"name": "tuned", "source": str(folder / "adapter")})
            assert reply.error is None, reply.error
            for name, request in FINISHED.items():
                client.generate(request, id=name, notify="reader", tenant="acme", timeout=SECONDS)
            streams = {}
            for name, request in HALF_DONE.items():
                streams[name] = client.stream(request, id=name, tenant="acme", deadline=FAR_DEADLINE)
                wait_until(lambda name=name: saved(name), SECONDS)
            read = {name: _read_so_far(streams[name]) for name in ("half-chat", "half-samples")}

            client.call("pause")
            client.submit(WAITING["waiting"], id="waiting", priority=-1, tenant="acme", notify="reader")
            client.submit(with_tensor("waiting-aux"), id="waiting-aux", result_ttl=7200)
            small.submit(with_tensor("waiting-blob"), id="waiting-blob", affinity="conversation")
            client.submit(completion("Never mind"), id="cancelled")
            wait_until(lambda: all(map(is_indexed, ["waiting", "waiting-aux", "waiting-blob", "cancelled"])))
            [home] = [keys for keys in shards if raw.exists(keys.state(DEAD["id"]))]
            raw.xadd(home.requests, {"id": DEAD["id"], "json": json.dumps(DEAD["request"])})
            wait_until(lambda: raw.xlen(home.dead))
            worker.kill()

            client.cancel("cancelled")
            client.submit(completion("Too late"), id="overdue", deadline=1)
            client.submit(WAITING["waiting-unindexed"], id="waiting-unindexed")
            by_hand = {"id": "waiting-json", "json": json.dumps(WAITING["waiting-json"])}
            raw.xadd(shards[zlib.crc32(b"waiting-json") % len(shards)].requests, by_hand)
        assert all(map(saved, HALF_DONE))
        snapshots.save(server.url, folder / "queue.jsonl", folder)
        return read, [keys.queue for keys in shards]


def _read_so_far(stream):
    token_ids = {}
    while len(token_ids.get(0, ())) < STALL_TOKENS:
        for output in next(stream).outputs:
            token_ids.setdefault(output.index, []).extend(output.token_ids)
    return {"position": stream.position, "token_ids": [token_ids[index] for index in sorted(token_ids)]}


def record_batch(folder):
    """Kills a batch once a row is written and two more have progress in its journal."""
    (folder / "batch").mkdir()
    rows = "".join(json.dumps({"custom_id": name} | row) + "\n" for name, row in BATCH_ROWS.items())
    (folder / "batch/in.jsonl").write_text(rows)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.jsonl")

        def is_half_done():
            journal = b"".join(file.read_bytes() for file in output.parent.glob("*.redis-*/*/*.incr.aof"))
            lines = re.findall(rb"RPUSH\r\n\$\d+\r\n\S+:progress:\S+_(\d)\r\n", journal)
            assert batch.poll() is None
            return {b"2", b"3"} <= set(lines) and output.read_bytes().endswith(b"\n")

        command = [TAILRACE, "batch", folder / "batch/in.jsonl", "-o", output, *BATCH_OPTIONS, "--limit=3"]
        with subprocess.Popen(command, env=os.environ | {"TAILRACE_NAME": "recorder"}) as batch:
            wait_until(is_half_done, SECONDS)
            children = descendants(batch.pid)
            batch.kill()
        wait_until(lambda: not any(map(is_running, children)))
        assert len(output.read_text().splitlines()) == 1
        [journal] = output.parent.glob("*.redis-*")
        with RedisServer(f"dir {journal}", "appendonly yes") as server:
            snapshots.save(server.url, folder / "journal.jsonl", folder)
        for name in "out.jsonl", "out.jsonl.resume":
            shutil.copy(output.with_name(name), folder / "batch")
        return journal.name


def record(folder):
    folder.mkdir()
    checkpoint = resolve(REAL_MODEL)
    options = {"r": 1, "lora_alpha": 8, "target_modules": ["v_proj"], "layers_to_transform": [15]}
    save_random_adapter(REAL_MODEL, folder / "adapter", **options)
    (folder / "adapter/README.md").unlink()
    read, shards = record_queue(folder, AutoTokenizer.from_pretrained(checkpoint.folder))
    journal = record_batch(folder)
    contents = {
        "model": REAL_MODEL,
        "revision": checkpoint.revision,
        "recorded_ms": time.time_ns() // 1_000_000,
        "alias": ALIAS,
        "shards": shards,
        "weights": WEIGHTS,
        "finished": FINISHED,
        "half_done": HALF_DONE,
        "read": read,
        "waiting": WAITING,
        "doomed": DOOMED,
        "dead": DEAD,
        "batch": {"options": BATCH_OPTIONS, "journal": journal, "in_flight": ["in-flight", "in-flight-too"]},
    }
    lines = (
        f" {json.dumps(name)}: {json.dumps(value, ensure_ascii=False)}" for name, value in contents.items()
    )
    (folder / "contents.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    record(Path(__file__).resolve().with_name(__version__))
