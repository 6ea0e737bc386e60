"""Storage for tests: a folder, or a real S3 server if TAILRACE_TEST_S3_SERVER names SeaweedFS's `weed`."""

import json
import os
import secrets
from contextlib import ExitStack, suppress

import httpx2
import pytest

from tailrace.processes import ChildProcess
from tailrace.redis_io.private_redis import free_port
from tailrace.storage.objects import StorageError, storage_at
from tests.support.redis import wait_until


class S3Server(ExitStack):
    """While it is open, the environment gives every process this server's address and credentials."""

    url = "s3://tests"

    def __init__(self, executable, folder):
        super().__init__()
        self._executable, self._folder = executable, folder
        self._ports = {part: free_port() for part in ("master", "volume", "filer", "s3")}
        self.environment = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{self._ports['s3']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            log = stack.enter_context((self._folder / "weed.log").open("w"))
            process = ChildProcess.program(self._command(), cwd=self._folder, stdout=log, stderr=log)
            stack.callback(process.stop)
            for name, value in self.environment.items():
                patch.setenv(name, value)
            wait_until(lambda: self._is_ready(process), seconds=180)
            self.push(stack.pop_all())
        return self

    def _command(self):
        keys = {"accessKey": "tests", "secretKey": self.environment["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        return [
            self._executable,
            *("server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *("-filer.localSocket=filer.sock", "-master.volumeSizeLimitMB=256", "-volume.max=32"),
            *(f"-{part}.port={port}" for part, port in self._ports.items()),
            *(f"-{part}.port.grpc={free_port()}" for part in self._ports),
        ]

    def _is_ready(self, process):
        assert process.poll() is None, (self._folder / "weed.log").read_text()
        with suppress(httpx2.TransportError, StorageError):
            # To SeaweedFS, a bucket is a folder of its filer.
            httpx2.post(
                f"http://127.0.0.1:{self._ports['filer']}/buckets/tests/", trust_env=False, verify=False
            )
            storage_at(self.url, "ready").check_writable()
            return True
        return False


@pytest.fixture(scope="session")
def new_storage_location(tmp_path_factory):
    """A function that gives an empty place for `--storage`."""
    if executable := os.environ.get("TAILRACE_TEST_S3_SERVER"):
        with S3Server(executable, tmp_path_factory.mktemp("s3")) as server:
            yield lambda: f"{server.url}/{secrets.token_hex(8)}"
    else:
        yield lambda: str(tmp_path_factory.mktemp("storage"))


@pytest.fixture
def storage_location(new_storage_location):
    return new_storage_location()


@pytest.fixture
def storage(storage_location):
    return storage_at(storage_location, "tailrace")


def stored_names(storage, folder):
    return sorted(found.name for found in storage.objects(folder))
