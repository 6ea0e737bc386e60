"""The whole engine on the Triton back end: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch

from tailrace_engine.config import EngineConfig
from tailrace_engine.engine import Engine
from tailrace_engine.runner import cuda_graphs
from tests.support import recorded_graph
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import ask
from tests.support.families import save_family
from tests.support.interpreter import DEVICE, INTERPRETED, quiet_interpreter

pytestmark = quiet_interpreter


def test_the_engine_on_triton_gives_the_tokens_of_transformers_through_padded_graphs(tiny_model, monkeypatch):
    from transformers import AutoModelForCausalLM

    replayed_sizes = []

    def record(step):
        replay = recorded_graph.record(step)
        return lambda: replayed_sizes.append(len(output := replay())) or output

    if INTERPRETED:
        monkeypatch.setattr(cuda_graphs, "recorder", lambda kernels: record)
        monkeypatch.setattr(cuda_graphs, "decode_sizes", lambda most_rows: [most_rows])
        monkeypatch.setattr(cuda_graphs, "mixed_sizes", lambda most_tokens, hidden_size: [most_tokens])
    config = EngineConfig(
        model=tiny_model,
        kernels="triton",
        device=DEVICE.type,
        dtype="float32",
        kv_cache_tokens=128,
        max_seqs=3,
        max_step_tokens=12,  # so that the second prompt's chunks run beside the first one's decode
        run_ahead=True,
        cuda_graphs=True,
    )
    prompts = [[0, 17, 250], list(range(100, 115))]  # the second enters a new block while decoding
    results = Engine(config).generate(ask(ids, max_tokens=4, ignore_eos=True) for ids in prompts)

    reference = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    for prompt, result in zip(prompts, results, strict=True):
        tokens = list(result.outputs[0].token_ids)
        assert tokens == reference(torch.tensor([prompt + tokens[:-1]])).logits[0, -4:].argmax(dim=1).tolist()
    assert replayed_sizes == [12, 12, 3, 3, 3] or not INTERPRETED


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_5_moe_text", "nemotron_h", "deepseek_v3", "gpt_oss", "gemma4_text small"]
)
def test_each_kind_of_layer_in_a_recorded_graph_agrees_with_the_cpu(tmp_path, monkeypatch, family):
    if INTERPRETED:
        monkeypatch.setattr(cuda_graphs, "recorder", lambda kernels: recorded_graph.record)
        monkeypatch.setattr(cuda_graphs, "decode_sizes", lambda most_rows: [1])
        monkeypatch.setattr(cuda_graphs, "mixed_sizes", lambda most_tokens, hidden_size: [most_tokens])
    model = str(save_family(tmp_path, family))
    requests = [
        ask(list(range(5, 5 + length)), max_tokens=2, ignore_eos=True, logprobs=0) for length in (2, 7)
    ]

    def outputs(**options):
        options |= {"kv_cache_tokens": 64, "max_seqs": 2, "max_step_tokens": 6, "preemption": "recompute"}
        engine = Engine(EngineConfig(model=model, dtype="float32", **options))
        return [result.outputs[0] for result in engine.generate(requests)]

    on_triton = outputs(kernels="triton", device=DEVICE.type, cuda_graphs=True, run_ahead=True)
    for found, expected in zip(on_triton, outputs(device="cpu"), strict=True):
        assert found.token_ids == expected.token_ids
        assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


@pytest.mark.slow
def test_graphs_with_adapters_and_penalties_give_the_seeded_tokens_of_the_cpu(
    tiny_model, tmp_path, monkeypatch
):
    """One recording serves steps with different adapters, rows and chunks."""
    if INTERPRETED:
        monkeypatch.setattr(cuda_graphs, "recorder", lambda kernels: recorded_graph.record)
        monkeypatch.setattr(cuda_graphs, "decode_sizes", lambda most_rows: [1])
        monkeypatch.setattr(cuda_graphs, "mixed_sizes", lambda most_tokens, hidden_size: [most_tokens])
    for rank in 2, 17:
        save_random_adapter(tiny_model, tmp_path / str(rank), r=rank, target_modules=["v_proj", "up_proj"])
    sampling = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.5, "ignore_eos": True, "logprobs": 0}
    requests = [ask([5 + n] * (1 + 3 * n), max_tokens=3 - n // 2, seed=n, **sampling) for n in range(3)]
    requests[0].lora, requests[2].lora = "2", "17"

    def outputs(**options):
        options |= {"kv_cache_tokens": 64, "max_seqs": 3, "max_step_tokens": 6, "preemption": "recompute"}
        lora = tuple(f"{rank}={tmp_path / rank}" for rank in ("2", "17"))
        engine = Engine(EngineConfig(model=tiny_model, dtype="float32", lora=lora, max_loras=2, **options))
        return [result.outputs[0] for result in engine.generate(requests)]

    on_triton = outputs(kernels="triton", device=DEVICE.type, cuda_graphs=True, run_ahead=True)
    for found, expected in zip(on_triton, outputs(device="cpu"), strict=True):
        assert found.token_ids == expected.token_ids
        assert found.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
