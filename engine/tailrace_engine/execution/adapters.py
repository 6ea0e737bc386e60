"""Gives each token of a step the low-rank terms of its request's adapter."""

import weakref
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tailrace.wire.tensors import RawTensor
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import Adapter, AdapterTarget
from tailrace_engine.models.conditions import Adapt, Conditions
from tailrace_engine.models.decoder_weights import Projection
from tailrace_engine.scheduling.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.lora import LoraGroup, LoraLimits


def adapter_targets(projections: Sequence[Projection]) -> tuple[AdapterTarget, ...]:
    targets = []
    for product, projection in enumerate(projections):
        column = 0
        for term, (module, outputs) in enumerate(projection.parts.items()):
            targets.append(AdapterTarget(module, projection.inputs, outputs, product, term, column))
            column += outputs
    return tuple(targets)


def most_device_bytes(projections: Sequence[Projection], kernels: Kernels, config: EngineConfig) -> int:
    """Of `max_loras` of the largest adapters, and one that is still in float32 on its way to the device."""
    values = config.max_lora_rank * sum(
        target.inputs + target.outputs for target in adapter_targets(projections)
    )
    return values * (config.max_loras * kernels.dtype.itemsize + 4)


def empty_adapter(projections: Sequence[Projection]) -> Adapter:
    """It changes nothing, but its steps run the kernels and take the memory that any adapter's do."""
    terms = np.zeros(
        (len(projections), max(len(projection.parts) for projection in projections), 4), np.int64
    )
    return Adapter("", np.zeros(1, np.float32), terms)


class Adapters:
    """Requests and the `AdapterCache` keep adapters alive. At most `max_loras` are on the device."""

    def __init__(
        self, projections: Sequence[Projection], kernels: Kernels, config: EngineConfig, most_tokens: int
    ) -> None:
        self._kernels, self._most = kernels, config.max_loras
        products = {id(projection): number for number, projection in enumerate(projections)}
        limits = LoraLimits(
            inputs=tuple(projection.inputs for projection in projections),
            columns=tuple(tuple(projection.parts.values()) for projection in projections),
            adapters=config.max_loras,
            rank=config.max_lora_rank,
            tokens=most_tokens,
        )
        self._lora = lora = kernels.lora(limits)
        self.adapt: Adapt = lambda out, x, projection: lora.add(out, x, products[id(projection)])
        self._by_row: weakref.WeakValueDictionary[int, Adapter] = weakref.WeakValueDictionary()
        self._on_device: weakref.WeakKeyDictionary[Adapter, Tensor] = weakref.WeakKeyDictionary()

    def set_row(self, new: NewRow) -> None:
        self._by_row.pop(new.row, None)
        if new.extras.adapter is not None:
            self._by_row[new.row] = new.extras.adapter

    def prepare(self, spans: list[Span], conditions: Conditions) -> None:
        if not self._by_row or not (tokens := self._tokens_by_adapter(spans)):
            return
        idle = [adapter for adapter in self._on_device if adapter not in tokens]
        for adapter in idle[: max(0, len(idle) + len(tokens) - self._most)]:
            del self._on_device[adapter]
        groups = [LoraGroup(self._values(a), a.terms, np.array(its)) for a, its in tokens.items()]
        self._lora.assign(groups)
        conditions.adapt = self.adapt

    def _tokens_by_adapter(self, spans: list[Span]) -> dict[Adapter, list[int]]:
        tokens: dict[Adapter, list[int]] = {}
        place = 0
        for span in spans:
            if adapter := self._by_row.get(span.row):
                tokens.setdefault(adapter, []).extend(range(place, place + span.count))
            place += span.count
        return tokens

    def _values(self, adapter: Adapter) -> Tensor:
        if adapter not in self._on_device:
            device = self._kernels.device
            host = RawTensor.from_numpy(adapter.values).to_torch(copy=False, pin=False)
            host = host if device.type == "cpu" else host.pin_memory()
            self._on_device[adapter] = host.to(device, self._kernels.dtype, non_blocking=True)
        return self._on_device[adapter]
