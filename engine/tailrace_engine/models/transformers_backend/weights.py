"""Packs a model's matrices for our kernels one by one, while transformers is loading it.

transformers knows how each checkpoint's tensors are renamed, split and stacked, so it does the loading. It is
given tensors that are read when it asks for them. A hook packs each as it becomes a parameter, and leaves a
meta tensor in its place.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

from tailrace_engine.checkpoint.weight_files import UnreadTensor
from tailrace_engine.layers.loader import return_freed_memory
from tailrace_engine.models.transformers_backend.experts import holds_experts, pack_experts
from tailrace_engine.models.transformers_backend.norms import use_norm_kernels
from tailrace_engine.models.transformers_backend.quantized import QuantizedTensor
from tailrace_kernels.interface import Kernels, PackedWeight

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"  # Otherwise transformers reads ahead without a limit.


class LazyTensor(NamedTuple):
    """What transformers takes in place of a slice of a safetensors file. It calls `[...]`, then `to`."""

    stored: UnreadTensor
    is_served: bool
    kernels: Kernels

    def __getitem__(self, _: Any) -> "LazyTensor":  # type: ignore[override]
        return self

    def to(self, device: Any, dtype: torch.dtype) -> Tensor:
        if not self.is_served:
            return torch.empty(self.stored.shape, dtype=dtype, device="meta")
        if self.stored.read_quantized:
            return QuantizedTensor(
                self.stored.shape, dtype, [[each] for each in self.stored.read_quantized()]
            )
        tensor = self.stored.read()
        # Matrices are packed in their stored type, so widening them first would only take memory.
        stays = dtype == self.kernels.dtype == torch.float32 and tensor.ndim > 1
        return tensor if stays and tensor.dtype in (torch.bfloat16, torch.float16) else tensor.to(dtype)


@contextlib.contextmanager
def packing(kernels: Kernels, vocab_size: int) -> Iterator[None]:
    """Pack what this thread loads with transformers. `finish_packing` then makes the model whole."""
    thread, earlier = threading.get_ident(), os.environ.get(_ONE_AT_A_TIME)

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        # transformers marks what it has read from the checkpoint, unlike what it makes up for missing keys.
        is_read = getattr(parameter, "_is_hf_initialized", False) and not parameter.is_meta
        # A module that the model keeps in a wider type, as some routers are, stays in torch.
        if (
            threading.get_ident() != thread
            or not is_read
            or kernels.dtype not in (parameter.dtype, torch.float32)
        ):
            return None
        if parameter.ndim > 1:
            return_freed_memory()
        if name == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding)):
            is_head = isinstance(module, nn.Embedding) or len(parameter) == vocab_size
            pack = kernels.pack_head if is_head else kernels.pack
            if type(module) is nn.Linear and isinstance(parameter, QuantizedTensor):
                return _stand_in(parameter, pack(*parameter.parts[0]))
            return _stand_in(parameter, pack(_narrowed(_plain(parameter))))
        if holds_experts(module):
            module._parameters[name] = parameter
            if not any(each.is_meta for each in module.parameters()) and pack_experts(module, kernels):
                module._parameters.update(
                    {key: _stand_in(each, None) for key, each in module.named_parameters()}
                )
            return module._parameters[name]
        return None

    os.environ[_ONE_AT_A_TIME] = "1"
    try:
        with register_module_parameter_registration_hook(hook):
            yield
    finally:
        del os.environ[_ONE_AT_A_TIME]
        os.environ.update({} if earlier is None else {_ONE_AT_A_TIME: earlier})


def _plain(parameter: Tensor) -> Tensor:
    return parameter.widened() if isinstance(parameter, QuantizedTensor) else parameter.detach()


def _narrowed(weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 and torch.equal(narrow := weight.bfloat16(), weight):
        return narrow
    return weight.contiguous()


def _stand_in(parameter: Tensor, packed: PackedWeight | None) -> nn.Parameter:
    """Tied modules come to share one of these, and so one packed matrix."""
    stand_in = nn.Parameter(
        torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), requires_grad=False
    )
    is_quantized = isinstance(parameter, QuantizedTensor)
    vars(stand_in).update(packed=packed, was_quantized=is_quantized, _is_hf_initialized=True)
    return stand_in


def finish_packing(model: nn.Module, kernels: Kernels) -> None:
    """Put our kernels in the model, and what they do not hold on the device."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if hasattr(parameter, "packed"):
                delattr(module, name)
                packed = parameter.packed
                kind = (
                    QuantizedPackedTensor
                    if vars(parameter)["was_quantized"] and type(module) is nn.Linear
                    else PackedTensor
                )
                setattr(module, name, None if packed is None else kind(parameter.shape, packed, kernels))
            elif isinstance(parameter, QuantizedTensor):
                setattr(module, name, nn.Parameter(parameter.widened(), requires_grad=False))
            elif parameter.is_meta:
                raise ValueError(f"transformers did not load {path}.{name}")
            elif kernels.dtype == torch.float32 and parameter.is_floating_point():
                parameter.data = parameter.data.float()
        if type(module) is nn.Linear and isinstance(module.weight, PackedTensor):
            model.set_submodule(path, KernelLinear(module.weight, module.bias, kernels))
    use_norm_kernels(model.requires_grad_(False), kernels)
    model.to(kernels.device)
    return_freed_memory()


class PackedTensor(Tensor):
    """A packed matrix that a model's own code can read, as its subclasses of `nn.Embedding` do.

    Looking up rows reads the packed form. Any other use unpacks the whole matrix, once.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: torch.Size, packed: PackedWeight, kernels: Kernels) -> "PackedTensor":
        return Tensor._make_wrapper_subclass(cls, shape, dtype=kernels.dtype, device=kernels.device)

    def __init__(self, shape: torch.Size, packed: PackedWeight, kernels: Kernels) -> None:
        self.packed, self._kernels = packed, kernels

    def rows(self, indices: Tensor) -> Tensor:
        return self._kernels.embed(indices.flatten().int(), self.packed).view(*indices.shape, self.shape[1])

    @cached_property
    def unpacked(self) -> Tensor:
        return self.rows(torch.arange(len(self), device=self.device))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.embedding.default:
            return args[0].rows(args[1])
        args, kwargs = tree_map_only(PackedTensor, lambda each: each.unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)


class QuantizedPackedTensor(PackedTensor):
    """Back ends look up no rows in a quantized matrix, so it is unpacked by a product with the identity."""

    def rows(self, indices: Tensor) -> Tensor:
        return self.unpacked[indices]

    @cached_property
    def unpacked(self) -> Tensor:
        identity = torch.eye(self.shape[1], dtype=self.dtype, device=self.device)
        return self._kernels.linear(identity, self.packed).T.contiguous()


class KernelLinear(nn.Module):
    """Replaces `nn.Linear`, which would run on one thread once the CPU back end is loaded."""

    def __init__(self, weight: PackedTensor, bias: Tensor | None, kernels: Kernels) -> None:
        super().__init__()
        self._kernels, self.weight = kernels, weight
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.detach().to(kernels.device, kernels.dtype)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).to(self._kernels.dtype)
        product = self._kernels.linear(rows, self.weight.packed, self.bias)
        return product.view(*x.shape[:-1], self.out_features).to(x.dtype)
