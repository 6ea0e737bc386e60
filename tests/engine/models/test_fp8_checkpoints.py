"""FP8 checkpoints in the compressed-tensors format, against transformers on the dequantized weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.config import EngineConfig
from tailrace_engine.engine import Engine
from tailrace_engine.models.registry import load_model
from tailrace_kernels import load_kernels
from tests.support.checkpoints import save_random_llama
from tests.support.engines import ask
from tests.support.fp8 import E4M3
from tests.support.fp8_checkpoints import FP8, SCHEMES, save_fp8
from tests.support.interpreter import INTERPRETED, quiet_interpreter

DOWN = "model.layers.0.mlp.down_proj"


def read_all(folder):
    return {name: tensor.read() for name, tensor in WeightFiles(folder).take_all().items()}


def assert_generates_as(reference, folder, tokens, **options):
    config, prompt = EngineConfig(model=str(folder), kv_cache_tokens=64, **options), [0, 17, 250, 9]
    (result,) = Engine(config).generate([ask(prompt, max_tokens=tokens, ignore_eos=True, logprobs=0)])
    output = result.outputs[0]
    logits = reference(torch.tensor([prompt + list(output.token_ids[:-1])])).logits[0, -tokens:]
    best = logits.log_softmax(dim=1).max(dim=1)
    assert list(output.token_ids) == best.indices.tolist()
    assert list(output.logprobs.logprobs) == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_random_llama(tmp_path_factory.mktemp("source"), attention_bias=True, num_hidden_layers=1)


@pytest.fixture(scope="module")
def static(source, tmp_path_factory):
    save_fp8(source, folder := tmp_path_factory.mktemp("fp8") / "model", "static")
    return folder


def changed(static, folder, settings=(), tensors=()):
    """`settings` has paths into the quantization_config. A tensor of None is removed."""
    shutil.copytree(static, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    for path, value in dict(settings).items():
        *parents, last = path.replace("group/", "config_groups/group_0/").split("/")
        place = config["quantization_config"]
        for parent in parents:
            place = place[parent]
        place[last] = value
    (folder / "config.json").write_text(json.dumps(config))
    stored = load_file(static / "model.safetensors") | dict(tensors)
    save_file({name: t for name, t in stored.items() if t is not None}, folder / "model.safetensors")
    return folder


def load(folder):
    return load_model(folder, load_kernels("reference", torch.device("cpu"), torch.float32), 64)


@pytest.mark.parametrize("schemes", [*([name] for name in SCHEMES), ["dynamic", "block"]], ids=str)
def test_widened_weights_give_the_output_of_transformers(tiny_model, tmp_path, schemes):
    reference = save_fp8(tiny_model, tmp_path / "model", *schemes)
    assert_generates_as(reference, tmp_path / "model", 8, device="cpu")
    widened, expected = read_all(tmp_path / "model"), reference.state_dict()
    torch.testing.assert_close(widened, dict(expected), atol=0, rtol=0)


@pytest.mark.slow(keep=1)
@quiet_interpreter
@pytest.mark.skipif(
    not INTERPRETED, reason="a GPU's sums round some inputs the other way; see scripts/gpu-check"
)
@pytest.mark.parametrize("schemes", [["static"], ["dynamic", "block"]], ids=str)
def test_scaled_products_give_the_output_of_transformers_with_rounded_inputs(source, tmp_path, schemes):
    reference = save_fp8(source, tmp_path / "model", *schemes, round_to_fp8=True)
    assert_generates_as(reference, tmp_path / "model", 2, kernels="triton", device="cpu", dtype="float32")


def test_scales_for_the_cache_and_zero_points_of_zero_are_passed_over(static, tmp_path):
    extra = {f"model.layers.0.self_attn.{name}_scale": torch.ones(1) for name in "kv"}
    extra[f"{DOWN}.weight_zero_point"] = torch.zeros(1).to(E4M3)
    folder = changed(static, tmp_path, {"kv_cache_scheme": FP8}, extra)
    torch.testing.assert_close(read_all(folder), read_all(static))


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"format": "dense"}, {}, "format is 'dense'"),
        ({"group/weights/type": "int"}, {}, "is torch.float8_e4m3fn .* implies .*int8"),
        ({"group/weights/num_bits": 4}, {}, "weights are 4-bit float"),
        ({"group/weights/symmetric": False}, {}, "zero points"),
        ({"group/weights/actorder": "group"}, {}, "actorder"),
        ({"group/weights/strategy": "block"}, {}, "no block_structure"),
        ({"group/weights/strategy": "channel"}, {}, r"weight_scale .* implies floats of shape \[64, 1\]"),
        ({"group/weights": None}, {}, "got `null`"),
        ({"group/input_activations/strategy": "token"}, {}, "static 'token' scales"),
        ({"group/output_activations": FP8}, {}, "outputs"),
        ({"sparsity_config/format": "sparse-24-bitmask"}, {}, "sparse-24-bitmask"),
        ({"transform_config": {"config_groups": {}}}, {}, "rotations"),
        ({"ignore": ["re:("]}, {}, "unterminated"),
        ({"ignore": [DOWN]}, {}, "down_proj.weight .* scales are unknown"),
        ({}, {f"{DOWN}.weight_scale": None}, "lacks .*weight_scale"),
        ({}, {f"{DOWN}.input_scale": None}, "lacks .*input_scale"),
        ({}, {f"{DOWN}.input_scale": torch.zeros(1)}, "input_scale .* is 0"),
        ({}, {f"{DOWN}.weight_scale": torch.tensor([torch.nan])}, "not finite"),
        ({}, {f"{DOWN}.weight_zero_point": torch.ones(1)}, "zero_point .* is not 0"),
        ({}, {f"{DOWN}.weight": torch.ones(64, 160)}, "does not use"),
        ({}, {f"{DOWN}.weight": torch.ones(64, 160).to(torch.float8_e5m2)}, "e5m2"),
    ],
)
def test_anything_else_is_refused_with_the_reason(static, tmp_path, settings, tensors, reason):
    with pytest.raises(TailraceError, match=reason):
        load(changed(static, tmp_path, settings, tensors))
