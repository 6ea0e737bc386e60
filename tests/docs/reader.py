"""Follows the docs as a reader would, with a private Redis and free ports in place of the documented ones."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path

from tests.docs.shell import logical_lines
from tests.support.redis import wait_until
from tests.support.workers import TAILRACE

DOCUMENTED_REDIS, DOCUMENTED_GATEWAY = "redis://127.0.0.1:6379", "http://127.0.0.1:8000"
# Small enough for several workers beside other tests. The cache also bounds an answer with no `max_tokens`.
SMALL_WORKERS = {"TAILRACE_THREADS": "1", "TAILRACE_KV_CACHE_TOKENS": "1024", "TAILRACE_MAX_SEQS": "8"}
# Makes an error from Redis or HTTP fail the block. A batch with a model of its own refuses a Redis URL.
SHELL_PRELUDE = """
set -euo pipefail
redis-cli() { command redis-cli -e -u "$TAILRACE_REDIS" "$@"; }
curl() { command curl --silent --show-error --fail-with-body --noproxy '*' "$@"; }
tailrace() {
    if [[ $1 == batch && $* == *--model* ]]; then env -u TAILRACE_REDIS tailrace "$@"
    else command tailrace "$@"; fi
}
"""
_SERVER_LINE = re.compile(r"tailrace (worker|gateway)\b")
_ADDRESS = re.compile(
    r"[\w+]+://[^/\s\"']*|\blocalhost\b|--port\b(?! 8000)|\bredis-server\b|\bredis-cli.* -[hpsu] "
    r"|\b(Async)?Client\((?!\s*\"redis://)|\bOpenAI\((?!\s*base_url)"
)


def foreign_addresses(code):
    """Whatever could make a block reach a server other than the two whose addresses are replaced."""
    found = [match[0] for match in _ADDRESS.finditer(code)]
    return [address for address in found if address not in (DOCUMENTED_REDIS, DOCUMENTED_GATEWAY)]


def server_lines(page):
    scripts = [block.code for block in page.blocks if block.is_run and block.language == "sh"]
    return [line for script in scripts for line in logical_lines(script) if _SERVER_LINE.match(line)]


class Server:
    """A worker or a gateway, which a reader would leave running in another terminal."""

    def __init__(self, words, folder, environment):
        self._log = tempfile.NamedTemporaryFile(prefix="tailrace-docs-")  # noqa: SIM115
        self.process = subprocess.Popen(
            [TAILRACE, *words[1:]], cwd=folder, env=environment, stdout=self._log, stderr=self._log
        )

    def wait_until_ready(self):
        """Returns the line of its log that says so."""
        wait_until(lambda: self._ready_lines() or self.process.poll() is not None, seconds=400)
        assert self.process.poll() is None, Path(self._log.name).read_text()
        return self._ready_lines()[0]

    def close(self):
        self.process.kill()
        self.process.wait()
        self._log.close()

    def _ready_lines(self):
        lines = Path(self._log.name).read_text().split("\n")[:-1]
        events = [json.loads(line) for line in lines if line.startswith("{")]
        return [event for event in events if event["event"] == "ready"]


class Reader(ExitStack):
    """Runs blocks in `folder`. Servers that `share` starts last until the reader is closed."""

    def __init__(self, redis_url, folder):
        super().__init__()
        self._folder = folder
        self._addresses = {DOCUMENTED_REDIS: redis_url}
        self._shared = {}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TAILRACE_")}
        path = f"{Path(TAILRACE).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"TAILRACE_REDIS": redis_url, "PATH": path, "PWD": str(folder), "no_proxy": "127.0.0.1"}
        self._environment = inherited | SMALL_WORKERS | own

    def share(self, lines):
        """Start these servers together, unless they are running. A page that has the same line uses them."""
        for line in lines:
            if line not in self._shared:
                self._shared[line] = self._start(line, self, TAILRACE_SIGNING_KEY_FILE="signing.key")
        for line in lines:
            ready = self._shared[line].wait_until_ready()
            if line.startswith("tailrace gateway"):
                self._addresses[DOCUMENTED_GATEWAY] = ready["url"].removesuffix("/v1")

    def follow(self, page):
        """Run the page's blocks in order, and return all that they printed."""
        printed = []
        with ExitStack() as page_servers, self._python() as run_python:
            for block in filter(lambda block: block.is_run, page.blocks):
                if block.language == "python":
                    printed.append(run_python(block))
                    continue
                for is_server, lines in groupby(logical_lines(block.code), _is_server_line):
                    if not is_server:
                        printed.append(self._run_shell(block.place, "\n".join(lines)))
                        continue
                    for server in [
                        self._shared.get(line) or self._start(line, page_servers) for line in lines
                    ]:
                        server.wait_until_ready()
        return "".join(printed)

    def _localized(self, code):
        assert not foreign_addresses(code), code
        for documented in DOCUMENTED_REDIS, DOCUMENTED_GATEWAY:
            if documented in code:
                code = code.replace(documented, self._addresses[documented])
        return code.replace("--port 8000", "--port 0")

    def _start(self, line, owner, **variables):
        words = shlex.split(self._localized(line), comments=True)
        server = Server(words, self._folder, self._environment | variables | {"TAILRACE_PORT": "0"})
        owner.callback(server.close)
        return server

    def _run_shell(self, place, script):
        finished = subprocess.run(
            ["bash", "-c", SHELL_PRELUDE + self._localized(script)],
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert finished.returncode == 0, f"{place} failed:\n{finished.stdout}\n{finished.stderr}"
        return finished.stdout

    @contextmanager
    def _python(self):
        def run(block):
            print(json.dumps([block.place, self._localized(block.code)]), file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, f"{block.place} raised; its traceback is in the captured stderr"
            return json.loads(answer)

        command = [sys.executable, "-P", Path(__file__).with_name("interpreter.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            command, cwd=self._folder, env=self._environment, start_new_session=True, **pipes
        ) as process:
            try:
                yield run
            finally:
                os.killpg(process.pid, signal.SIGKILL)  # A page may have started processes of its own.


def _is_server_line(line):
    return bool(_SERVER_LINE.match(line))
