"""Which batches run, on which model, with which rights, and who is told when they end."""

import re
import shutil
from pathlib import Path

import openai
import pytest

from tailrace import Client
from tailrace.gateway.webhooks import read_endpoints
from tailrace.storage.objects import storage_at
from tailrace.wire.errors import TailraceError
from tests.support.batch_api import WEBHOOK_SECRET, Receiver, jsonl, prompts, rows_of, start_batch, wait_for
from tests.support.gateway import USES_COMPLETIONS, checked
from tests.support.redis import wait_until
from tests.support.storage import stored_names
from tests.support.workers import ENDLESS, REPOSITORY


def test_batches_with_no_worker_keep_out_neither_other_tenants_nor_other_queues_nor_calls(fleet):
    fleet.worker()
    flags = "--queue=stand-in", "--queue=idle", "--max-running-batches=1", "--max-queue-length=40"
    gateway, client = fleet.gateway(*flags)
    stuck = [start_batch(client, jsonl(prompts(100, "idle"))) for _ in range(5)]
    wait_until(lambda: fleet.length("idle"))
    with gateway.client("bob") as bob:
        for caller, batch in [(caller, start_batch(caller, jsonl(prompts(5)))) for caller in (bob, client)]:
            assert wait_for(caller, batch).request_counts.completed == 5
    assert fleet.length("idle") == 10
    assert [client.batches.retrieve(batch.id).status for batch in stuck] == ["in_progress"] + [
        "validating"
    ] * 4
    assert wait_for(client, client.batches.cancel(stuck[-1].id)).request_counts.failed == 100


def test_a_batch_stops_when_its_queue_serves_another_revision_and_keeps_its_answers(
    fleet, tiny_model, tmp_path
):
    other = Path(shutil.copytree(tiny_model, tmp_path / "other"))
    (other / "config.json").write_text((other / "config.json").read_text() + "\n")
    context = {"max_model_len": 2**17, "kv_cache_tokens": 2**18, "lease_seconds": 1}
    first, (_, client) = fleet.worker(stand_in_step_seconds=0.01, **context), fleet.gateway()
    queue = fleet.enter_context(Client(fleet.site.url, namespace=fleet.namespace, queue="stand-in"))
    bodies = prompts(3)
    bodies[1] |= {"max_tokens": ENDLESS, "ignore_eos": True}
    batch = wait_for(client, start_batch(client, jsonl(bodies)), lambda b: b.request_counts.completed == 2)
    first.kill()
    wait_until(lambda: not queue.status().workers)
    fleet.worker(model=str(other), **context)

    batch = wait_for(client, batch)
    [error], [row] = batch.errors.data, rows_of(client, batch.error_file_id)
    assert (batch.status, error.code, row["custom_id"]) == ("failed", "model_changed", "r1")
    assert (Path(tiny_model).name in error.message, "serves other" in error.message) == (True, True)
    assert [row["custom_id"] for row in rows_of(client, batch.output_file_id)] == ["r0", "r2"]


@USES_COMPLETIONS
def test_a_gateway_needs_the_documented_rights_for_batches_and_only_for_them(fleet):
    manual = (REPOSITORY / "docs/security.md").read_text()
    rights = [
        re.search(r"\+xadd [^`\n]*", manual)[0],
        re.search(r"\| A gateway, [^`]*`([^`]*)`", manual)[1],
    ]
    user = "ACL", "SETUSER", fleet.namespace
    fleet.site.call(*user, "on", ">pw", f"~{fleet.namespace}:{{stand-in}}:*", *" ".join(rights).split())
    fleet.worker()
    url = f"redis://{fleet.namespace}:pw@127.0.0.1:{fleet.site.port}"
    _, client = fleet.gateway("--queue=stand-in", url=url)
    assert client.completions.create(**prompts(1)[0]).usage.completion_tokens == 3
    more = re.search(r"\| Batches through a gateway[^`]*`([^`]*)`", manual)[1]
    with pytest.raises(openai.InternalServerError, match=re.escape(more)):
        start_batch(client, jsonl(prompts(2)))
    fleet.site.call(*user, *more.split())
    assert wait_for(client, start_batch(client, jsonl(prompts(2)))).request_counts.completed == 2


def test_a_webhook_is_signed_and_sent_again_by_another_gateway_and_follows_no_redirect(fleet, tmp_path):
    receiver, path = fleet.enter_context(Receiver(307)), tmp_path / "webhooks"
    path.write_text("".join(f"{name} {receiver.url}/{name} {WEBHOOK_SECRET}\r\n" for name in ("ada", "bob")))
    first, client = fleet.gateway(f"--webhooks-file={path}")
    batch = wait_for(client, start_batch(client, b""))
    storage = storage_at(fleet.location, fleet.namespace)
    wait_until(lambda: first.logged("webhook_failed") and not stored_names(storage, "unfinished"))
    first.kill()
    second, client = fleet.gateway(f"--webhooks-file={path}")
    wait_until(lambda: len(receiver.calls) > 1 and not stored_names(storage, "webhooks"), seconds=120)

    assert {path for path, _, _ in receiver.calls} == {"/ada"}
    events = [
        client.webhooks.unwrap(body, headers, secret=WEBHOOK_SECRET) for _, headers, body in receiver.calls
    ]
    event = checked(events[0])
    assert (event.type, event.data.id, event.created_at) == ("batch.failed", batch.id, batch.failed_at)
    assert (events[1], receiver.calls[1][1]["webhook-id"]) == (event, event.id)
    with pytest.raises(openai.InvalidWebhookSignatureError):
        client.webhooks.unwrap(receiver.calls[1][2], receiver.calls[1][1], secret="another secret")
    assert WEBHOOK_SECRET not in first.log_text + second.log_text


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("ada http://127.0.0.1", "TENANT URL SECRET"),
        ("ada ftp://127.0.0.1 hunter2hunter2hunter2", "https://"),
        ("ada http://127.0.0.1:x hunter2hunter2hunter2", "https://"),
        ("ada http://127.0.0.1 hunter2", "under 16 bytes"),
        ("ada http://127.0.0.1 whsec_hunter2", "base64"),
    ],
)
def test_a_bad_line_of_the_webhooks_file_is_named_and_not_shown(tmp_path, line, problem):
    (path := tmp_path / "webhooks").write_text(f"# A comment\n\n{line}\n", "utf-16")
    with pytest.raises(TailraceError, match=f"line 3 .*{problem}") as refusal:
        list(read_endpoints(path))
    assert "hunter2" not in str(refusal.value).replace(str(path), "")
