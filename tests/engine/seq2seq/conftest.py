from functools import cache

import pytest

from tests.support.engines import Rig
from tests.support.seq2seq import FLAN, SUMMARIZING, load_reference, save_seq2seq


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Gives the rig and transformers' model of a kind. BART's generation config is a summarizer's."""

    @cache
    def serve(kind):
        folder = save_seq2seq(tmp_path_factory.mktemp(kind), kind, SUMMARIZING if kind == "bart" else {})
        return Rig(folder), load_reference(folder)

    return serve


@pytest.fixture(scope="session")
def flan():
    return Rig(FLAN)
