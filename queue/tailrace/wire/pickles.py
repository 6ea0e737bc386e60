"""Making and loading pickles. Whoever loads one from the wire has verified its signature first."""

import io
import pickle
import traceback
from importlib.util import find_spec
from typing import Any

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.tensors import RawTensor, is_torch_tensor


class Pickled:
    """A pickle that was made in this process, or came under a signature that verified."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of(cls, value: object, what: str, *, portable_tensors: bool = False) -> "Pickled":
        """With `portable_tensors`, torch tensors load on the CPU, and as NumPy arrays without torch."""
        import cloudpickle

        file = io.BytesIO()
        pickler = cloudpickle.Pickler(file, protocol=5)
        if portable_tensors:
            reduce = pickler.reducer_override
            pickler.reducer_override = lambda item: _portable(item) if is_torch_tensor(item) else reduce(item)
        try:
            pickler.dump(value)
        except Exception as error:
            raise RequestError("invalid_request", f"{what} cannot be pickled: {summary(error)}") from None
        return cls(file.getvalue())

    def load(self) -> Any:
        return pickle.loads(self.data)


def summary(error: BaseException) -> str:
    """One bounded line for whatever a user's code raised, even if its `__str__` raises too."""
    return excerpt(" ".join("".join(traceback.format_exception_only(error)).split()), 500)


def _portable(tensor: Any) -> tuple[Any, ...]:
    raw = RawTensor.from_torch(tensor)
    return _load_tensor, (raw.dtype, raw.shape, bytes(raw.data))


def _load_tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> object:
    raw = RawTensor(dtype, shape, memoryview(data))
    return raw.to_torch(copy=True, pin=False) if find_spec("torch") else raw.to_numpy(copy=True)
