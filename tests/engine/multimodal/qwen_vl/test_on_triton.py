"""A tower and M-RoPE on the Triton back end: on a GPU if there is one, else under Triton's interpreter."""

import pytest

from tailrace_engine import Engine, EngineConfig
from tailrace_engine.runner import cuda_graphs
from tests.support import recorded_graph
from tests.support.engines import ask
from tests.support.images import greedy, noise
from tests.support.interpreter import DEVICE, INTERPRETED, quiet_interpreter
from tests.support.qwen_vl import save_random_qwen_vl, watch

pytestmark = quiet_interpreter


@pytest.mark.slow
def test_a_recorded_graph_follows_each_steps_position_deltas(tmp_path, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(cuda_graphs, "recorder", lambda kernels: recorded_graph.record)
        monkeypatch.setattr(cuda_graphs, "decode_sizes", lambda most_rows: [2])
        monkeypatch.setattr(cuda_graphs, "mixed_sizes", lambda most_tokens, hidden_size: [2])
    tower = {"depth": 1, "deepstack_visual_indexes": [0]}
    model = str(save_random_qwen_vl(tmp_path, "qwen3_vl", {"num_hidden_layers": 1}, tower))
    # The text outlasts the image's request, and so moves into the place that had its delta.
    requests = [
        watch(noise(1, 24, 16), sampling=greedy(2)),
        ask([5], max_tokens=4, ignore_eos=True, logprobs=0),
    ]

    def outputs(**options):
        options |= {"kv_cache_tokens": 64, "max_seqs": 2, "max_step_tokens": 32, "max_image_tokens": 6}
        engine = Engine(EngineConfig(model=model, dtype="float32", ngram_speculation=False, **options))
        return [result.outputs[0] for result in engine.generate(requests)]

    on_triton = outputs(kernels="triton", device=DEVICE.type, cuda_graphs=True, preemption="recompute")
    for found, expected in zip(on_triton, outputs(device="cpu"), strict=True):
        assert found.token_ids == expected.token_ids
        assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
