import pytest

from benchmarks import seq2seq


@pytest.mark.slow
async def test_the_benchmark_compares_texts_with_the_fastest_batches_of_transformers(capsys):
    await seq2seq.benchmark(prompts=2, max_tokens=3, batch_size=(1, 2), rounds=1)
    theirs, ours = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert theirs[0].startswith("transformers, sorted, batches of ")
    assert (ours[0], ours[-1]) == ("Tailrace", "2")
