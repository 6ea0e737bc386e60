"""These checks need git's history, so only scripts/check-upgrade runs them."""

from types import SimpleNamespace

import pytest

from tests.support.checkpoints import save_random_adapter

pytest.register_assert_rewrite("tests.upgrade.workload")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    from tests.upgrade.workload import save_model

    folder, adapter = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("adapter")
    tokenizer = save_model(folder)
    save_random_adapter(folder, adapter)
    return SimpleNamespace(
        folder=folder, tokenizer=tokenizer, adapter={"name": "tuned", "source": str(adapter)}
    )
