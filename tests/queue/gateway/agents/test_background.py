import json
from itertools import islice

import openai
import pytest

from tailrace.storage.objects import storage_at
from tests.support.api_types import named_events, valid_response_events
from tests.support.batch_api import WEBHOOK_SECRET, Fleet
from tests.support.gateway import Site, checked
from tests.support.redis import wait_until
from tests.support.scripted_model import script
from tests.support.storage import stored_names

PATH = "/v1/responses"


def announced(receiver, client, id):
    def calls():
        return [call for call in receiver.calls if id.encode() in call[2]]

    wait_until(calls, 120)
    _, headers, body = calls()[0]
    return checked(client.webhooks.unwrap(body, headers, secret=WEBHOOK_SECRET)).type


def test_a_stream_continues_elsewhere_after_its_worker_and_its_gateway_are_killed(
    site, storage_location, tiny_model, hooks_flag, receiver
):
    body = {"model": "stand-in", "input": "a", "max_output_tokens": 400, "background": True, "stream": True}
    with Fleet(site, storage_location, tiny_model) as fleet:
        (first, _), (second, client) = [fleet.gateway("--queue=stand-in", hooks_flag) for _ in range(2)]
        slow = fleet.worker(stand_in_step_seconds=0.2, lease_seconds=2)
        with first.http() as http, http.stream("POST", PATH, json=body) as stream:
            before = list(islice(named_events(stream), 7))
        slow.kill()
        first.kill()
        id = json.loads(before[0])["response"]["id"]
        assert client.responses.retrieve(id).status in ("queued", "in_progress")
        with second.http() as http:
            with http.stream("GET", f"{PATH}/{id}?stream=true&starting_after=6") as stream:
                fleet.worker(lease_seconds=2)
                both = before + list(named_events(stream))
            with http.stream("GET", f"{PATH}/{id}?stream=true") as stream:
                assert list(named_events(stream)) == both
            with http.stream("POST", PATH, json=body) as stream:
                undisturbed = list(map(json.loads, named_events(stream)))
        events = valid_response_events(list(map(json.loads, both)))
        assert "delta" in events[6]
        assert [event.get("delta") for event in events] == [event.get("delta") for event in undisturbed]
        assert events[-1]["response"]["usage"]["output_tokens"] == 400
        assert announced(receiver, client, id) == "response.incomplete"


def test_it_ends_and_is_announced_with_no_reader_after_its_gateway_and_redis_are_lost(
    storage_location, tiny_model, hooks_flag, receiver
):
    with Site() as site, Fleet(site, storage_location, tiny_model) as fleet:
        first, client = fleet.gateway("--queue=stand-in", hooks_flag)
        call = {"model": "stand-in", "input": "a", "background": True}
        good, bad = [checked(client.responses.create(**call, max_output_tokens=n)) for n in (5, 10**9)]
        assert (good.status, checked(client.responses.retrieve(good.id)).status) == ("queued", "queued")
        first.kill()
        site.call("FLUSHALL")
        _, client = fleet.gateway("--queue=stand-in", hooks_flag)
        fleet.worker()
        assert announced(receiver, client, good.id) == "response.incomplete"
        assert announced(receiver, client, bad.id) == "response.failed"
        storage = storage_at(storage_location, fleet.namespace)
        wait_until(lambda: not stored_names(storage, "responses/unfinished"))
        assert checked(client.responses.retrieve(good.id)).usage.output_tokens == 5
        assert checked(client.responses.retrieve(bad.id)).error.code == "invalid_prompt"


def test_the_clients_helper_resumes_one_that_completed(client, receiver):
    id = client.responses.create(model="scripted", input=script("One two three."), background=True).id
    assert announced(receiver, client, id) == "response.completed"
    with client.responses.stream(response_id=id, starting_after=5) as stream:
        assert [e.delta for e in stream if e.type == "response.output_text.delta"] == [" two", " three."]
        assert stream.get_final_response().output_text == "One two three."
    assert client.responses.cancel(id).status == "completed"


def test_it_is_cancelled_with_no_worker(client, receiver):
    with client.responses.create(model="idle", input="a", background=True, stream=True) as stream:
        id = next(stream).response.id
        with pytest.raises(openai.BadRequestError, match="has not ended"):
            client.responses.create(model="idle", input="b", previous_response_id=id)
        assert checked(client.responses.cancel(id)).status == "cancelled"
        assert checked(list(stream)[-1]).response.status == "cancelled"
    [last] = client.responses.retrieve(id, stream=True, starting_after=50)
    assert (last.sequence_number, last.response.status) == (51, "cancelled")
    assert announced(receiver, client, id) == "response.cancelled"
    client.responses.delete(id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(id)
