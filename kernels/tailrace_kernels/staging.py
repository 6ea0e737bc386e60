"""Copying host data to a device without making the host wait for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Values = Sequence[Any] | npt.NDArray[Any]


def stage(values: Values, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    """A host tensor of its own for one copy to `device`, so that nothing rewrites it during that copy.

    torch pools pinned memory, and reuses a buffer only after an event shows that its copies are done.
    """
    if device.type == "cpu":
        return torch.from_numpy(np.array(values, dtype=dtype, order="C"))
    return torch.from_numpy(np.require(values, dtype, ["C", "W"])).pin_memory()


def upload(values: Values, dtype: npt.DTypeLike, device: torch.device) -> Tensor:
    return stage(values, dtype, device).to(device, non_blocking=True)
