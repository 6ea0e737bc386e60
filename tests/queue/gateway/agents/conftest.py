import pytest

from tests.support.batch_api import WEBHOOK_SECRET, Fleet, Receiver
from tests.support.scripted_model import SCRIPTED_OPTIONS, save_scripted_model


@pytest.fixture(scope="package")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="package")
def hooks_flag(receiver, tmp_path_factory):
    (path := tmp_path_factory.mktemp("hooks") / "hooks").write_text(f"ada {receiver.url} {WEBHOOK_SECRET}")
    return f"--webhooks-file={path}"


@pytest.fixture(scope="package")
def fleet(site, new_storage_location, tmp_path_factory):
    with Fleet(site, new_storage_location(), save_scripted_model(tmp_path_factory.mktemp("model"))) as fleet:
        fleet.worker("scripted", stand_in_step_seconds=None, **SCRIPTED_OPTIONS)
        yield fleet


@pytest.fixture(scope="package")
def gateway(fleet, hooks_flag):
    """The queue `scripted` writes what its prompt says, and the queue `idle` has no worker."""
    return fleet.gateway("--queue=scripted", "--queue=idle", hooks_flag)[0]
