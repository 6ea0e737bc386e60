"""The Batches API through OpenAI's client, with real workers."""

import gzip
import json
from pathlib import Path

import openai
import pytest
from openai.types import Batch
from openai.types.chat import ChatCompletion

from tailrace.storage.objects import storage_at
from tests.support.batch_api import Fleet, jsonl, prompts, rows_of, start_batch, wait_for
from tests.support.gateway import CHAT, COMPLETIONS, checked
from tests.support.redis import wait_until
from tests.support.storage import stored_names

ROW = {"custom_id": "a", "method": "POST", "url": COMPLETIONS, "body": {"model": "tiny", "prompt": "x"}}


@pytest.fixture(scope="module")
def fleet(site, new_storage_location, tiny_model):
    with Fleet(site, new_storage_location(), tiny_model) as fleet:
        fleet.worker("tiny", stand_in_step_seconds=None, device="cpu")
        yield fleet


@pytest.fixture(scope="module")
def gateway(fleet):
    """The queue `idle` has no worker."""
    return fleet.gateway("--queue=tiny", "--queue=idle")[0]


def chat(text, **fields):
    return {"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 6} | fields


def test_a_batch_gives_the_answers_of_single_calls_in_order_with_its_counts_and_usage(
    fleet, client, tiny_model
):
    good = [
        chat("one\u2028", temperature=0),
        chat("two", seed=3, n=2, model=Path(tiny_model).name),
        chat("3", seed=4),
    ]
    data = jsonl([good[0], chat("bad", top_p=7), *good[1:]], CHAT).replace(b"\n", b"\r\n")
    expiry = {"anchor": "created_at", "seconds": 7200}
    made = start_batch(client, b"\xef\xbb\xbf" + data, CHAT, metadata={"a": "é"}, output_expires_after=expiry)
    assert (made.status, made.expires_at - made.created_at, made.model) == ("validating", 86400, "tiny")
    client.files.delete(made.input_file_id)

    batch = wait_for(client, made)
    assert set(batch.to_dict()) == set(Batch.model_fields)
    assert (batch.status, batch.metadata, batch.errors) == ("completed", {"a": "é"}, None)
    assert batch.request_counts.to_dict() == {"total": 4, "completed": 3, "failed": 1}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    rows, [failed] = rows_of(client, batch.output_file_id), rows_of(client, batch.error_file_id)
    assert [(row["custom_id"], row["error"]) for row in rows] == [("r0", None), ("r2", None), ("r3", None)]
    answers = [ChatCompletion.model_validate(row["response"]["body"], strict=True) for row in rows]
    singles = [client.chat.completions.create(**body) for body in good]
    assert [[c.to_dict() for c in a.choices] for a in answers] == [s.to_dict()["choices"] for s in singles]
    assert batch.usage.input_tokens == sum(single.usage.prompt_tokens for single in singles)
    assert batch.usage.total_tokens == sum(single.usage.total_tokens for single in singles)
    assert (failed["custom_id"], failed["response"]["status_code"]) == ("r1", 400)
    assert failed["response"]["body"]["error"]["param"] == "top_p"

    output = checked(client.files.retrieve(batch.output_file_id))
    assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
    with pytest.raises(openai.ConflictError, match="already completed"):
        client.batches.cancel(batch.id)
    with pytest.raises(openai.BadRequestError, match="batch_output"):
        client.batches.create(input_file_id=output.id, endpoint=CHAT, completion_window="24h")
    storage = storage_at(fleet.location, fleet.namespace)
    wait_until(lambda: not stored_names(storage, "unfinished"))
    left = stored_names(storage, "batches") + stored_names(storage, "files")
    assert not [name for name in left if "journal" in name or made.input_file_id in name]


def test_a_row_has_the_limits_of_a_call(client):
    batch = wait_for(client, start_batch(client, jsonl([{"model": "tiny", "prompt": ["a"] * 1000, "n": 9}])))
    [row] = rows_of(client, batch.error_file_id)
    assert (batch.status, batch.output_file_id, row["error"]["code"]) == ("completed", None, "too_large")


def test_a_file_with_rows_of_the_wrong_form_fails_and_names_each(fleet, client):
    rows = [
        ROW,
        ROW,
        ROW | {"custom_id": "b", "url": CHAT},
        ROW | {"custom_id": "c", "body": {"model": "idle", "prompt": "x"}},
        ROW | {"custom_id": "d", "body": {"prompt": "x"}},
        ROW | {"custom_id": None},
        {"custom_id": "e", "prompt": "a Tailrace request"},
    ]
    batch = wait_for(client, start_batch(client, "\n".join([*map(json.dumps, rows), "", "{"]).encode()))
    assert [(error.line, error.code, error.param) for error in batch.errors.data] == [
        (2, "duplicate_custom_id", "custom_id"),
        (3, "invalid_url", "url"),
        (4, "mismatched_model", "body.model"),
        (5, "missing_required_parameter", "body.model"),
        (6, "missing_required_parameter", "custom_id"),
        (7, "missing_required_parameter", "body"),
        (9, "invalid_json_line", None),
    ]
    assert (batch.status, batch.request_counts.total, batch.error_file_id) == ("failed", 0, None)
    assert (batch.failed_at >= batch.created_at, batch.in_progress_at) == (True, None)


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"\n", "empty_file", "no requests"),
        (jsonl(prompts(2, "gpt-4o")), "model_not_found", "use one of idle, tiny"),
        (gzip.compress(jsonl(prompts(2)), mtime=0), "invalid_json_line", "no compression"),
    ],
    ids=["empty", "unknown model", "gzip"],
)
def test_a_file_that_names_no_queue_fails_with_its_cause(client, data, code, words):
    error = wait_for(client, start_batch(client, data)).errors.data[0]
    assert (error.code, words in error.message) == (code, True), error


