"""T5 and BART against transformers, and their bits in a crowd."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_check.accuracy import against_transformers
from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.gpu_check.checkpoints import cached, load_reference
from benchmarks.gpu_check.subjects import generate, request, start_engine
from benchmarks.random_weights import make_tokenizer, save_random_model
from tailrace import Request

_AUTO, _START = "AutoModelForSeq2SeqLM", 0


def seq2seq(bench: Bench, family: str) -> Figures:
    """A model with the widths of flan-t5-base or bart-large. Its prompts pass T5's longest distance."""
    folder, generator = _folder(bench, family), random.Random(0)
    options: list[dict[str, Any]] = [{}, {"temperature": 1, "seed": 1, "n": 2}]
    options += [{"beam_width": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.2}, {}]
    lengths, new_tokens = bench.size(([1000, 1, 300, 17], 150), tiny=([60, 1, 30, 17], 12))
    requests = [
        request(generator.choices(range(256, 300), k=length), max_tokens=new_tokens, logprobs=2, **each)
        for length, each in zip(lengths, options, strict=True)
    ]
    engine = start_engine(bench, folder, deterministic=True, prefix_caching=False)
    results = generate(engine, requests)
    for each, result in zip(requests, results, strict=True):
        assert generate(engine, [each])[0].outputs == result.outputs, "a request has other bits in a crowd"
    model = load_reference(bench, folder, _AUTO)

    def logits(request: Request, tokens: list[int]) -> Tensor:
        source, before = (
            torch.tensor([ids], device=model.device)
            for ids in (request.prompt_token_ids, [_START, *tokens[:-1]])
        )
        rows: Tensor = model(input_ids=source, decoder_input_ids=before).logits
        return rows[0]

    return against_transformers(model, requests, results, logits)


def _folder(bench: Bench, family: str) -> Path:
    real = (32128, 768, 12, 2048, 4) if family == "t5" else (50264, 1024, 16, 4096, 4)
    vocabulary, hidden, heads, inner, layers = bench.size(real, tiny=(320, 32, 2, 48, 1))
    tokens = {"decoder_start_token_id": _START, "eos_token_id": vocabulary - 1}
    settings: dict[str, Any] = {"model_type": family, "vocab_size": vocabulary, "d_model": hidden, **tokens}
    if family == "t5":
        settings |= {"num_heads": heads, "d_kv": hidden // heads, "d_ff": inner, "num_layers": layers}
        settings |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        settings["relative_attention_max_distance"] = bench.size(128, tiny=24)
    else:
        for side in "encoder", "decoder":
            settings |= {f"{side}_layers": layers, f"{side}_attention_heads": heads, f"{side}_ffn_dim": inner}

    def write(folder: Path) -> None:
        save_random_model(bench.device, folder, _AUTO, settings)
        make_tokenizer(vocabulary).save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps(tokens))

    return cached(bench, family, settings, write)
