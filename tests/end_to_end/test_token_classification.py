"""A token classifier behind real workers: the client, a takeover, the gateway and batches."""

import asyncio
import base64
import csv
import json

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace import AsyncClient, Client, Request, TailraceError, TokenScores, run_batch
from tailrace.redis_io.keys import QueueKeys
from tests.support.batch_files import batch
from tests.support.engines import Rig
from tests.support.gateway import KEY_FLAGS, GatewayProcess, Site, error_of, http
from tests.support.pooling import TAGS, TEXTS, pool, save_random
from tests.support.raw_queue import KEYS, RawQueue
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess

__all__ = ["batch", "http"]

PADDED = "  🙂 Zoe\u0308 met\r\nthe fox in 東京 "


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("tagger"), "BertForTokenClassification", id2label=TAGS)
    return Rig(str(folder))


@pytest.fixture(scope="module")
def site(rig):
    with Site() as server, WorkerProcess(server.url, rig.checkpoint.folder, device="cpu") as worker:
        worker.wait_until_ready()
        yield server


@pytest.fixture(scope="module")
def gateway(site):
    with GatewayProcess(site.url, *KEY_FLAGS) as gateway:
        yield gateway


@pytest.fixture
def folder(tmp_path, monkeypatch, site):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TAILRACE_REDIS", site.url)
    return tmp_path


def alone(rig, text):
    return TokenScores.split(pool(rig, inputs=[text]), [text])[0]


def entities_of(rig, text, *strategy):
    entities = msgspec.to_builtins(alone(rig, text).entities(*strategy))
    assert entities
    return entities


@pytest.mark.slow
async def test_another_worker_finishes_a_killed_ones_request_with_the_same_bits(rig, redis_url, redis_client):
    texts = [f"{number} {TEXTS[number % len(TEXTS)]}" for number in range(1200)]
    model, queue = rig.checkpoint.folder, RawQueue(redis_client)
    with StepGate() as gate, WorkerProcess(redis_url, model, name="one", gate=gate) as first:
        async with AsyncClient(redis_url) as client:
            request_id = await client.submit(Request(inputs=texts))
            await first.ready()
            await gate.allow_until(lambda: redis_client.exists(KEYS.progress(request_id)))
            first.kill()
            await queue.lapse_all()
            with WorkerProcess(redis_url, model, name="two") as second:
                await second.ready()
                crowd = await asyncio.gather(*(client.token_classify(text) for text in texts[:6]))
                result = await client.result(request_id, timeout=60)
                assert len(second.logged("resuming")) == 1

    assert (result.metrics.worker, result.metrics.attempts) == ("two", 2)
    expected = pool(rig, inputs=texts)
    assert np.array_equal(result.pooled, expected.pooled)
    assert np.array_equal(result.token_offsets, expected.token_offsets)
    for found in *crowd, *TokenScores.split(result, texts)[::100]:
        assert np.array_equal(found.scores, (own := alone(rig, found.text)).scores)
        assert np.array_equal(found.offsets, own.offsets)


def test_the_blocking_client_gives_each_input_its_tokens_from_aux_buffers(rig, site):
    with Client(site.url) as client:
        text, ids = client.token_classify(iter([PADDED, [5, 6]]), timeout=60)
        request_id = client.submit({"inputs": TEXTS})
        client.result(request_id, timeout=60)
    assert text.entities() == alone(rig, PADDED).entities()
    assert (ids.offsets, ids.scores.shape) == (None, (2, len(TAGS)))
    [(_, fields)] = site.call("XRANGE", QueueKeys().results(request_id), "-", "+")
    dtype, shape, number = msgspec.msgpack.decode(fields[b"body"])["token_offsets"]
    offsets = np.frombuffer(fields[b"aux%d" % number], dtype).reshape(shape)
    assert np.array_equal(offsets, pool(rig, inputs=TEXTS).token_offsets)


