import pytest
from transformers import AutoProcessor

from tests.support.engines import Rig


@pytest.fixture(scope="session")
def rig(tiny_vision_model):
    return Rig(tiny_vision_model, max_image_pixels=4_000_000)


@pytest.fixture(scope="session")
def processor(tiny_vision_model):
    return AutoProcessor.from_pretrained(tiny_vision_model)
