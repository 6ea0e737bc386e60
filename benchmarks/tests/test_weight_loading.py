from benchmarks import weight_loading


def test_the_benchmark_gives_a_rate_for_each_repeat(tiny_model, capsys):
    weight_loading.benchmark(model=tiny_model, device="cpu", tensor_parallel=2, cold=True, repeats=2)
    output = capsys.readouterr().out
    assert output.count(" GB/s\n") == 2
    assert "peak resident memory" in output
