import pytest

from tests.support.batch_api import Fleet


@pytest.fixture
def fleet(site, storage_location, tiny_model):
    with Fleet(site, storage_location, tiny_model) as fleet:
        yield fleet
