"""Each format's reader against independent writers, and what the readers refuse."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.checkpoint.tensor_reader import Shard, single_runs
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_kernels.quantization import stack_widened
from tests.support.checkpoints import save_random_llama
from tests.support.models import edit_config, edit_weights, load
from tests.support.quantized_checkpoints import FORMATS, save_quantized

DOWN, SHAPE = "model.layers.0.mlp.down_proj", (64, 176)  # The last group of its inputs is a short one.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    source = save_random_llama(tmp_path_factory.mktemp("source"), num_hidden_layers=1, intermediate_size=176)
    return functools.cache(lambda name: save_quantized(source, tmp_path_factory.mktemp("format"), name))


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: shutil.copytree(saved(name)[0], tmp_path / "copy")


def read_down(folder, shard=None):
    return WeightFiles(folder).take_matrix(f"{DOWN}.weight", SHAPE, shard)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=0, rtol=3e-7)  # An NVFP4 divisor is rounded once more.


@pytest.mark.parametrize("name", FORMATS)
def test_every_tensor_is_what_was_written(saved, name):
    folder, widened = saved(name)
    found = {name: tensor.read() for name, tensor in WeightFiles(folder).take_all().items()}
    assert_same(found, load_file(widened / "model.safetensors"))
    assert not torch.is_tensor(read_down(folder))


@pytest.mark.parametrize("name", FORMATS)
def test_any_shard_is_that_part_of_the_matrix(saved, name):
    folder, widened = saved(name)
    whole = read_down(widened)
    rows = [range(8, 16), range(48, 64)], [range(3, 50)], single_runs(torch.randperm(64)[:20])
    for shard in (Shard(0, kept) for kept in rows):
        assert_same(read_down(folder, shard).widened(), whole[shard.indices()])
    for run in range(64, 176), range(48, 144), range(88, 176), range(32, 48), range(5, 44), range(30, 32):
        found = read_down(folder, Shard(1, [run]))
        assert_same(stack_widened([found]), whole[:, run.start : run.stop])
        assert "ordered" in name or run.start % 8 or not torch.is_tensor(found)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq ordered", "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
        (
            "modelopt nvfp4",
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
    ],
)
def test_settings_in_a_file_of_their_own_are_read_and_count_in_the_revision(
    saved, copied, name, file, settings
):
    edit_config(folder := copied(name), quantization_config=None)
    before = resolve(str(folder)).revision
    (folder / file).write_text(json.dumps(settings))
    assert_same(read_down(folder).widened(), read_down(saved(name)[1]))
    assert resolve(str(folder)).revision != before


def test_the_two_files_of_settings_complete_each_other_and_must_agree(saved, copied):
    edit_config(folder := copied("gptq v2"), quantization_config=FORMATS["gptq"].config | {"group_size": 32})
    (folder / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    assert_same(read_down(folder).widened(), read_down(saved("gptq v2")[1]))
    (folder / "quantize_config.json").write_text(json.dumps({"group_size": 64}))
    with pytest.raises(TailraceError, match=r"with quantize_config\.json: they give group_size as 32 and 64"):
        read_down(folder)


def test_a_needless_bias_is_passed_over_only_if_it_is_zero(copied):
    edit_weights(folder := copied("gptq"), {f"{DOWN}.bias": torch.zeros(64).half()})
    load(folder, "reference")
    edit_weights(folder, {f"{DOWN}.bias": torch.ones(64).half()})
    with pytest.raises(TailraceError, match=r"does not use, such as .*down_proj\.bias"):
        load(folder, "reference")


def weights(**changes):
    group = FORMATS["w4a16"].config["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("gptq", {"quant_method": "gguf"}, "quant_method is 'gguf'"),
        ("gptq", {"bits": 3}, "3-bit"),
        ("gptq", {"dynamic": {".*": {"bits": 2}}}, "2-bit"),
        ("gptq", {"dynamic": {"(": {}}}, "unterminated"),
        ("gptq", {"dynamic": {"-:.*down_proj": {}}}, "down_proj.qweight .* scales are unknown"),
        ("gptq", {"checkpoint_format": "marlin"}, "packed as 'marlin'"),
        ("gptq", {"is_marlin_format": True}, "packed as 'marlin'"),
        ("gptq", {"checkpoint_format": "gptq", "format": "gptq_v2"}, "more than one packing"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "zero points of 7.* should be gptq$"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"group_size": 0}, "group_size is 0"),
        ("gptq", {"group_size": 32}, r"scales .* implies floats of shape \[2, "),
        ("gptq", {"bits": 8}, r"as lm_head\.qweight, has shape \[384, 32\]"),
        ("awq", {"version": "gemv"}, "packed as 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"bits": 8}, "8-bit"),
        ("auto-round", {"bits": 2}, "2-bit"),
        ("auto-round", {"packing_format": "auto_round:mlx"}, "packed as 'auto_round:mlx'"),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotations"),
        ("w4a16", weights(num_bits=3), "3-bit int"),
        ("w4a16", weights(actorder="group"), "lacks .*weight_g_idx"),
        ("w4a16", weights(symmetric=False), "lacks .*weight_zero_point"),
        ("w4a16", weights(num_bits=8), "weight_shape .* 8-bit codes fill"),
        ("w4a16", {"format": "marlin-24"}, "format is 'marlin-24'"),
        ("modelopt nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        ("fp8 blocks", {"fmt": "e5m2"}, "e5m2"),
        ("fp8 blocks", {"weight_block_size": [128, 128]}, "weight_scale_inv .* implies floats"),
        ("fp8 static", {"activation_scheme": "dynamic"}, "input_scale .* does not use"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_by_name(copied, name, settings, reason):
    edit_config(folder := copied(name), quantization_config=FORMATS[name].config | settings)
    with pytest.raises(TailraceError, match=reason):
        load(folder, "reference")


def with_first(value):
    return lambda tensor: torch.cat([torch.tensor([value]).to(tensor.dtype), tensor.flatten()[1:]]).view(
        tensor.shape
    )


@pytest.mark.parametrize(
    ("name", "part", "spoil", "reason"),
    [
        ("gptq ordered", "g_idx", with_first(6), "g_idx .* names group 6, but the matrix has 6 groups"),
        ("gptq ordered", "g_idx", with_first(-1), "names group -1"),
        ("gptq ordered", "g_idx", lambda _: None, "lacks .*g_idx"),
        ("gptq ordered", "g_idx", lambda t: t[1:], r"g_idx .* shape \[175\]"),
        ("gptq", "scales", with_first(torch.nan), "scales .* not finite"),
        ("gptq", "qzeros", lambda _: None, "lacks .*qzeros"),
        ("gptq", "qweight", lambda t: t[1:], r"has shape \[64, 168\], but config.json implies \[64, 176\]"),
        ("gptq", "qweight", lambda t: t.short(), "qweight .* is torch.int16"),
        ("awq", "scales", with_first(-torch.inf), "scales .* not finite"),
        ("awq", "qzeros", lambda t: t[:, 1:].clone(), "qzeros .* of shape"),
        ("w4a8", "weight", with_first(8), "do not fit 4 bits"),
        ("mxfp4", "weight_scale", with_first(255), "weight_scale .* not finite"),
        ("nvfp4", "weight_scale", lambda t: torch.full(t.shape, torch.nan).to(t.dtype), "not finite"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "weight_global_scale .* is 0"),
        ("fp8 blocks", "weight_scale_inv", with_first(torch.inf), "not finite"),
    ],
)
def test_a_corrupt_tensor_is_refused_by_name(copied, name, part, spoil, reason):
    folder, tensor = copied(name), f"{DOWN}.{part}"
    edit_weights(folder, {tensor: spoil(load_file(folder / "model.safetensors")[tensor])})
    with pytest.raises(TailraceError, match=reason):
        load(folder, "reference")
