"""Which device `--device` means. A process that was meant for a GPU never takes the CPU in its place."""

import os
import subprocess
from pathlib import Path

import torch

from tailrace.wire.errors import TailraceError

# /proc/driver/nvidia would not do, since it shows a host's GPUs to containers that were given none.
_DEVICE_FILES = Path("/dev")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_ON_CPU = "or give --device cpu (or set TAILRACE_DEVICE=cpu) to run on the CPU"


def choose_gpu(name: str) -> int | None:
    """The number of the GPU that `--device` asks for, or None for the CPU. It makes no CUDA context."""
    kind, _, number = name.partition(":")
    if name not in ("auto", "cpu") and (kind != "cuda" or not (number or "0").isdecimal()):
        raise TailraceError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and _gpus_are_hidden() and not _expects_gpu()):
        return None
    if (cause := _why_cuda_fails()) is None:
        return int(number or 0)
    if intent := _sign_of_a_gpu() if name == "auto" else f"--device is {name}":
        raise TailraceError(f"{intent}, but torch can use no CUDA devices: {cause}, {_ON_CPU}")
    return None


def open_device(name: str) -> torch.device:
    """The device that `--device` asks for. A GPU becomes this thread's current one."""
    if (number := choose_gpu(name)) is None:
        return torch.device("cpu")
    if number >= torch.cuda.device_count():
        raise TailraceError(f"--device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    device = torch.device("cuda", number)
    try:
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # This makes the context, which a busy or full GPU refuses.
    except RuntimeError as error:
        raise TailraceError(
            f"cannot open {device}: {_first_sentence(error)}; see what nvidia-smi says of it, {_ON_CPU}"
        ) from error
    return device


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")


def _expects_gpu() -> bool:
    return os.environ.get("TAILRACE_EXPECT_GPU") == "1"


def _why_cuda_fails() -> str | None:
    """Why torch can use no GPU, and the remedy. None if it can.

    `torch.cuda.is_available` turns every failure into False, and `torch.cuda.device_count` counts GPUs whose
    driver is too old. Only `torch.cuda.init` raises the cause.
    """
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return f"torch {torch.__version__} is a CPU build; install a CUDA build"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        cause, cuda = _first_sentence(error), torch.version.cuda or ""
        if "too old" in cause:
            oldest = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
            driver = f"driver {oldest} or newer" if oldest else "a newer driver"
            return f"{cause}; install {driver} for this torch's CUDA {cuda}, or a torch for an older CUDA"
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            cause += f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        return f"{cause}; check that nvidia-smi shows a GPU here (a container needs --gpus)"
    return None


def _sign_of_a_gpu() -> str | None:
    if _expects_gpu():
        return "this image is for a GPU (TAILRACE_EXPECT_GPU is 1)"
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")) or _nvidia_smi_lists_a_gpu():
        return "this machine has an NVIDIA GPU"
    return None


def _nvidia_smi_lists_a_gpu() -> bool:
    """WSL has no device files for its GPUs, and Linux may make them only when a GPU is first used."""
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith(b"GPU ")


def _first_sentence(error: Exception) -> str:
    """torch follows a cause with general advice, which begins with "Please" or on a new line."""
    return str(error).strip().partition("\n")[0].partition(". Please")[0].rstrip(".")
