import csv
import json
import subprocess
import time

import openai
import pydantic
import pytest
from openai.types.responses import ResponseItemList

from tailrace.gateway.responses.records import Responses
from tailrace.storage.objects import storage_at
from tests.support.api_types import named_events, valid, valid_response, valid_response_events
from tests.support.batch_api import Fleet, jsonl, rows_of, start_batch, wait_for
from tests.support.gateway import checked, error_of
from tests.support.redis import wait_until
from tests.support.scripted_model import HERMES, script
from tests.support.workers import TAILRACE

PATH = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
LOOP = script("<think>Ask 🙂</think>" + HERMES.calls([("weather", {"city": "Oslo"})]), '{"rain": true}')


class Forecast(pydantic.BaseModel):
    rain: bool


def ask(client, input="hi", **fields):
    return checked(client.responses.create(model="scripted", input=input, **fields))


def test_a_tool_loop_with_typed_output_reads_the_same_chat_however_it_is_continued(client):
    with client.responses.stream(model="scripted", input=LOOP, tools=TOOLS, text_format=Forecast) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.function_call_arguments.delta"]
        first = stream.get_final_response()
    thought, call = checked(client.responses.retrieve(first.id)).output
    assert (thought.content[0].text, json.loads(snapshots[-1])) == ("Ask 🙂", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    user, bare = {"role": "user", "content": LOOP}, {"type": "reasoning", "id": thought.id, "summary": []}
    packed = ask(client, LOOP, tools=TOOLS, store=False, include=["reasoning.encrypted_content"]).output[0]
    ways = [
        {"input": [result], "previous_response_id": first.id},
        {"input": [user, *({"type": "item_reference", "id": item.id} for item in first.output), result]},
        {"input": [user, bare, call, result]},
        {"input": [user, packed.to_dict() | {"content": None}, call, result], "store": False},
        {"input": [user, call, result]},
    ]
    replies = [client.responses.parse(model="scripted", tools=TOOLS, text_format=Forecast, **w) for w in ways]
    assert [reply.output_parsed for reply in replies] == [Forecast(rain=True)] * 5
    *lengths, without_reasoning = [reply.usage.input_tokens for reply in replies]
    assert len(set(lengths)) == 1
    assert lengths[0] > without_reasoning


def test_a_stream_is_valid_and_is_stored_before_it_ends(http):
    with http.stream(
        "POST", PATH, json={"model": "scripted", "input": LOOP, "tools": TOOLS, "stream": True}
    ) as s:
        events = valid_response_events(list(map(json.loads, named_events(s))))
    response = events[-1]["response"]
    assert http.get(f"{PATH}/{response['id']}").json() == response
    assert error_of(http.get(f"{PATH}/{response['id']}?stream=true")) == (400, "invalid_request")


def test_a_conversation_is_stored_once_and_listed_in_pages(client, http, fleet):
    storage, ids = storage_at(fleet.location, fleet.namespace), [None]
    for number in range(40):
        ids.append(ask(client, f"turn {number:02}", previous_response_id=ids[-1], max_output_tokens=2).id)
    folder = Responses(storage).collection.folder("ada", ids[1])
    sizes = [len(storage.get(f"{folder}/{id}")) for id in ids[1:]]
    assert sizes[-1] < sizes[20] + 10
    items = list(client.responses.input_items.list(ids[-1], order="asc", limit=30))
    assert [item.content[0].text for item in items[::2]] == [f"turn {number:02}" for number in range(40)]
    page = valid(ResponseItemList, http.get(f"{PATH}/{ids[-1]}/input_items").json())
    assert [item["id"] for item in page["data"]] == [item.id for item in items[:-21:-1]]
    client.responses.delete(ids[3])
    with pytest.raises(openai.BadRequestError, match=f"{ids[3]}', which was deleted"):
        ask(client, previous_response_id=ids[-1])
    assert storage.get(f"{folder}/{ids[3]}") is None


def test_another_tenant_finds_nothing(gateway, client):
    response = ask(client)
    with gateway.http("bob") as bob:
        for method, end in ("GET", ""), ("DELETE", ""), ("POST", "/cancel"), ("GET", "/input_items"):
            assert error_of(bob.request(method, f"{PATH}/{response.id}{end}")) == (404, "response_not_found")
        body = {"model": "scripted", "input": "a", "previous_response_id": response.id}
        assert error_of(bob.post(PATH, json=body)) == (400, "previous_response_not_found")
        body = {"model": "scripted", "input": [{"id": response.output[0].id}]}
        assert error_of(bob.post(PATH, json=body)) == (404, "item_not_found")
    assert client.responses.retrieve(response.id) == response


def test_a_failure_to_store_fails_the_call_and_responses_expire(site, tiny_model, tmp_path):
    with Fleet(site, tmp_path, tiny_model) as fleet:
        gateway, client = fleet.gateway("--queue=tiny", "--response-expiry-seconds=1")
        fleet.worker("tiny", stand_in_step_seconds=None, device="cpu")
        (blocker := tmp_path / fleet.namespace / "responses").parent.mkdir(exist_ok=True)
        blocker.touch()
        call = {"model": "tiny", "input": "a", "max_output_tokens": 3}
        for fields in {}, {"stream": True}, {"background": True}:
            with pytest.raises(openai.APIError, match="store: false"):
                list(client.responses.create(**call, **fields))
        unstored = checked(client.responses.create(**call, store=False, top_logprobs=2, temperature=0))
        assert {len(token.top_logprobs) for token in unstored.output[0].content[0].logprobs} == {2}
        blocker.unlink()
        id = client.responses.create(**call).id
        with gateway.http() as http:
            wait_until(lambda: http.get(f"{PATH}/{id}").status_code == 404)
        storage = storage_at(str(tmp_path), fleet.namespace)
        assert list(storage.objects("responses/items"))
        Responses(storage).collection.sweep(time.time() + 1000)
        assert not list(storage.objects("responses"))


def test_it_is_a_batch_endpoint(client):
    bodies = [{"model": "scripted", "input": script("Yes.")}, {"model": "scripted", "background": True}]
    batch = wait_for(client, start_batch(client, jsonl(bodies, PATH), PATH))
    [row], [refused] = rows_of(client, batch.output_file_id), rows_of(client, batch.error_file_id)
    body = valid_response(row["response"]["body"])
    assert (body["output"][0]["content"][0]["text"], body["store"]) == ("Yes.", False)
    assert batch.usage.total_tokens == body["usage"]["total_tokens"]
    assert "background" in refused["error"]["message"]


def test_the_batch_command_writes_rows_of_both_apis_to_a_table(fleet, tmp_path):
    prompt = script(HERMES.thinking % "Hm." + "Yes.")
    message = {"messages": [{"role": "user", "content": prompt}], "thinking": {"type": "adaptive"}}
    rows = [{"url": PATH, "body": {"input": prompt}}, {"url": "/v1/messages", "body": message}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--redis={fleet.site.url}", f"--namespace={fleet.namespace}", "--queue=scripted"
    subprocess.run([TAILRACE, "batch", "in.jsonl", "-o", "out.csv", *flags], cwd=tmp_path, check=True)
    first, second = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (first["answer"], first["finish_reason"]) == (second["answer"], "stop") == ("Yes.", "stop")
    assert first["prompt_tokens"] == second["prompt_tokens"] != ""
    assert first["reasoning"] == second["reasoning"] == "Hm."
