"""The shared encoder layers against torch's own, in float64."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.weight_files import WeightFiles
from tailrace_engine.layers import encoder
from tailrace_engine.layers.encoder import Encoder, EncoderConfig, EncoderNames
from tailrace_engine.layers.loader import Loader
from tailrace_kernels import load_kernels
from tests.support.interpreter import DEVICE, quiet_interpreter

CONFIG = EncoderConfig(
    hidden_size=48, num_hidden_layers=2, num_attention_heads=2, intermediate_size=70, layer_norm_eps=1e-5
)
NAMES = EncoderNames(
    layers="layers",
    qkv=("self_attn.q", "self_attn.k", "self_attn.v"),
    attention_out="self_attn.out_proj",
    attention_norm="norm1",
    mlp=("linear1", "linear2"),
    mlp_norm="norm2",
)

pytestmark = quiet_interpreter


def build(folder, kernels, norm_first, config=CONFIG):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(48, 2, 70, 0, "gelu", norm_first=norm_first)
    final = torch.nn.LayerNorm(48) if norm_first else None
    reference = torch.nn.TransformerEncoder(layer, 2, final, enable_nested_tensor=False).requires_grad_(False)
    tensors = {}
    for name, parameter in reference.named_parameters():
        parameter += torch.randn_like(parameter) / 10
        before, stacked, after = name.partition("in_proj_")
        names = [f"{before}{part}.{after}" for part in "qkv"] if stacked else [name]
        tensors |= zip(names, (part.clone() for part in parameter.chunk(len(names))), strict=True)
    save_file(tensors, folder / "model.safetensors")
    # A bias on the keys shifts all of a query's scores alike, so the result is the same without it.
    names = replace(NAMES, final_norm="norm", key_bias=False) if norm_first else NAMES
    return Encoder(Loader(WeightFiles(folder), kernels), config, names), reference.double()


@pytest.fixture(scope="module")
def cpu():
    return load_kernels("cpu", torch.device("cpu"), torch.float32, 3)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_packed_sequences_match_each_one_alone_in_torch(tmp_path, backend, norm_first):
    on_triton = backend == "triton"  # where a narrow KV cache must not reach the encoder
    kernels = load_kernels(
        backend, DEVICE if on_triton else torch.device("cpu"), torch.float32, fp8_kv=on_triton
    )
    model, reference = build(tmp_path, kernels, norm_first)
    lengths = [3, 1, 2] if on_triton else [17, 1, 130, 16, 5]
    x = torch.randn(sum(lengths), 48)
    given = x.to(kernels.device, copy=True)
    expected = torch.cat([reference(sequence.double()) for sequence in x.split(lengths)])
    torch.testing.assert_close(model.forward(given, lengths).cpu(), expected.float())
    assert torch.equal(given.cpu(), x)


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_sequence_has_the_same_bits_in_any_group_even_after_one_that_overflowed(
    tmp_path, cpu, monkeypatch, norm_first
):
    model, _ = build(tmp_path, cpu, norm_first)
    lengths = [40, 7, 1, 90, 33, 16, 2]
    x = torch.randn(sum(lengths), 48)
    alone = torch.cat([model.forward(sequence, [len(sequence)]) for sequence in x.split(lengths)])
    x[0] = torch.inf
    for tokens in 1, 50, 1000:
        monkeypatch.setitem(encoder.GROUP_TOKENS, "cpu", tokens)
        assert torch.equal(model.forward(x, lengths)[40:], alone[40:])


@pytest.mark.parametrize(
    ("change", "reason"), [({"hidden_act": "relu"}, "'relu'"), ({"num_attention_heads": 5}, "5 heads")]
)
def test_a_config_that_cannot_be_served_is_refused(tmp_path, cpu, change, reason):
    with pytest.raises(TailraceError, match=reason):
        build(tmp_path, cpu, False, replace(CONFIG, **change))
