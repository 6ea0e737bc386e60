"""Downloads by name, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT, MISSING_COMMIT = "a" * 40, "b" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"unwanted"}
FILES |= dict.fromkeys(["hf_quant_config.json", "quant_config.json", "quantize_config.json"], b"{}")
RESOLVE = """
import os, sys
from tailrace_engine.checkpoint.files import resolve
checkpoint = resolve(sys.argv[1])
print(checkpoint.revision, *sorted(os.listdir(checkpoint.folder)))
"""
RESOLVED = (
    f"{COMMIT} config.json hf_quant_config.json model.safetensors quant_config.json quantize_config.json\n"
)


def blob_id(body):
    return hashlib.sha1(body).hexdigest()


def routes():
    """A mirror whose record of the model names a commit that it does not hold."""
    tree = [
        {"type": "file", "path": name, "size": len(body), "oid": blob_id(body)}
        for name, body in FILES.items()
    ]
    record = {"id": "acme/model", "sha": MISSING_COMMIT}
    return {
        "/api/models/acme/model/revision/main": json.dumps(record).encode(),
        f"/api/models/acme/model/tree/{COMMIT}": json.dumps(tree).encode(),
    } | {f"/acme/model/resolve/{at}/{name}": body for name, body in FILES.items() for at in ("main", COMMIT)}


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        body = routes().get(self.path.partition("?")[0], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{blob_id(body)}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if not body and self.path.startswith("/acme/no-config/"):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture
def mirror():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def resolve(mirror, tmp_path):
    """In a new process, since the hub's client reads its settings on import."""

    def run(model, **settings):
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HOME": str(tmp_path)}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-c", RESOLVE, model]
        return subprocess.run(command, env=inherited | settings, capture_output=True, text=True, timeout=120)

    return run


def test_the_revision_is_the_commit_of_the_files_that_a_mirror_serves(resolve):
    done = resolve("acme/model")
    assert done.stdout == RESOLVED, done.stderr


@pytest.mark.parametrize("settings", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_a_downloaded_model_opens_without_the_hub(resolve, mirror, settings):
    assert resolve("acme/model").stdout == RESOLVED
    mirror.shutdown()
    mirror.server_close()
    done = resolve("acme/model", **settings)
    assert done.stdout == RESOLVED, done.stderr


def test_a_model_that_the_hub_lacks_is_named(resolve):
    assert "TailraceError: cannot get model 'acme/other' from the hub" in resolve("acme/other").stderr


def test_a_repository_without_a_config_is_told_from_a_missing_one(resolve):
    last_line = resolve("acme/no-config").stderr.splitlines()[-1]
    assert "TailraceError: 'acme/no-config' on the hub has no config.json" in last_line
