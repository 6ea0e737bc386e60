import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.perplexity import benchmark, cut_windows, gguf_perplexity, python_manual
from benchmarks.targets.spec import TargetSpec
from tailrace import TailraceError
from tailrace_engine import EngineConfig
from tests.support.checkpoints import BOS


def test_perplexity_is_that_of_transformers_on_each_windows_second_half(tiny_model, tmp_path):
    output = tmp_path / "out.json"
    benchmark(
        target=("exact=engine", "rounded=engine --quantization int8"),
        window=16,
        windows=3,
        output=output,
        engine=EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=256),
    )
    ids = torch.tensor(AutoTokenizer.from_pretrained(tiny_model)(python_manual()).input_ids[:48]).view(3, 16)
    ids[:, 0] = BOS
    labels = ids.masked_fill(torch.arange(16) < 9, -100)
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(ids, labels=labels).loss.exp().item()
    figures = json.loads(output.read_text())["perplexity"]
    assert figures["exact"] == pytest.approx(expected, rel=1e-4)
    assert figures["rounded"] != figures["exact"]


def test_a_bos_replaces_each_windows_first_token_and_a_short_text_is_refused():
    assert cut_windows([1, 5, 6, 7, 8, 9, 4], 3, 2, [1]) == [[1, 5, 6], [1, 8, 9]]
    with pytest.raises(TailraceError, match="5 tokens, too few for 2 windows of 3"):
        cut_windows([5, 6, 7, 8, 9], 3, 2, [])


def test_llama_cpps_figure_counts_only_if_it_reads_the_same_tokens(tmp_path):
    lines = {"llama-tokenize": "[5, 6, 7, 8]", "llama-perplexity": "Final estimate: PPL = 12.5 +/- 0.3"}
    for name, line in lines.items():
        (tmp_path / name).write_text(f"#!{sys.executable}\nprint({line!r})")
        (tmp_path / name).chmod(0o755)
    spec = TargetSpec("q4", "gguf", ["q4.gguf"])
    assert gguf_perplexity(spec, tmp_path, "text", [5, 6, 7, 8], 4, 1) == 12.5
    with pytest.raises(TailraceError, match=r"q4\.gguf reads other tokens"):
        gguf_perplexity(spec, tmp_path, "text", [5, 6, 7, 9], 4, 1)
