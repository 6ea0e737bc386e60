"""A STAND-IN for a GPU: the engine's GPU path on torch's `meta` device, where tensors have no values.

Triton's launcher works out each build as it would for an H100, and nothing is compiled or run. So the tokens
mean nothing, but these faults show: tensors of two devices in one operation, a value read on the host, a copy
that makes the host wait, a copy that a graph would freeze, and a build that start-up did not ask for.
"""

import contextlib
import functools
from collections import Counter

import torch
import triton
import triton.experimental.gluon  # The launcher imports it, which fails once the interpreter is switched off.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

import tailrace_kernels.triton  # noqa: F401  Other tests interpret its kernels, so it loads with the interpreter on.
from tailrace_engine.layers import encoder
from tailrace_engine.models.transformers_backend import loading
from tailrace_engine.runner import backend, cuda_graphs, startup

META = torch.device("meta")
SAMPLED_TOKEN = 70  # what every integer that comes back to the host is

aten = torch.ops.aten
_COPIES = aten._to_copy.default, aten.copy_.default
_HOST_READS = aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default
_ALLOCATIONS = aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided


class DeviceFaultError(AssertionError):
    pass


class _H100Driver:
    def get_current_device(self):
        return "meta"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class MetaGpu(TorchDispatchMode):
    """Start an engine inside `with gpu:`, and then run it inside `with gpu.serving():`."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.operations = Counter()  # launches and copies, by name; a graph's replay is one
        self._builds, self._pinned = set(), {}
        self._is_serving = self._is_capturing = False

        compiled = functools.cache(lambda kernel: JITFunction(kernel.fn, **kernel.kwargs))
        run = JITFunction.run

        def launch(kernel, *arguments, grid, warmup, **options):
            if any(isinstance(each, torch.Tensor) and not each.is_meta for each in arguments):
                raise DeviceFaultError(f"{kernel.__name__} was given a host tensor")
            self.operations[kernel.__name__] += not warmup
            return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

        monkeypatch.setattr(JITFunction, "run", launch)
        monkeypatch.setattr(
            InterpretedFunction, "run", lambda kernel, *a, **k: launch(compiled(kernel), *a, **k)
        )
        monkeypatch.setattr(driver, "_active", _H100Driver())
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", self._note_build)

        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor.clone()))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (79 << 30, 80 << 30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 1 << 30)
        monkeypatch.setattr(backend, "open_device", lambda name: META)
        monkeypatch.setattr(startup, "can_capture", lambda kernels: True)
        monkeypatch.setattr(cuda_graphs, "recorder", lambda kernels: self._capture)
        monkeypatch.setattr(loading, "check_against_eager", lambda *_: None)  # It needs values.
        for by_device in (
            startup._STEP_TOKENS,
            startup._DECODER_SEQS,
            startup._ENCODER_SEQS,
            encoder.GROUP_TOKENS,
        ):
            monkeypatch.setitem(by_device, "meta", by_device["cuda"])

    @contextlib.contextmanager
    def serving(self):
        self._is_serving = True
        try:
            with self:
                yield
        finally:
            self._is_serving = False

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        if operation in _COPIES:
            source = tensors[-1]
            target = options.get("device") or tensors[0].device
            if source.device != target:
                return self._copy(operation, source, arguments, options)
        if any(tensor.is_meta for tensor in tensors):
            if operation in _HOST_READS:
                return self._read(operation)
            if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
                raise DeviceFaultError(f"{operation} mixes the host's tensors with the device's")
        if options.get("pin_memory"):
            return self._pin(operation(*arguments, **options | {"pin_memory": False}))
        result = operation(*arguments, **options)
        on_device = any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(result))
        if on_device and not operation.is_view and operation.overloadpacket not in _ALLOCATIONS:
            self.operations[str(operation)] += 1
        return result

    def _copy(self, operation, source, arguments, options):
        if self._is_capturing:
            raise DeviceFaultError("a graph holds a copy between the host and the device")
        is_async = options.get("non_blocking") or arguments[2:] == (True,)
        if self._is_serving and not is_async:
            raise DeviceFaultError("a blocking copy makes the host wait")
        if self._is_serving and source.is_cpu and source.untyped_storage().data_ptr() not in self._pinned:
            raise DeviceFaultError("a copy from memory that is not pinned makes the host wait")
        self.operations["copy"] += 1
        if source.is_cpu:
            return operation(*arguments, **options)
        value = -1.0 if source.is_floating_point() else SAMPLED_TOKEN
        if operation is aten.copy_.default:
            return arguments[0].fill_(value)
        return self._pin(torch.full(source.shape, value).to(options.get("dtype") or source.dtype))

    def _read(self, operation):
        if self._is_serving or self._is_capturing:
            raise DeviceFaultError(f"{operation} reads a value on the host, which makes it wait")
        return False

    def _pin(self, tensor):
        self._pinned[tensor.untyped_storage().data_ptr()] = tensor  # kept, so that no other gets its address
        return tensor

    def _note_build(self, *, key, fn, repr, **_):
        if (fn.name, key) not in self._builds and (self._is_serving or self._is_capturing):
            raise DeviceFaultError(f"compiled late: {repr}")
        self._builds.add((fn.name, key))
        return True  # Triton then skips the build and the launch.

    def _capture(self, step):
        step()
        self._is_capturing = True
        try:
            output = step()
        finally:
            self._is_capturing = False

        def replay():
            self.operations["graph"] += 1
            return output

        return replay
