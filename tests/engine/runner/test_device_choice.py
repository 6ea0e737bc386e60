"""Which device a start takes, on made-up machines. The errors are those that torch's CUDA build raises."""

import os
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_transfer.connect import computed_by
from tailrace_engine.runner import backend, device_choice
from tailrace_kernels.triton.toolchain import check_c_toolchain

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU..."
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed..."
NO_GPU = "No CUDA GPUs are available"
BROKEN = "CUDA driver initialization failed, you might not have a CUDA gpu."


def raising(message):
    def call(*_):
        if message:
            raise RuntimeError(message)

    return call


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(*, gpu=None, cuda="13.0", failure=None, **environment):
        monkeypatch.setattr(device_choice, "_DEVICE_FILES", tmp_path)
        (tmp_path / "nvidiactl").touch()  # A driver makes this one even with no GPU.
        if gpu == "file":
            (tmp_path / "nvidia3").touch()
        listing = "GPU 0: NVIDIA H100" if gpu == "listed" else "No devices found."
        write_program(tmp_path / "nvidia-smi", f"echo '{listing}'")
        monkeypatch.setenv("PATH", str(tmp_path))
        for name in "CUDA_VISIBLE_DEVICES", "TAILRACE_EXPECT_GPU":
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: cuda is not None)
        monkeypatch.setattr(torch.cuda, "init", raising(failure))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(gpu and cuda)))

    return make


@pytest.mark.parametrize(
    ("name", "state", "expected"),
    [
        ("auto", {"gpu": "file"}, 0),
        ("cuda:2", {"gpu": "file"}, 2),
        ("auto", {"failure": NO_DRIVER}, None),
        ("auto", {"failure": NO_GPU}, None),
        ("auto", {"cuda": None}, None),
        ("auto", {"gpu": "file", "failure": NO_GPU, "CUDA_VISIBLE_DEVICES": ""}, None),
        ("auto", {"gpu": "file", "cuda": None, "CUDA_VISIBLE_DEVICES": "-1"}, None),
        ("cpu", {"gpu": "file", "failure": OLD_DRIVER, "TAILRACE_EXPECT_GPU": "1"}, None),
    ],
)
def test_the_cpu_is_taken_only_where_no_gpu_was_meant(machine, name, state, expected):
    machine(**state)
    assert device_choice.choose_gpu(name) == expected


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [
        ("auto", {"gpu": "file", "failure": OLD_DRIVER}, r"too old \(found version 12040\).*driver 580"),
        ("cuda", {"gpu": "file", "failure": OLD_DRIVER}, "--device is cuda, .* too old"),
        ("auto", {"gpu": "file", "cuda": None}, "has an NVIDIA GPU, .* is a CPU build"),
        ("auto", {"gpu": "listed", "cuda": None}, "has an NVIDIA GPU, .* is a CPU build"),
        ("auto", {"gpu": "file", "failure": BROKEN}, "driver initialization failed"),
        ("auto", {"gpu": "file", "failure": NO_GPU, "CUDA_VISIBLE_DEVICES": "7"}, "DEVICES is '7'"),
        ("cuda", {"gpu": "file", "failure": NO_GPU, "CUDA_VISIBLE_DEVICES": ""}, "DEVICES is ''"),
        ("auto", {"failure": NO_DRIVER, "TAILRACE_EXPECT_GPU": "1"}, "image is for a GPU.* --gpus"),
        ("auto", {"failure": NO_GPU, "TAILRACE_EXPECT_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}, "image is for"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2}])
def test_a_gpu_that_cannot_be_used_stops_the_start_with_the_cause(
    machine, tiny_model, name, state, cause, options
):
    machine(**state)
    with pytest.raises(TailraceError, match=f"{cause}.* --device cpu"):
        Engine(EngineConfig(model=tiny_model, device=name, **options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda:1"}, "cuda:1, but torch sees 1 CUDA devices"),
        ({"tensor_parallel": 2}, "need a GPU each, from cuda:0, but torch sees 1"),
        ({}, "cannot open cuda:0: CUDA error: .* busy or unavailable; .* --device cpu"),
    ],
)
def test_a_gpu_that_is_absent_or_busy_is_named(machine, tiny_model, monkeypatch, options, cause):
    machine(gpu="file")
    busy = "CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging consider..."
    monkeypatch.setattr(torch.cuda, "set_device", raising(busy))
    with pytest.raises(TailraceError, match=cause):
        Engine(EngineConfig(model=tiny_model, **options))


@pytest.mark.slow(keep=1)
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that can use no GPU")
@pytest.mark.parametrize("command", [["run", "Hi"], ["batch", "in.jsonl", "-o", "out.jsonl"]], ids=str)
def test_a_command_with_a_worker_of_its_own_gives_the_cause_in_one_line(tiny_model, tmp_path, command):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-m", "tailrace", *command, "--model", tiny_model],
        cwd=tmp_path,
        env=environment | {"TAILRACE_EXPECT_GPU": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.endswith("give --device cpu (or set TAILRACE_DEVICE=cpu) to run on the CPU\n"), (
        done.stderr
    )


def test_a_gpu_worker_with_no_c_compiler_says_what_to_install(machine, tiny_model, monkeypatch):
    machine(gpu="file")
    monkeypatch.delenv("CC", raising=False)
    kernels = SimpleNamespace(name="triton", device=torch.device("cuda", 0))
    monkeypatch.setattr(backend, "open_device", lambda _: kernels.device)
    monkeypatch.setattr(backend, "load_kernels", lambda *_, **__: kernels)
    with pytest.raises(TailraceError, match=r"needs a C compiler.* install gcc"):
        Engine(EngineConfig(model=tiny_model))


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_pythons_headers_are_looked_for_by_the_compiler_itself(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(ValueError, match=r"Python\.h.* install python3\.\d+-dev"):
        check_c_toolchain()
    (tmp_path / "Python.h").touch()
    check_c_toolchain()


def test_kv_blocks_are_shared_only_by_the_same_card_and_release_of_triton(monkeypatch):
    def scope(card, triton, number=0):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
        monkeypatch.setattr("triton.__version__", triton)
        device = torch.device("cuda", number)
        return computed_by(SimpleNamespace(name="triton", device=device, dtype=torch.bfloat16))

    assert scope("NVIDIA H100", "3.6.0") == scope("NVIDIA H100", "3.6.0", number=1)
    assert scope("NVIDIA H100", "3.6.0") != scope("NVIDIA A100", "3.6.0")
    assert scope("NVIDIA H100", "3.6.0") != scope("NVIDIA H100", "3.7.1")
