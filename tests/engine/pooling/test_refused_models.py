"""Checkpoints whose output would be wrong: those with another head, and partial copies in the hub's cache."""

import json
import shutil

import pytest
from huggingface_hub import constants

from tailrace import Request, RequestError, TailraceError
from tailrace_engine import Engine, EngineConfig
from tests.support.engines import ask
from tests.support.pooling import save_random

COMMIT = "c" * 40


def start(model):
    return Engine(EngineConfig(model=str(model), device="cpu", kv_cache_tokens=256))


@pytest.mark.parametrize(
    "architecture",
    ["DistilBertForQuestionAnswering", "RobertaForMultipleChoice"],
)
def test_a_head_that_is_not_served_is_refused_by_its_name_or_its_tensors(tmp_path, architecture):
    save_random(tmp_path, architecture)
    with pytest.raises(TailraceError, match=f"the head of a {architecture}"):
        start(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(TailraceError, match=r"a head that is not served.*'(classifier|qa_outputs)"):
        start(tmp_path)


@pytest.mark.parametrize(
    "architecture", ["BertForPreTraining", "DistilBertForMaskedLM", "RobertaForMaskedLM"]
)
def test_a_base_model_with_its_pretraining_head_embeds(tmp_path, architecture):
    save_random(tmp_path, architecture)
    assert start(tmp_path).generate([Request(inputs=["fox"])])[0].pooled.shape == (1, 64)


@pytest.fixture
def cache_offline(tmp_path, monkeypatch):
    """Caches a folder as acme/model, as transformers does: with no list of the repository's files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "hub/models--acme--model"

    def cache(folder, *, not_downloaded=(), not_on_the_hub=()):
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(folder, root / "snapshots" / COMMIT, ignore=lambda *_: not_downloaded)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(COMMIT)
        (root / ".no_exist" / COMMIT).mkdir(parents=True)
        for name in not_on_the_hub:
            (root / ".no_exist" / COMMIT / name).touch()
        return "acme/model"

    return cache


def test_an_encoder_is_refused_offline_unless_its_modules_are_known(bert, cache_offline):
    folder = bert[0].checkpoint.folder
    with pytest.raises(TailraceError, match=r"cannot confirm whether 'acme/model' has modules\.json"):
        start(cache_offline(folder))
    engine = start(cache_offline(folder, not_on_the_hub=["modules.json"]))
    assert engine.generate([Request(inputs=["fox"])])[0].pooled.shape == (1, 64)


def test_a_language_model_with_unknown_modules_generates_offline_but_does_not_pool(tiny_model, cache_offline):
    engine = start(cache_offline(tiny_model))
    assert len(engine.generate([ask("fox", max_tokens=2)])[0].outputs[0].token_ids) == 2
    with pytest.raises(RequestError, match=r"cannot confirm .* modules\.json"):
        engine.add("embed", Request(inputs=["fox"]))


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_language_model_is_refused_offline_without_its_settings(tiny_model, cache_offline, name):
    with pytest.raises(TailraceError, match=f"cannot confirm whether 'acme/model' has {name}"):
        start(cache_offline(tiny_model, not_downloaded=[name]))
