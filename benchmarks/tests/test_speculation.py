import gc
import re

from benchmarks import speculation
from tailrace_engine import EngineConfig


def test_the_speculation_benchmark_gives_the_ratio_of_its_two_sides(tiny_model, capsys, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    config = EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=4096, speculation_backoff=False)
    speculation.benchmark(cases=("edit",), max_tokens=40, repeats=1, engine=config)
    pattern = r"edit: .*; (\S+) a second plain, (\S+) speculating; ratio (\S+) .* of (\d+)"
    plain, drafting, ratio, drafted = map(float, re.search(pattern, capsys.readouterr().out).groups())
    assert abs(drafting / plain - ratio) < 0.02
    assert drafted > 0
