"""Embedding, reranking and token classification with BERT, against transformers."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import processors
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.gpu_check.accuracy import assert_near
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.subjects import generate, start_engine
from benchmarks.random_weights import END, make_tokenizer, save_random_model
from tailrace import Pooling, Request

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


def embed(bench: Bench) -> Figures:
    """Embeddings from a model in the shape of BERT base."""
    folder, texts = _bert(bench, "AutoModel", (30522, 768, 3072, 12, 12)), _texts(bench)
    found = _pooled(bench, folder, Request(inputs=texts, pooling=Pooling(type="mean", normalize=False)))
    model, tokenizer = load_reference(bench, folder, "AutoModel"), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(text, return_tensors="pt").to(bench.device) for text in texts]
    return assert_near(
        model, found, lambda: torch.cat([model(**each).last_hidden_state.mean(dim=1) for each in inputs])
    )


def rerank(bench: Bench) -> Figures:
    """Scores from a model in the shape of MiniLM, whose heads are 32 wide."""
    auto, query = "AutoModelForSequenceClassification", "where does the water go"
    folder, texts = _bert(bench, auto, (30522, 384, 1536, 6, 12)), _texts(bench)
    found = _pooled(bench, folder, Request(query=query, documents=texts, pooling=Pooling(normalize=False)))
    model, tokenizer = load_reference(bench, folder, auto), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(query, text, return_tensors="pt").to(bench.device) for text in texts]
    return assert_near(model, found, lambda: torch.cat([model(**each).logits for each in inputs]))


def token_classify(bench: Bench) -> Figures:
    """Each token's logits from a model in the shape of BERT base."""
    auto = "AutoModelForTokenClassification"
    folder, texts = _bert(bench, auto, (30522, 768, 3072, 12, 12), num_labels=9), _texts(bench)
    found = _pooled(bench, folder, Request(inputs=texts, pooling=Pooling(normalize=False)))
    model, tokenizer = load_reference(bench, folder, auto), AutoTokenizer.from_pretrained(folder)
    inputs = [tokenizer(text, return_tensors="pt").to(bench.device) for text in texts]
    return assert_near(model, found, lambda: torch.cat([model(**each).logits[0] for each in inputs]))


def _pooled(bench: Bench, folder: Path, request: Request) -> Tensor:
    """The engine's result under the default limits on a step, which are far higher for an encoder."""
    [result] = generate(start_engine(bench, folder, max_seqs=None, max_step_tokens=None), [request])
    return torch.tensor(result.pooled)


def _texts(bench: Bench) -> list[str]:
    generator = random.Random(0)
    lengths = [1, *(generator.randint(2, bench.size(450, tiny=30)) for _ in range(bench.size(99, tiny=3)))]
    return ["".join(generator.choices("abcdefgh .,?", k=length)) for length in lengths]


def _bert(bench: Bench, auto: str, sizes: tuple[int, ...], num_labels: int = 1) -> Path:
    settings: dict[str, Any] = dict(zip(_SIZES, bench.size(sizes, tiny=(320, 32, 48, 1, 2)), strict=True))
    settings |= {"model_type": "bert", "num_labels": num_labels}

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, auto, settings)
        names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer = make_tokenizer(settings["vocab_size"], ["[CLS]", END], model_input_names=names)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=f"[CLS] $A {END}",
            pair=f"[CLS] $A {END} $B:1 {END}:1",
            special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in ("[CLS]", END)],
        )
        tokenizer.save_pretrained(folder)

    return cached(bench, auto, settings, write)
