"""The bound on a tenant's stored responses."""

import time

import openai
import pytest

from tailrace.gateway.responses.records import Responses
from tailrace.storage.objects import storage_at
from tests.support.batch_api import Fleet
from tests.support.redis import wait_until

FLAGS = "--queue=idle", "--response-quota-bytes=50000"


def test_a_tenant_at_its_quota_stores_no_more_until_it_deletes_some(site, tmp_path):
    def store(client):
        return client.responses.create(model="idle", input="a" * 30_000, background=True)

    def assert_is_refused(client):
        with pytest.raises(openai.APIStatusError, match=r"--response-quota-bytes.*store: false") as refusal:
            store(client)
        assert (refusal.value.status_code, refusal.value.code) == (413, "storage_quota_exceeded")

    def has_counted(client):
        """A gateway waits only briefly for its first listing. This call stores nothing either way."""
        with pytest.raises(openai.APIStatusError) as refusal:
            client.responses.create(model="idle", input="a", previous_response_id="resp_1")
        return refusal.value.status_code == 413

    with Fleet(site, tmp_path, None) as fleet:
        gateway, client = fleet.gateway(*FLAGS)
        first, second = store(client), store(client)
        assert_is_refused(client)
        _, second_client = fleet.gateway(*FLAGS)
        wait_until(lambda: has_counted(second_client))
        assert_is_refused(second_client)
        assert fleet.length("idle") == 2
        with gateway.client("bob") as other:
            store(other)
        client.responses.cancel(second.id)
        collection = Responses(storage := storage_at(str(tmp_path), fleet.namespace)).collection
        sizes = [hold.num_bytes for hold in collection.holds("ada")]
        assert sorted(sizes) == [4096, 32768, 32768]
        for response in first, second:
            client.responses.delete(response.id)
        assert not any(hold.num_bytes for hold in collection.holds("ada"))
        store(client)
        collection.sweep(time.time() + 31 * 24 * 3600)
        assert not list(storage.objects("responses/items"))
