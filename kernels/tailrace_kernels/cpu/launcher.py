"""Launches kernels and gives them memory. It can record launches, to run them without Python."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace_kernels.cpu.compiler import compile_function, job_layout
from tailrace_kernels.cpu.thread_pool import ThreadPool, encode_launch
from tailrace_kernels.cpu.weights import HUGE_PAGE, map_huge_pages


def checked_address(tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    """A tensor's address, or 0 for None. Compiled code checks no type or shape, so this does."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or tensor.shape != shape or not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"expected a contiguous {dtype} CPU tensor of shape {list(shape)}, but got {tensor.dtype} on "
            f"{tensor.device} with shape {list(tensor.shape)} and strides {list(tensor.stride())}"
        )
    return tensor.data_ptr()


def checked_rows(tensor: Tensor | None, rows: int, width: int) -> tuple[int, int]:
    """The address and row stride of a float32 matrix that may be a slice of a wider one's columns."""
    if tensor is None:
        return 0, 0
    fits = tensor.dtype is torch.float32 and tensor.is_cpu and tensor.shape == (rows, width)
    if not (fits and tensor.stride(1) == 1):
        checked_address(tensor, torch.float32, rows, width)
    return tensor.data_ptr(), tensor.stride(0)


class Recording:
    """Recorded launches, and the memory that they point to."""

    def __init__(self) -> None:
        self.launches: list[bytes] = []
        self.scratch: list[Tensor] = []
        self._buffers: list[tuple[Tensor, weakref.ref[Any]]] = []  # each with the array that uses it

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        """Reuse the memory of a result that has been dropped, so a recording stays small and in cache."""
        size = math.prod(shape)
        for index, (buffer, user) in enumerate(self._buffers):
            if user() is None and len(buffer) == size:
                del self._buffers[index]
                break
        else:
            buffer = torch.empty(size, dtype=torch.float32)
        array = buffer.numpy().reshape(shape)
        self._buffers.append((buffer, weakref.ref(array)))
        return torch.from_numpy(array)  # The tensor's storage keeps `array` alive, through any view.


class _ResultPool:
    """Memory for deferred results, which is kept from step to step, as fresh pages would fault each time."""

    def __init__(self) -> None:
        self._buffers: dict[int, list[np.ndarray]] = {}  # by their bytes, which are a power of two
        self._users: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        capacity = max(HUGE_PAGE, 1 << (4 * size - 1).bit_length())
        buffers = self._buffers.setdefault(capacity, [])
        for buffer in buffers:
            if id(buffer) not in self._users:
                break
        else:
            buffers.append(buffer := map_huge_pages(capacity).view(torch.float32).numpy())
        array = self._users[id(buffer)] = buffer[:size].reshape(shape)
        return torch.from_numpy(array)


class Launcher:
    """A caller of `scratch` must hold `lock` until the last launch that uses that memory.

    `kernels` are compiled at once, and any other kernel when it is first launched.
    """

    def __init__(self, threads: int, kernels: Iterable[Callable[..., int]]) -> None:
        self.lock = threading.RLock()
        self._pool = ThreadPool(threads)
        self._address = functools.cache(lambda kernel: compile_function(kernel).address)
        for kernel in kernels:
            self._address(kernel)
        self._scratch = torch.empty(0, dtype=torch.uint8)
        self._recording: Recording | None = None
        self._is_deferring, self._results = False, _ResultPool()

    def run(self, job: tuple[Any, ...], *stages: tuple[Callable[..., int], int]) -> bool:
        """Run each kernel's tasks on one job, in turn. False if a kernel refused its input."""
        arguments = job_layout(type(job)).pack(*job)
        launches = b"".join(
            [encode_launch(self._address(kernel), tasks, arguments) for kernel, tasks in stages]
        )
        with self.lock:
            if self._recording is not None:
                self._recording.launches.append(launches)
            return self._is_deferring or self._pool.run(launches)

    def replay(self, launches: bytes) -> bool:
        with self.lock:
            return self._pool.run(launches)

    def empty(self, *shape: int) -> Tensor:
        """Uninitialized float32 memory for a kernel's result."""
        with self.lock:
            if self._recording is not None:
                return (self._results if self._is_deferring else self._recording).empty(shape)
        return torch.empty(shape, dtype=torch.float32)

    def scratch(self, size: int) -> int:
        """The address of `size` bytes that the next operation will overwrite."""
        if size > self._scratch.numel():
            self._scratch = map_huge_pages(2 * size)
        if self._recording is not None:
            self._recording.scratch.append(self._scratch)
        return self._scratch.data_ptr()

    def defer(self, work: Callable[[], Tensor]) -> Tensor:
        """Run the Python of `work` and then its launches, so that they do not evict each other by turns."""
        with self.lock:
            if self._recording is not None:
                return work()
            with self.record() as recording:
                self._is_deferring = True
                try:
                    result = work()
                finally:
                    self._is_deferring = False
            if not self.replay(b"".join(recording.launches)):
                raise IndexError("an index in the batch is outside its table or the KV cache")
            return result

    @contextlib.contextmanager
    def record(self) -> Iterator[Recording]:
        with self.lock:
            self._recording = Recording()
            try:
                yield self._recording
            finally:
                self._recording = None
