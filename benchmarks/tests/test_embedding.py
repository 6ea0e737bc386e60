import pytest

from benchmarks import embedding
from benchmarks.tests.scripted_peer import COMMAND


@pytest.mark.slow
async def test_the_embedding_benchmark_compares_each_ways_vectors_with_the_first(capsys):
    targets = ("Tailrace=redis", f"wrong={COMMAND} embeds")
    await embedding.benchmark(target=targets, sentences=6, per_request=(4, 1), rounds=1)
    *rows, wrong = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[0] for row in rows[1:]] == ["Tailrace, 4 a request", "Tailrace, 1 a request"]
    assert all(float(row[1]) > 0 and float(row[4]) >= 0.9999 for row in rows)
    assert wrong[0] == "wrong"
    assert float(wrong[4]) < 0.5
