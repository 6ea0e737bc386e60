"""What loading reads, as the operating system counts it, and that it reads the right bytes."""

import os
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.wire.errors import TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.checkpoint import tensor_reader
from tailrace_engine.checkpoint.weight_files import StoredMatrix, WeightFiles
from tailrace_engine.models.registry import load_model
from tailrace_engine.parallel.sharding import load_shard, split_model
from tailrace_kernels.reference.backend import ReferenceKernels
from tests.support.checkpoints import save_random_decoder
from tests.support.fp8_checkpoints import save_fp8

KERNELS = ReferenceKernels(torch.device("cpu"), torch.float32)


def saved(folder, tensors):
    (folder / "config.json").write_text("{}")
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return WeightFiles(folder)


def pack_stacked(files, inputs, modules):
    parts = [StoredMatrix(module, outputs, inputs) for module, outputs in modules.items()]
    return KERNELS.pack(*files.start_reading(parts, KERNELS.device)())


def bytes_read(load):
    load()  # so that imports are not counted
    before = psutil.Process().io_counters().read_chars
    load()
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize("family", ["llama", "gpt2", "fp8"])
def test_a_rank_reads_only_its_shard_and_a_stage_only_its_layers(tmp_path, family):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    folder = save_random_decoder(tmp_path / "model", family.replace("fp8", "llama"), **sizes)
    if family == "fp8":
        save_fp8(folder, folder := tmp_path / "fp8", "dynamic")
    tensors = load_file(folder / "model.safetensors")
    total = sum(t.nbytes for t in tensors.values())
    last_layer = sum(t.nbytes for name, t in tensors.items() if ".1." in name)
    positions = sum(t.nbytes for name, t in tensors.items() if "wpe" in name)  # which every rank needs

    def read_by(rank, **split):
        shard = split_model(folder, EngineConfig(**split))[rank]
        return bytes_read(lambda: load_shard(folder, KERNELS, 64, shard, None))

    for found, wanted in [
        (bytes_read(lambda: load_model(folder, KERNELS, 64)), total),
        (read_by(1, tensor_parallel=2), (total + positions) / 2),
        (read_by(1, pipeline_parallel=2), last_layer),
        (read_by(3, pipeline_parallel=2, tensor_parallel=2), last_layer / 2),
    ]:
        assert wanted <= found < wanted + 80_000  # Headers, norms and scales are read whole.


@pytest.mark.parametrize("staged", [False, True], ids=["in place", "staged, as for a GPU"])
def test_tensors_of_every_type_and_shape_are_what_safetensors_reads(tmp_path, monkeypatch, staged):
    monkeypatch.setattr(tensor_reader, "PIECE_BYTES", 50)
    preadv = os.preadv  # A read may give fewer bytes than were asked for.
    monkeypatch.setattr(os, "preadv", lambda file, into, offset: preadv(file, [into[0][:33]], offset))
    tensors = {str(dtype): (9 * torch.rand(7, 13)).to(dtype) for dtype in tensor_reader._DTYPES.values()}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.zeros(0, 4)}
    saved(tmp_path, tensors)
    reader, header = tensor_reader.TensorReader(), tensor_reader.read_header(tmp_path / "model.safetensors")
    for name, expected in load_file(tmp_path / "model.safetensors").items():
        if staged:
            found = torch.empty_like(expected)
            target, end = found.view(-1).view(torch.uint8), 0
            for extents in tensor_reader._pieces(header[name]):
                start, end = end, end + sum(size for _, size in extents)
                tensor_reader._read_staged_piece(header[name].path, extents, target[start:end])
        else:
            found = reader.read(header[name])
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_a_stacked_matrix_is_read_in_parallel_and_is_not_copied(tmp_path, monkeypatch):
    parts = {"a.weight": torch.randn(3, 8), "b.weight": torch.randn(5, 8)}
    files, both, read_piece = saved(tmp_path, parts), threading.Barrier(2), tensor_reader._read_piece
    addresses = []

    def read_together(path, extents, target):
        both.wait(60)
        addresses.append(target.data_ptr())
        read_piece(path, extents, target)

    monkeypatch.setattr(tensor_reader, "_read_piece", read_together)
    packed = pack_stacked(files, 8, {"b": 5, "a": 3})
    assert torch.equal(packed, torch.cat([parts["b.weight"], parts["a.weight"]]))
    assert packed.data_ptr() == min(addresses)


def test_parts_of_different_types_are_stacked(tmp_path):
    parts = {"a.weight": torch.randn(3, 8).bfloat16(), "b.weight": torch.randn(5, 8)}
    packed = pack_stacked(saved(tmp_path, parts), 8, {"a": 3, "b": 5})
    assert torch.equal(packed, torch.cat([part.float() for part in parts.values()]))


def test_reading_runs_ahead_of_packing_by_one_layer_at_most(tiny_model, monkeypatch):
    events, start, pack = [], tensor_reader.TensorReader.start, ReferenceKernels.pack

    def noting_start(reader, tensors, *rest):
        events.extend(["read"] * (len(tensors[0].shape) == 2))
        return start(reader, tensors, *rest)

    monkeypatch.setattr(tensor_reader.TensorReader, "start", noting_start)
    monkeypatch.setattr(ReferenceKernels, "pack", lambda *given: events.append("pack") or pack(*given))
    load_model(Path(tiny_model), KERNELS, 64)
    assert events == ["read", "pack"] * 2 + (["read"] * 4 + ["pack"] * 4) * 2


def test_weights_outlive_their_file_and_a_file_that_shrinks_is_named(tmp_path):
    weight, path = torch.randn(64, 64), tmp_path / "model.safetensors"
    files = saved(tmp_path, {"a.weight": weight, "b.weight": weight.clone()})
    packed = pack_stacked(files, 64, {"a": 64})
    path.write_bytes(bytes(path.stat().st_size - 100))
    assert torch.equal(packed, weight)
    with pytest.raises(TailraceError, match=r"cannot read .*model\.safetensors: it ends .* download"):
        pack_stacked(files, 64, {"b": 64})
