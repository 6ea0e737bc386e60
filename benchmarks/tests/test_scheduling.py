import pytest

from benchmarks import affinity, claim_time


async def test_claim_time_has_a_row_for_each_case(capsys):
    await claim_time.benchmark(waiting=(20, 300), tenants=(7,), claims=10)
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[:3] for row in rows] == [[a, "7", w] for a in ("no", "yes") for w in ("20", "300")]
    assert all(float(row[3]) > 0 for row in rows)


@pytest.mark.slow
async def test_the_affinity_benchmark_labels_its_stand_in_and_counts_hits(capsys, monkeypatch):
    monkeypatch.setattr(affinity, "WORKERS", 1)
    await affinity.benchmark(prefixes=1, requests=10, in_flight=(1,))
    lines = capsys.readouterr().out.splitlines()
    assert "stand-in" in lines[0]
    assert lines[-1] == "| 1 | 90.0% | 90.0% | 90.0% | 1.00 |"