@pytest.mark.parametrize(
    ("field", "value", "status"),
    [
        ("endpoint", "/v1/audio/transcriptions", 400),
        ("completion_window", "soon", 400),
        ("completion_window", "31d", 400),
        ("input_file_id", "../../identity", 404),
        ("metadata", {"a": "x" * 513}, 400),
        ("metadata", dict.fromkeys(map(str, range(17)), ""), 400),
        ("output_expires_after", {"anchor": "created_at", "seconds": 60}, 400),
        ("colour", "red", 400),
    ],
)
def test_a_bad_field_is_refused_by_name(client, http, field, value, status):
    file = client.files.create(file=jsonl(prompts(1)), purpose="batch")
    body = {"input_file_id": file.id, "endpoint": COMPLETIONS, "completion_window": "24h", field: value}
    response = http.post("/v1/batches", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (status, field)


def test_batches_are_listed_cancelled_and_expired_for_their_tenant_alone(fleet, gateway, client):
    with gateway.client("bob") as bob:
        made = [start_batch(bob, data := jsonl(prompts(3, "idle")))]
        wait_until(lambda: fleet.length("idle") == 3)
        made.append(start_batch(bob, data, window="1s"))
        [(_, fields), *_] = fleet.site.call("XRANGE", f"{fleet.namespace}:{{idle}}:requests", "-", "+")
        assert (fields[b"tenant"], fields[b"priority"]) == (b"bob", b"100")
        assert [batch.id for batch in bob.batches.list(limit=1)] == [made[1].id, made[0].id]
        assert not {batch.id for batch in client.batches.list()} & {batch.id for batch in made}
        for action in client.batches.retrieve, client.batches.cancel:
            with pytest.raises(openai.NotFoundError, match=made[0].id):
                action(made[0].id)
        with pytest.raises(openai.NotFoundError, match=made[0].input_file_id):
            client.batches.create(input_file_id=made[0].input_file_id, endpoint=CHAT, completion_window="24h")

        assert checked(bob.batches.cancel(made[0].id)).cancelling_at
        for batch, status in zip((wait_for(bob, b) for b in made), ("cancelled", "expired"), strict=True):
            assert (batch.status, batch.request_counts.failed, batch.output_file_id) == (status, 3, None)
            assert batch.to_dict()[f"{status}_at"]
            rows = [
                (r["custom_id"], r["response"], r["error"]["code"]) for r in rows_of(bob, batch.error_file_id)
            ]
            assert rows == [(f"r{number}", None, f"batch_{status}") for number in range(3)]
        assert (bob.batches.cancel(made[0].id).status, fleet.length("idle")) == ("cancelled", 0)
