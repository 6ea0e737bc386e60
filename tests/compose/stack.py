"""A copy of the Compose stack under a real engine, started as a user starts it."""

import json
import os
import secrets
import shutil
import subprocess
import time

import httpx2
from openai import OpenAI

from tailrace.redis_io.private_redis import free_port
from tests.support.workers import REPOSITORY

# Two rows to a worker let a few streams occupy every worker.
MAX_SEQS = 2
SETTINGS = {"WORKER_THREADS": "1", "TAILRACE_KV_CACHE_TOKENS": "2048", "TAILRACE_MAX_SEQS": str(MAX_SEQS)}
TARGETS = {"worker": "cpu", "stage0": "cpu", "stage1": "cpu", "gateway": "gateway"}
NOT_INHERITED = ("TAILRACE_", "COMPOSE_", "OTEL_", "REDIS_PASSWORD", "GATEWAY_API_KEY")


def poll(condition, seconds=300):
    """Returns the condition's first true value. A look may start a process, so looks are far apart."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition did not come true in time"
        time.sleep(0.25)
    return value


class Stack:
    def __init__(self, folder):
        self.folder, self.project = folder, f"tailrace-test-{secrets.token_hex(3)}"
        self.network = f"{self.project}_default"
        self.ports = {name: free_port() for name in ("REDIS_PORT", "GATEWAY_PORT", "PROMETHEUS_PORT")}
        shutil.copytree(REPOSITORY / "deploy", folder / "deploy")
        (folder / "scripts").mkdir()
        for name in ("compose.yaml", "scripts/compose"):
            shutil.copy(REPOSITORY / name, folder / name)
        own_images = {
            service: {"image": f"tailrace-test:{target}", "build": {"context": str(REPOSITORY)}}
            for service, target in TARGETS.items()
        }
        (folder / "images.yaml").write_text(json.dumps({"services": own_images}))
        files = filter(None, ["compose.yaml", "images.yaml", os.environ["TAILRACE_TEST_COMPOSE_OVERRIDE"]])
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)},
            **{name: str(port) for name, port in self.ports.items()},
            **SETTINGS,
            "COMPOSE_PROJECT_NAME": self.project,
            "COMPOSE_FILE": os.pathsep.join(files),
            "COMPOSE_PROFILES": "",
        }

    def compose(self, *arguments):
        return self._run(self.folder / "scripts/compose", *arguments)

    def engine(self, *arguments):
        return self._run(os.environ["TAILRACE_TEST_COMPOSE_ENGINE"], *arguments)

    def scale(self, num_workers):
        """Returns once every container has passed its health check."""
        self.compose("up", "--wait", "--no-build", "--no-recreate", f"--scale=worker={num_workers}")

    def down(self, *options):
        self.compose("--profile=*", "down", *options)

    def containers(self, service):
        """The running ones, by their short ids, which are also their host names."""
        return {line[:12] for line in self.compose("ps", "--quiet", "--status=running", service).split()}

    def inspect(self, container):
        return json.loads(self.engine("inspect", container))[0]

    def secrets(self):
        return dict(line.split("=") for line in (self.folder / ".env").read_text().splitlines())

    def redis_url(self):
        return f"redis://:{self.secrets()['REDIS_PASSWORD']}@127.0.0.1:{self.ports['REDIS_PORT']}"

    def client(self):
        return OpenAI(
            base_url=f"http://127.0.0.1:{self.ports['GATEWAY_PORT']}/v1",
            api_key=self.secrets()["GATEWAY_API_KEY"],
            http_client=httpx2.Client(trust_env=False),
            timeout=300,
            max_retries=8,  # A call that begins while Redis is away may get 503. No stream is ever retried.
        )

    def _run(self, *command):
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done.stdout
