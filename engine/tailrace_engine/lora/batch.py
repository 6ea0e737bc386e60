"""Puts a step's LoRA adapters on the device, and tells the kernels which tokens use each."""

import weakref
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tailrace.wire.tensors import RawTensor
from tailrace_engine.config import EngineConfig
from tailrace_engine.layers.context import ForwardContext
from tailrace_engine.layers.loader import LinearShape
from tailrace_engine.lora.messages import Adapter, AdapterTarget
from tailrace_engine.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.lora import LoraGroup, LoraLimits


def adapter_targets(layers: Sequence[LinearShape]) -> tuple[AdapterTarget, ...]:
    targets = []
    for product, layer in enumerate(layers):
        column = 0
        for term, (module, outputs) in enumerate(layer.outputs.items()):
            targets.append(AdapterTarget(module, layer.inputs, outputs, product, term, column))
            column += outputs
    return tuple(targets)


def most_device_bytes(layers: Sequence[LinearShape], kernels: Kernels, config: EngineConfig) -> int:
    """Memory for a largest adapter in every LoRA slot, and for one more that is being copied as float32."""
    values = config.max_lora_rank * sum(target.inputs + target.outputs for target in adapter_targets(layers))
    return values * (config.max_loras * kernels.dtype.itemsize + 4)


def empty_adapter(layers: Sequence[LinearShape]) -> Adapter:
    """An adapter of rank 0 for the profile run. Its steps take the same kernels and memory as any other's."""
    terms = np.zeros((len(layers), max(len(layer.outputs) for layer in layers), 4), np.int64)
    return Adapter("", np.zeros(1, np.float32), terms)


class LoraBatch:
    """The device has `max_loras` LoRA slots. Only requests and the `AdapterCache` keep adapters alive."""

    def __init__(
        self, layers: Sequence[LinearShape], kernels: Kernels, config: EngineConfig, most_tokens: int
    ) -> None:
        self._kernels, self._slots = kernels, config.max_loras
        limits = LoraLimits(
            inputs=tuple(layer.inputs for layer in layers),
            columns=tuple(tuple(layer.outputs.values()) for layer in layers),
            adapters=config.max_loras,
            rank=config.max_lora_rank,
            tokens=most_tokens,
        )
        self.lora = kernels.lora(limits)
        self._by_row: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        self._on_device: weakref.WeakKeyDictionary[Adapter, Tensor] = weakref.WeakKeyDictionary()

    def set_row(self, new: NewRow, caches: Sequence[Tensor]) -> None:
        self._by_row.pop(new.row, None)
        if adapter := new.attached(Adapter):
            self._by_row[new.row] = adapter

    def prepare(self, spans: list[Span], context: ForwardContext) -> None:
        if not self._by_row or not (tokens := self._tokens_by_adapter(spans)):
            return
        idle = [adapter for adapter in self._on_device if adapter not in tokens]
        for adapter in idle[: max(0, len(idle) + len(tokens) - self._slots)]:
            del self._on_device[adapter]
        groups = [LoraGroup(self._values(a), a.terms, np.array(its)) for a, its in tokens.items()]
        self.lora.assign(groups)
        context.lora = self.lora

    def _tokens_by_adapter(self, spans: list[Span]) -> dict[Adapter, list[int]]:
        tokens: dict[Adapter, list[int]] = {}
        first = 0
        for span in spans:
            if adapter := self._by_row.get(span.row):
                tokens.setdefault(adapter, []).extend(range(first, first + span.count))
            first += span.count
        return tokens

    def _values(self, adapter: Adapter) -> Tensor:
        if adapter not in self._on_device:
            device = self._kernels.device
            host = RawTensor.from_numpy(adapter.values).to_torch(copy=False, pin=False)
            host = host if device.type == "cpu" else host.pin_memory()
            self._on_device[adapter] = host.to(device, self._kernels.dtype, non_blocking=True)
        return self._on_device[adapter]
