import gc
import re

import pytest
import torch

from benchmarks import speculation_heads, toy_task


def test_no_symbol_of_a_toy_text_comes_twice():
    torch.manual_seed(0)
    assert all(len(set(text)) == toy_task.LENGTH for text in toy_task.texts(50).tolist())


@pytest.mark.slow
def test_the_head_benchmark_trains_once_and_reports_each_engine(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    small = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 7}
    monkeypatch.setattr(toy_task, "SETTINGS", toy_task.SETTINGS | small)
    for _ in range(2):
        speculation_heads.benchmark(folder=tmp_path, steps=20, requests=1, repeats=1, threads=1)
        monkeypatch.setattr(toy_task, "train", None)
    lines = re.findall(r"(\w+), (\S+): \d+ tokens a second; ratio", capsys.readouterr().out)
    assert (
        lines == [(case, name) for case in ("greedy", "sampled") for name in ("plain", "n-grams", "head")] * 2
    )
