from functools import cache

import pytest

from tests.support.engines import Rig
from tests.support.reply_formats import FAMILIES, save_speaker, with_family


@pytest.fixture(scope="package")
def speaker(tmp_path_factory):
    """Gives the rig, and a function that tokenizes, for a family's name or a template."""
    model = save_speaker(tmp_path_factory.mktemp("speaker"))

    @cache
    def speaker(name, marks_are_tokens=True):
        folder = tmp_path_factory.mktemp("family")
        template = FAMILIES[name].template if name in FAMILIES else name
        tokenizer = with_family(model, folder, template, marks_are_tokens)
        return Rig(str(folder)), lambda text: tokenizer.encode(text, add_special_tokens=False)

    return speaker
