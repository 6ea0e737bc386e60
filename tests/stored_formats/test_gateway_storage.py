"""Opens a gateway's storage of version 1, and finishes its work. Later releases must pass this unchanged.

The sample has a file of two rows and three batches of it: one ended, one half done and one being cancelled.
It also has a webhook that waits for its second attempt. Nothing in it expires before the year 2106.
"""

import json
from hashlib import sha256
from pathlib import Path

from tests.support.batch_api import WEBHOOK_SECRET, Receiver, rows_of, wait_for
from tests.support.gateway import KEY_FLAGS, GatewayProcess
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import WorkerProcess

SAMPLE = json.loads((Path(__file__).parent / "gateway_storage_1.json").read_text())


def test_stored_files_batches_and_webhooks_open_and_finish(tmp_path, tiny_model):
    with RedisServer() as redis, Receiver() as receiver:
        endpoint = sha256(f"ada {receiver.url}".encode()).hexdigest()[:32]
        for name, text in SAMPLE.items():
            path = tmp_path / "tailrace" / name.replace("ENDPOINT", endpoint)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        (tmp_path / "hooks").write_text(f"ada {receiver.url} {WEBHOOK_SECRET}")
        flags = *KEY_FLAGS, f"--storage={tmp_path}", f"--webhooks-file={tmp_path / 'hooks'}"
        with (
            WorkerProcess(redis.url, tiny_model, stand_in_step_seconds=0),
            GatewayProcess(redis.url, *flags, "--batch-lease-seconds=2") as gateway,
            gateway.client() as client,
        ):
            cancelled, resumed, ended = [wait_for(client, batch) for batch in client.batches.list()]
            assert [row["custom_id"] for row in rows_of(client, ended.input_file_id)] == ["r0", "r1"]
            assert (ended.status, ended.errors.data[0].line, ended.metadata) == ("failed", 1, {"a": "b"})
            assert (cancelled.status, cancelled.request_counts.failed) == ("cancelled", 2)
            old, new = [row["response"]["body"] for row in rows_of(client, resumed.output_file_id)]
            assert (old["choices"][0]["text"], new["usage"]["total_tokens"]) == ("stored", 5)
            assert (resumed.status, resumed.usage.total_tokens) == ("completed", 10)
            wait_until(
                lambda: ended.id in [json.loads(call[2])["data"]["id"] for call in receiver.calls], 120
            )
