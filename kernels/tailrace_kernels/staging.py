"""Copying between the host and a device, and timing the device, without making the host wait for it."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Values = Sequence[Any] | npt.NDArray[Any]
Int32s = npt.NDArray[np.int32]


def stage(values: Values, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    """A host tensor of its own for one copy to `device`, so that nothing rewrites it during that copy.

    torch pools pinned memory, and reuses a buffer only after an event shows that its copies are done.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.array(values, dtype=dtype, order="C"))
    return torch.from_numpy(np.require(values, dtype, ["C", "W"])).pin_memory()


def upload(values: Values, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    return stage(values, dtype, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A pinned host tensor that may be read once a later `DeviceEvent` has passed."""
    return tensor.to("cpu", non_blocking=True)


class DeviceEvent:
    """The point in a device's work that comes after all that has been launched so far."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.Event(device, enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Waits for this event to pass."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
