"""Tensors as `[dtype, shape, data]`: C order, little-endian. NumPy and torch are imported only on demand."""

import math
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    import torch

MAX_DIMENSIONS = 32

# The NumPy type that holds each torch type's bits.
_TORCH_NAMES = {
    "bool": "|b1",
    "uint8": "|u1",
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
    "int8": "|i1",
    "int16": "<i2",
    "int32": "<i4",
    "int64": "<i8",
    "float16": "<f2",
    "float32": "<f4",
    "float64": "<f8",
    "complex64": "<c8",
    "complex128": "<c16",
    "bfloat16": "<u2",
    "float8_e4m3fn": "|u1",
    "float8_e5m2": "|u1",
}
_NUMPY_STRING = re.compile(r"[<|](b1|[iu]1)|<([iu][248]|f[248]|c8|c16)")


def is_dtype(name: object) -> bool:
    return isinstance(name, str) and (name in _TORCH_NAMES or _NUMPY_STRING.fullmatch(name) is not None)


def is_torch_tensor(value: object) -> bool:
    torch_module = sys.modules.get("torch")
    return torch_module is not None and isinstance(value, torch_module.Tensor)


@dataclass(frozen=True)
class RawTensor:
    """`data` is a flat view of bytes: redis-py would send too little of a view with larger items."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def from_numpy(cls, array: "np.ndarray") -> "RawTensor":
        import numpy as np

        dtype = array.dtype.newbyteorder("<")
        if not is_dtype(dtype.str):
            raise TypeError(f"an array of dtype {array.dtype} cannot be sent: use numbers or booleans")
        flat = np.ascontiguousarray(array, dtype).reshape(-1)
        return cls(dtype.str, array.shape, flat.view(np.uint8).data)

    @classmethod
    def from_torch(cls, tensor: "torch.Tensor") -> "RawTensor":
        import torch

        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype not in _TORCH_NAMES or tensor.layout != torch.strided:
            raise TypeError(f"a tensor of dtype {dtype} and layout {tensor.layout} cannot be sent")
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # A contiguous tensor of one element or none may still have any stride.
        flat = dense.as_strided((dense.numel(),), (1,))
        return cls(dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().data)

    @classmethod
    def checked(cls, dtype: object, shape: object, data: memoryview) -> "RawTensor":
        """Refuse what does not describe `data`, before anything is allocated for it."""
        import numpy as np

        if not isinstance(dtype, str) or not is_dtype(dtype):
            shown = excerpt(dtype) if isinstance(dtype, str) else type(dtype).__name__
            raise _invalid(
                f"dtype '{shown}' is not a torch name (float32) or a little-endian NumPy one (<f4)"
            )
        sizes = _checked_shape(shape)
        expected = math.prod(sizes) * np.dtype(_TORCH_NAMES.get(dtype, dtype)).itemsize
        if expected != data.nbytes:
            raise _invalid(f"shape {list(sizes)} of {dtype} needs {expected} bytes, but has {data.nbytes}")
        return cls(dtype, sizes, data)

    @property
    def has_torch_dtype(self) -> bool:
        return self.dtype in _TORCH_NAMES

    def to_numpy(self, *, copy: bool) -> "np.ndarray":
        """Shared data is read-only. NumPy has no bfloat16, so that is widened, exactly, to float32."""
        if self.dtype.startswith("float8"):
            raise _invalid(f"dtype {self.dtype} has no NumPy form")
        if self.dtype == "bfloat16":
            widened = self._bits(copy=False).astype("uint32")
            widened <<= 16
            return widened.view("float32")
        return self._bits(copy=copy)

    def to_torch(self, *, copy: bool, pin: bool) -> "torch.Tensor":
        import torch
        from torch.utils.dlpack import from_dlpack

        # Unlike `from_numpy`, DLPack takes a read-only array without a warning.
        bits = self._bits(copy=copy or not self.data.nbytes)
        tensor: torch.Tensor = from_dlpack(bits)
        if self.has_torch_dtype:
            tensor = tensor.view(getattr(torch, self.dtype))
        if pin and torch.cuda.is_available():
            return tensor.pin_memory()
        return tensor

    def _bits(self, *, copy: bool) -> "np.ndarray":
        import numpy as np

        dtype = _TORCH_NAMES.get(self.dtype, self.dtype)
        view = np.frombuffer(self.data.toreadonly(), dtype).reshape(self.shape)
        return view.copy() if copy or not view.flags.aligned else view


def as_numpy(value: Any) -> Any:
    """A torch tensor becomes a NumPy array. Any other value is returned as it is."""
    return RawTensor.from_torch(value).to_numpy(copy=False) if is_torch_tensor(value) else value


def _checked_shape(shape: Any) -> tuple[int, ...]:
    shape = [] if shape is None else shape
    if not isinstance(shape, list | tuple) or len(shape) > MAX_DIMENSIONS:
        raise _invalid(f"shape must be a list of at most {MAX_DIMENSIONS} sizes")
    if not all(type(size) in (int, float) and 0 <= size < 2**53 and size == int(size) for size in shape):
        raise _invalid("shape must hold whole numbers from 0 up")
    sizes = tuple(int(size) for size in shape)
    if math.prod(filter(None, sizes)) >= 2**53:
        raise _invalid("shape has too many elements")
    return sizes


def _invalid(problem: str) -> RequestError:
    return RequestError("invalid_request", f"a tensor's {problem}")
