"""Real gateway processes for tests, and ways to call them."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx2
import openai
import pytest

from tailrace.redis_io.keys import QueueKeys
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import TAILRACE, descendants

KEYS = {"ada": "sk-ada-1", "bob": "sk-bob-1"}
KEY_FLAGS = [f"--api-key={tenant}:{key}" for tenant, key in KEYS.items()]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello there"}]
# OpenAI's client marks its method for /v1/completions with this one word.
USES_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")
MAX_UPLOAD_BYTES = 20 * 2**20


class GatewayProcess:
    """`with GatewayProcess(redis_url, "--queue=q") as gateway:` starts it, and kills it at the end."""

    def __init__(self, redis_url, *flags, launcher=()):
        self._log = tempfile.NamedTemporaryFile(prefix="tailrace-gateway-")  # noqa: SIM115
        command = [*launcher, TAILRACE, "gateway", "--redis", redis_url, "--port=0", *flags]
        self.process = subprocess.Popen(command, stderr=self._log)
        self.pid, self.send_signal = self.process.pid, self.process.send_signal

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        with self._log:
            assert not self.logged("internal_error")
            assert "Traceback" not in self.log_text

    def close(self):
        """End it without judging its log."""
        self.kill()
        self._log.close()

    @property
    def exit_status(self):
        return self.process.poll()

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    @property
    def log_text(self):
        return Path(self._log.name).read_text()

    def logged(self, event):
        lines = (json.loads(line) for line in self.log_text.split("\n")[:-1] if line.startswith("{"))
        return [line for line in lines if line["event"] == event]

    @cached_property
    def url(self):
        """Waits until it listens."""
        wait_until(lambda: self.logged("ready") or self.process.poll() is not None, seconds=60)
        assert self.logged("ready"), self.log_text
        return self.logged("ready")[0]["url"].removesuffix("/v1")

    def http(self, tenant="ada"):
        headers = {"Authorization": f"Bearer {KEYS[tenant]}"} if tenant else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=False)

    def pause(self):
        """Stop it and the processes of its batches, as a suspended machine would."""
        self._paused = [self.process.pid, *descendants(self.process.pid)]
        self._signal_paused(signal.SIGSTOP)

    def resume(self):
        self._signal_paused(signal.SIGCONT)

    def _signal_paused(self, number):
        for pid in self._paused:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def client(self, tenant="ada"):
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=KEYS[tenant], max_retries=0, http_client=self.http(None)
        )


def checked(response):
    """Validate a response against its declared types, which OpenAI's client does not do itself."""
    type(response).model_validate(response.to_dict(warnings=False), strict=True)
    return response


def events(response):
    """Each event of a raw stream, as its ID and its data."""
    event_id = None
    for line in response.iter_lines():
        if line.startswith("id: "):
            event_id = line.removeprefix("id: ")
        elif line.startswith("data: "):
            yield event_id, line.removeprefix("data: ")
            event_id = None


def text_of(chunks):
    return "".join(chunk.choices[0].text for chunk in chunks if chunk.choices)


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


class Site(RedisServer):
    def state(self, queue, request_id):
        fields = self.call("HGETALL", QueueKeys(queue=queue).state(request_id))
        return {name.decode(): value.decode() for name, value in fields.items()}

    def outcome(self, queue, request_id):
        wait_until(lambda: "outcome" in self.state(queue, request_id))
        return self.state(queue, request_id)["outcome"]

    def length(self, queue):
        return self.call("XLEN", QueueKeys(queue=queue).requests)


@pytest.fixture
def client(gateway):
    with gateway.client() as client:
        yield client


@pytest.fixture
def http(gateway):
    with gateway.http() as http:
        yield http


def response_body(call, results):
    """The JSON with which `tailrace.api` answers a parsed call."""
    return json.loads(b"".join(call.respond(results, "r", 0).body))
