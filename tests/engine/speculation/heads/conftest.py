import pytest

from tests.support.checkpoints import save_random_llama
from tests.support.engines import Rig
from tests.support.families import save_family
from tests.support.heads import add_mtp


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """By default a head reads the inputs of its layers 2, 4 and 6."""
    return Rig(str(save_random_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=9)))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """A Qwen3.5 with experts, recurrent layers and an MTP layer."""
    return Rig(str(add_mtp(save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text"))))
