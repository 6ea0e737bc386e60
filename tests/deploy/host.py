"""Runs a container's command and environment as a plain process, with its addresses moved to loopback."""

import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx2
import redis

from tailrace.redis_io.private_redis import free_port
from tests.support.redis import wait_until
from tests.support.workers import TAILRACE

PASSWORD, API_KEY = "a1b2c3", "d4e5f6"
STORAGE = "/var/lib/tailrace"
REDIS_PORT, GATEWAY_PORT, WORKER_PORT = "6379", "8000", "9400"


class Host(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self.ports = {port: str(free_port()) for port in (REDIS_PORT, GATEWAY_PORT, WORKER_PORT)}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TAILRACE_", "OTEL_"))}
        self._inherited = inherited | {"PATH": f"{Path(TAILRACE).parent}{os.pathsep}{os.environ['PATH']}"}

    def moved(self, text):
        text = text.replace("0.0.0.0", "127.0.0.1").replace("@redis:", "@127.0.0.1:")
        text = text.replace(STORAGE, str(self._folder / "storage"))
        return re.sub(rf"(?<![^ :])({'|'.join(self.ports)})\b", lambda port: self.ports[port[0]], text)

    def url(self, port):
        return f"http://127.0.0.1:{self.ports[port]}"

    def start(self, command, environment):
        if command[0] == "redis-server":
            command = [*command, "--bind", "127.0.0.1", "--port", REDIS_PORT]
        process = self.enter_context(subprocess.Popen(**self._call(command, environment)))
        self.callback(process.kill)
        return process

    def passes(self, check, environment):
        return subprocess.run(**self._call(check, environment), capture_output=True).returncode == 0

    def wait_until_ready(self, process, port):
        def is_ready():
            assert process.poll() is None
            try:
                return http.get("/readyz").status_code == 200
            except httpx2.ConnectError:
                return False

        with self.http(port) as http:
            wait_until(is_ready, seconds=240)

    def http(self, port=GATEWAY_PORT):
        headers = {"Authorization": f"Bearer {API_KEY}"}
        return httpx2.Client(
            base_url=self.url(port), headers=headers, timeout=240, trust_env=False, verify=False
        )

    def redis(self, password=PASSWORD):
        return redis.Redis(
            "127.0.0.1", int(self.ports[REDIS_PORT]), password=password, protocol=2, retry=None
        )

    def _call(self, command, environment):
        environment = self._inherited | {name: self.moved(value) for name, value in environment.items()}
        return {"args": list(map(self.moved, command)), "env": environment, "cwd": self._folder}
