"""Where a head's files come from, and the heads that are refused at start."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path

import pytest
import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine.speculation.heads.eagle3_files import resolve_eagle3
from tests.engine.speculation.heads.watching import head_core
from tests.support.checkpoints import save_random_decoder
from tests.support.families import save_family
from tests.support.heads import save_eagle3, save_tiny_eagle3
from tests.support.models import edit_config, edit_weights


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"hidden_size": 128}, {}, "whose hidden size is 128, not 64"),
        ({"vocab_size": 500}, {}, "whose vocabulary size is 500, not 384"),
        ({"eagle_aux_hidden_state_layer_ids": None}, {}, r"after \[2, 1, -1\] layers, and the model has 2"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, {}, "Expected `array`"),
        ({"eagle_aux_hidden_state_layer_ids": [1]}, {}, r"fc.weight .* has shape \[64, 128\]"),
        ({"speculators_model_type": "dflash"}, {}, "'dflash', and only 'eagle3' is supported"),
        ({"hidden_act": "gelu"}, {}, "hidden_act is 'gelu'"),
        ({}, {"d2t": None}, "lacks d2t"),
        ({}, {"d2t": torch.tensor([0, 0, 400])}, "d2t does not name 3 of 384 tokens"),
        ({}, {"d2t": torch.tensor([1, 0, 0])}, "d2t does not name 3 of 384 tokens, each once"),
        ({}, {"d2t": torch.zeros(3)}, "d2t .* is torch.float32"),
        ({}, {"input_norm.weight": torch.ones(128)}, "does not use, such as 'input_norm.weight'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_reason(tiny_model, tmp_path, settings, tensors, reason):
    head = save_tiny_eagle3(tiny_model, tmp_path, draft_tokens=[3, 5, 9])
    edit_config(tmp_path, **settings)
    edit_weights(tmp_path, tensors)
    with pytest.raises(TailraceError, match=f"cannot load --draft-model: .*{reason}"):
        head_core(tiny_model, head)


class _MakesFolder:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return Path.mkdir, (self._path,)


def test_a_pickle_that_is_more_or_less_than_tensors_is_refused_and_never_run(tiny_model, tmp_path):
    head, path = save_tiny_eagle3(tiny_model, tmp_path, pickled=True), tmp_path / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(TailraceError, match=r"pytorch_model\.bin: it is damaged"):
        head_core(tiny_model, head)
    for held, reason in (
        ({"fc.weight": _MakesFolder(tmp_path / "ran")}, "more than tensors"),
        ([1], "by name"),
    ):
        torch.save(held, path)
        with pytest.raises(TailraceError, match=reason):
            head_core(tiny_model, head)
    assert not (tmp_path / "ran").exists()
    path.unlink()
    with pytest.raises(TailraceError, match=r"has no model\.safetensors or pytorch_model\.bin"):
        head_core(tiny_model, head)


@pytest.mark.parametrize("split", ["tensor_parallel", "pipeline_parallel"])
def test_a_split_model_is_refused(hybrid, tmp_path, split):
    model = hybrid.checkpoint.folder
    for head, option in (None, "--mtp-speculation"), (save_tiny_eagle3(model, tmp_path), "--draft-model"):
        with pytest.raises(
            TailraceError, match=f"{option} cannot .* split model.*--{split.replace('_', '-')}"
        ):
            head_core(model, head, **{split: 2})


def test_a_model_that_has_no_mtp_layer_is_refused(tiny_model, tmp_path):
    with pytest.raises(TailraceError, match=r"--mtp-speculation reads the MTP layers of Qwen3\.5"):
        head_core(tiny_model)
    with pytest.raises(TailraceError, match=r"--mtp-speculation needs .* has no mtp\.fc\.weight"):
        head_core(save_family(tmp_path, "qwen3_5_text"))
    with pytest.raises(TailraceError, match="give only one"):
        head_core(tiny_model, ngram_speculation=True)


def test_a_model_that_runs_through_transformers_is_refused(tmp_path):
    model = save_random_decoder(tmp_path / "model", "granite")
    with pytest.raises(TailraceError, match=r"--draft-model needs .* runs through transformers"):
        head_core(model, save_tiny_eagle3(model, tmp_path / "head"))


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_the_hub_is_asked_for_a_pickle_only_if_it_has_no_safetensors(
    tiny_model, tmp_path, monkeypatch, weights
):
    remote, snapshot = tmp_path / "remote", tmp_path / ("c" * 40)
    for pickled in {True, weights == "pytorch_model.bin"}:
        save_eagle3(tiny_model, remote, pickled=pickled)
    snapshot.mkdir()

    def download_matching(model, revision, allow_patterns):
        assert (model, revision) == ("acme/head", snapshot.name)
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: snapshot / name)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_matching)
    assert resolve_eagle3("acme/head", None).revision == snapshot.name
    assert sorted(path.name for path in snapshot.iterdir()) == ["config.json", weights]
    (remote / "config.json").write_text(json.dumps({"model_type": "llama"}))
    assert resolve_eagle3("acme/head", None) is None
