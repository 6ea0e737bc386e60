import pytest

from tests.support.checkpoints import REAL_MODEL, reference_cache
from tests.support.engines import Rig


@pytest.fixture(scope="session")
def rig(tiny_model):
    return Rig(tiny_model)


@pytest.fixture(scope="session")
def real_rig(real_model):
    return Rig(real_model)


@pytest.fixture(scope="session")
def reference(tiny_model):
    return load_reference(tiny_model)


@pytest.fixture(scope="session")
def real_reference():
    return load_reference(REAL_MODEL)


def load_reference(name):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, cache_dir=reference_cache())
    return model.requires_grad_(False)
