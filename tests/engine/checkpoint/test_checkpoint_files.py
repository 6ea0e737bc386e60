"""Which of a checkpoint's files are needed, and how they decide a folder's revision."""

import hashlib
import io
import json
import os
import shutil

import pytest
import sentencepiece
from huggingface_hub import constants

from tailrace import TailraceError
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import TRAINING_TEXT

LARGE = 4 * 2**20


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(folder)


@pytest.fixture
def digest_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def folder(tmp_path, digest_cache):
    files = {
        "config.json": {},
        "model.safetensors.index.json": {"weight_map": {"w": "part[1].safetensors"}},
        "modules.json": [{"path": ""}, {"path": "dense"}],
    }
    large = ("model.safetensors", "part[1].safetensors", "dense/model.safetensors", "vocab.txt")
    write(tmp_path / "model", files | dict.fromkeys(large, bytes(LARGE)))
    return tmp_path / "model"


@pytest.mark.parametrize(
    "name", ["model.safetensors", "part[1].safetensors", "dense/model.safetensors", "vocab.txt"]
)
def test_one_changed_byte_is_another_revision_though_size_and_time_are_the_same(folder, name):
    before, status = resolve(str(folder)).revision, (folder / name).stat()
    with (folder / name).open("r+b") as file:
        file.seek(10_000)
        file.write(b"\1")
    os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = resolve(str(folder)).revision
    assert before != after == resolve(str(shutil.copytree(folder, folder.with_name("copy")))).revision


def test_a_second_start_reads_no_large_file_and_a_broken_cache_only_costs_time(
    folder, digest_cache, monkeypatch
):
    sizes, file_digest = [], hashlib.file_digest

    def counting(file, algorithm):
        sizes.append(os.fstat(file.fileno()).st_size)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", counting)
    first = resolve(str(folder))
    assert (resolve(str(folder)), sizes.count(LARGE)) == (first, 4)
    for entry in digest_cache.glob("*/*/*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert (resolve(str(folder)), sizes.count(LARGE)) == (first, 8)
    shutil.rmtree(digest_cache)
    digest_cache.touch()
    assert resolve(str(folder)) == first


def test_a_revision_starts_with_the_one_that_release_0_1_0_stored(folder):
    assert resolve(str(folder)).revision.partition("+")[0] == "local-37513d244db60bea"


@pytest.mark.parametrize(
    ("model_type", "files"),
    [
        ("distilbert", {}),
        ("xlm-roberta", {}),
        ("camembert", {}),
        ("gpt2", {}),
        ("qwen2", {"vocab.json": {"a": 0, "b": 1, "c": 2, "ab": 3}}),
    ],
)
def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path, model_type, files):
    files = files | {"config.json": {"model_type": model_type}, "model.safetensors": b""}
    with pytest.raises(TailraceError, match="the tokenizer of"):
        Tokenizer(resolve(write(tmp_path, files)))


def test_a_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TRAINING_TEXT),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=360,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    files = {"config.json": {"model_type": "llama"}, "model.safetensors": b""}
    files |= {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}
    tokenizer = Tokenizer(resolve(write(tmp_path, files | {"tokenizer.model": model.getvalue()})))
    text = "The fox leaves the café, ещё раз."
    token_ids = tokenizer.encode(text, "prompt", add_special_tokens=False)
    assert token_ids == sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert b"".join(map(tokenizer.token_bytes, token_ids)).decode() == f" {text}"
