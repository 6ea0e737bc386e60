"""A plain request stays easy to follow: from the client to its result, it enters few source files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import redis

from tests.support.redis import RedisServer
from tests.support.workers import REPOSITORY, TAILRACE, descendants

MAX_FILES, MAX_ENGINE_FILES = 45, 25
PACKAGES = "queue/tailrace", "engine/tailrace_engine", "worker/tailrace_worker"
# The heartbeat, the watch for dead workers and the poll for control calls run without any request.
TIMERS = "announce.lua", "presence.py", "list_present.lua", "expire_leases.lua", "inbox.py"
# The first request opens connections and triggers lazy imports, so only the second is traced.
CLIENT = """
import os, signal, sys
from tailrace import Client

with Client(sys.argv[1]) as client:
    client.generate("The quick brown fox", timeout=400)
    signal.raise_signal(signal.SIGUSR1)
    print("warm", flush=True)
    input()
    assert client.generate("Paris is", timeout=120).outputs[0].token_ids
    os.rename(os.environ["CALL_LOG"], sys.argv[2])
"""


def commands_until(monitor, marker):
    while (command := monitor.next_command()["command"]) != marker:
        yield command


def lua_files_in(commands):
    """The Lua files whose code appears in an EVAL. A script may be made of several files."""
    scripts = "".join(command for command in commands if command.startswith("EVAL "))
    for path in REPOSITORY.glob("queue/**/*.lua"):
        lines = [line for line in path.read_text().splitlines() if not line.lstrip().startswith("--")]
        # MONITOR escapes backslashes and anything but ASCII.
        if all(line in scripts for line in lines if line.isascii() and "\\" not in line):
            yield path


def trace_one_request(server, model, folder):
    """The Python files that the client and the worker enter, and the Lua files that Redis runs."""
    calls, traced, worker_log = folder / "calls", folder / "traced", folder / "worker.log"
    python_path = [Path(__file__).with_name("tracer"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"CALL_LOG": str(calls), "PYTHONPATH": os.pathsep.join(map(str, python_path))}
    serve = [TAILRACE, "worker", "--redis", server.url, "--model", model, "--kv-cache-tokens", "2048"]
    generate = [sys.executable, "-c", CLIENT, server.url, traced]
    with (
        worker_log.open("w") as stderr,
        subprocess.Popen(serve, env=env, stderr=stderr) as worker,
        subprocess.Popen(generate, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client,
        redis.Redis("127.0.0.1", server.port, protocol=2) as admin,
    ):
        try:
            assert client.stdout.readline() == b"warm\n", worker_log.read_text()
            for pid in worker.pid, *descendants(worker.pid):
                os.kill(pid, signal.SIGUSR1)
            with admin.monitor() as monitor:
                admin.script_flush()  # Each script must then be sent whole, not named by its hash.
                calls.touch()
                client.communicate(b"\n", timeout=120)
                admin.echo("traced")
                commands = list(commands_until(monitor, "ECHO traced"))
        finally:
            worker.kill()
            client.kill()
    assert client.returncode == 0
    return {*map(Path, traced.read_text().splitlines()), *lua_files_in(commands)}


def test_a_plain_request_enters_few_source_files_outside_the_kernels(tiny_model, tmp_path):
    with RedisServer() as server:
        entered = trace_one_request(server, tiny_model, tmp_path)
    files = sorted(
        str(path.resolve().relative_to(REPOSITORY))
        for path in entered
        if any(path.resolve().is_relative_to(REPOSITORY / package) for package in PACKAGES)
        and path.name not in TIMERS
    )
    listing = "\n".join([f"{len(files)} files:", *files])
    print(listing)

    # The trace must reach the client, both Lua scripts, the worker and the engine's process.
    landmarks = "/client/", "/claim.lua", "/commit.lua", "tailrace_worker/", "/scheduler.py", "/models/"
    assert all(any(landmark in file for file in files) for landmark in landmarks), listing
    assert len(files) <= MAX_FILES, listing
    assert sum(file.startswith("engine/") for file in files) <= MAX_ENGINE_FILES, listing
