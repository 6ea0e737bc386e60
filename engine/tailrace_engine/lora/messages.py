"""What LoRA attaches to the core's messages."""

from typing import Any

import msgspec


class AdapterTarget(msgspec.Struct, frozen=True, array_like=True):
    """A checkpoint's linear module, and its place among the model's stacked products."""

    module: str
    inputs: int
    outputs: int
    product: int
    term: int
    first_column: int


class AdapterTargets(msgspec.Struct, frozen=True):
    """Attached to `CoreInfo`: the modules that an adapter may change."""

    targets: tuple[AdapterTarget, ...]


class Adapter(msgspec.Struct, eq=False, weakref=True):
    """Attached to a request: its adapter's weights, as the arrays of a `LoraGroup`.

    The arrays are None on the way to a process that has them already.
    """

    digest: str
    values: Any
    terms: Any
