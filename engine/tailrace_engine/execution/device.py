"""Reading from a device, and timing it, without making the host wait for it."""

import time

import torch
from torch import Tensor


def download(tensor: Tensor) -> Tensor:
    """A pinned host tensor that may be read once a later `Moment` has passed."""
    return tensor.to("cpu", non_blocking=True)


class Moment:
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

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits for this moment to pass."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000
