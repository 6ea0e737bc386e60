import pytest
import transformers

from tests.support.engines import Rig
from tests.support.pooling import TAGS, save_random


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-bert")
    model = save_random(folder, "BertModel")
    return Rig(str(folder)), model


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-tagger")
    model = save_random(folder, "BertForTokenClassification", id2label=TAGS)
    return Rig(str(folder)), model


@pytest.fixture(scope="session")
def llama(tiny_model):
    return Rig(tiny_model), transformers.AutoModel.from_pretrained(tiny_model).requires_grad_(False)
