"""Ways to run a batch through OpenAI's client, and a server that takes webhooks."""

import json
import secrets
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.gateway import COMPLETIONS, KEY_FLAGS, GatewayProcess, checked
from tests.support.redis import wait_until
from tests.support.workers import WorkerProcess

ENDED = ("completed", "failed", "expired", "cancelled")
WEBHOOK_SECRET = "whsec_dGhlIHRlc3RzJyBvd24gc2VjcmV0IQ=="


class Fleet(ExitStack):
    """Has a namespace and a storage of its own, so that only its own gateways run its batches."""

    def __init__(self, site, location, model):
        super().__init__()
        self.site, self.location, self._model, self.namespace = site, location, model, secrets.token_hex(4)

    def gateway(self, *flags, url=None):
        """A gateway and a client of the tenant `ada`."""
        own = f"--namespace={self.namespace}", f"--storage={self.location}", "--batch-lease-seconds=1"
        gateway = self.enter_context(GatewayProcess(url or self.site.url, *KEY_FLAGS, *own, *flags))
        return gateway, self.enter_context(gateway.client())

    def worker(self, queue="stand-in", model=None, **options):
        options = {"stand_in_step_seconds": 0, "namespace": self.namespace, "queue": queue} | options
        return self.enter_context(
            WorkerProcess(self.site.url, model or self._model, **options)
        ).wait_until_ready()

    def length(self, queue="stand-in"):
        return self.site.call("XLEN", f"{self.namespace}:{{{queue}}}:requests")


def jsonl(bodies, url=COMPLETIONS):
    rows = [{"custom_id": f"r{n}", "method": "POST", "url": url, "body": b} for n, b in enumerate(bodies)]
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def prompts(count, model="stand-in", **fields):
    """Bodies with distinct prompts, none of which makes the stand-in misbehave."""
    fields = {"max_tokens": 3, "temperature": 0} | fields
    return [{"model": model, "prompt": [10 + n % 300, 10 + n // 300], **fields} for n in range(count)]


def start_batch(client, data, endpoint=COMPLETIONS, window="24h", **options):
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    options |= {"input_file_id": file.id, "endpoint": endpoint, "completion_window": window}
    return checked(client.batches.create(**options))


def wait_for(client, batch, condition=lambda batch: batch.status in ENDED):
    seen = [batch]

    def has_come():
        time.sleep(0.05)  # Faster polling would take a core from the batch.
        seen[0] = checked(client.batches.retrieve(batch.id))
        return condition(seen[0])

    wait_until(has_come, seconds=180)
    return seen[0]


def rows_of(client, file_id):
    return (
        [json.loads(line) for line in client.files.content(file_id).content.splitlines()] if file_id else []
    )


class Receiver(ThreadingHTTPServer):
    """`calls` has each request's path, headers and body. It answers with `statuses`, and then with 204."""

    def __init__(self, *statuses):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.statuses, self.calls = f"http://127.0.0.1:{self.server_port}", list(statuses), []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("location", f"{self.server.url}/elsewhere")
        self.send_header("content-length", "0")
        self.end_headers()
        self.server.calls.append((self.path, {k.lower(): v for k, v in self.headers.items()}, body))

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
