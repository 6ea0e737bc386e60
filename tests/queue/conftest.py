import pytest

from tests.support.consumers import Holder


@pytest.fixture
def patient_last_look(monkeypatch):
    """A pause of the test's process then cannot pass for a Redis that is not answering."""
    monkeypatch.setattr("tailrace.client.read.LAST_LOOK_SECONDS", 120)


@pytest.fixture
async def make_holder(redis_url):
    holders = []

    def make(name="one", url=redis_url, **options):
        holders.append(Holder(url, name, **options))
        return holders[-1]

    yield make
    for holder in holders:
        await holder.close()


@pytest.fixture
def one(make_holder):
    return make_holder("one")


@pytest.fixture
def two(make_holder):
    return make_holder("two")