def test_the_gateway_adds_labels_offsets_and_entities_to_vllms_reply(rig, http):
    reply, expected = http.post("/pooling", json={"input": [PADDED, [5, 6]]}).json(), alone(rig, PADDED)
    assert (reply["object"], reply["labels"]) == ("list", list(TAGS.values()))
    assert reply["usage"]["prompt_tokens"] == len(expected.scores) + 2
    text, ids = reply["data"]
    assert text == {
        "index": 0,
        "object": "pooling",
        "data": expected.scores.tolist(),
        "offsets": [None, *expected.offsets[1:].tolist()],
        "entities": entities_of(rig, PADDED),
    }
    assert (len(ids["data"]), ids["offsets"], ids["entities"]) == (2, None, None)

    def post(**fields):
        return http.post("/v1/pooling", json={"model": "default", "input": PADDED} | fields)

    def first(**fields):
        return post(**fields).json()["data"][0]

    assert first(aggregation_strategy="simple")["entities"] == entities_of(rig, PADDED, "simple")
    raw = first(
        task="token_classify", use_activation=False, encoding_format="base64", aggregation_strategy="none"
    )
    assert (
        base64.b64decode(raw["data"])
        == pool(rig, prompt=PADDED, pooling={"normalize": False}).pooled.tobytes()
    )
    assert raw["entities"] is None
    vector = pool(rig, task="embed", prompt=PADDED, pooling={"dimensions": 4}).pooled[0]
    assert first(task="embed", dimensions=4) == {"index": 0, "object": "pooling", "data": vector.tolist()}
    rows = pool(rig, task="embed", prompt=PADDED, pooling={"type": "all", "normalize": True}).pooled
    assert first(task="token_embed")["data"] == rows.tolist()
    assert len(first(input=PADDED * 50, truncate_prompt_tokens=7)["offsets"]) == 7
    whole, expected = first(input=PADDED * 150), alone(rig, PADDED * 150)
    assert len(whole["offsets"]) > 2048  # The reply is written in pieces of that many.
    assert (whole["offsets"][1:], whole["data"]) == (expected.offsets[1:].tolist(), expected.scores.tolist())
    assert whole["entities"] == entities_of(rig, PADDED * 150)
    packed = first(input=PADDED * 150, encoding_format="base64")["data"]
    assert base64.b64decode(packed, validate=True) == expected.scores.tobytes()
    assert error_of(post(input=[5] * 131))[1] == "too_large"
    assert error_of(post(task="classify"))[1] == "unsupported"
    assert error_of(post(aggregation_strategy="best")) == (400, "invalid_request")


def test_a_table_gets_entities_whose_offsets_index_its_own_cells(rig, batch, folder):
    texts = [PADDED, TEXTS[1], "fox " * 200]
    content = "system,text\r\n" + "".join(f'unused,"{text}"\r\n' for text in texts)
    options = "--column=text", "--entities"
    assert batch(content, *options, name="in.csv", output="out.parquet").status == 0
    table = pq.read_table(folder / "out.parquet").to_pydict()
    assert list(table) == ["system", "text", "entities", "prompt_tokens", "error"]
    assert table["text"] == texts
    assert table["entities"] == [entities_of(rig, text) for text in texts]

    options += "--truncate", "--aggregation-strategy=simple"
    assert batch(None, *options, name="in.csv", output="out.csv").status == 0
    with (folder / "out.csv").open(newline="", encoding="utf-8") as file:
        assert json.loads(next(csv.DictReader(file))["entities"]) == entities_of(rig, PADDED, "simple")


def test_run_batch_finds_entities(rig, site):
    table = pa.table({"prompt": [PADDED]})
    assert run_batch(table, site.url, entities=True)["entities"].to_pylist() == [entities_of(rig, PADDED)]
    for options, problem in (
        ({"entities": True, "embed": True}, "`entities` makes no embeddings"),
        ({"entities": True, "max_tokens": 3}, "`entities` generates nothing"),
        ({"entities": True, "aggregation_strategy": "best"}, "`aggregation_strategy` must be one of"),
        ({"aggregation_strategy": "max"}, "goes with `entities`"),
    ):
        with pytest.raises(TailraceError, match=problem):
            run_batch(table, site.url, **options)


def test_jsonl_rows_are_http_bodies_or_requests(rig, batch):
    lines = [{"id": "http", "url": "/pooling", "body": {"input": PADDED}}, {"id": "own", "inputs": [PADDED]}]
    rows = batch("".join(json.dumps(line) + "\n" for line in lines)).by_id
    assert rows["http"]["response"]["body"]["data"][0]["entities"] == entities_of(rig, PADDED)
    offsets = rows["own"]["response"]["body"]["token_offsets"]
    assert base64.b64decode(offsets[2]) == alone(rig, PADDED).offsets.tobytes()
