import pytest

from tests.support.checkpoints import save_random_llama
from tests.support.engines import Rig


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five-layers")
    return str(save_random_llama(folder, num_hidden_layers=5, tie_word_embeddings=True))


@pytest.fixture(scope="session")
def rig(model):
    return Rig(model)
