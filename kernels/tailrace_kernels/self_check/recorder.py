"""Notes which operations a model calls, and in which shapes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self

from torch import Tensor

from tailrace_kernels.interface import Fp8Matrix, Gelu, HeadNorms, Kernels, LayerNorm, PackedWeight
from tailrace_kernels.self_check.bench import Case
from tailrace_kernels.self_check.kv_cache import Attention, BlockMoves, Cache, Store
from tailrace_kernels.self_check.products import Embed, Matrix, Product, layout_of
from tailrace_kernels.self_check.rowwise import Activation, Norm


class Recorder(ExitStack):
    """Load a model and run a step inside this context. Afterwards, the back end is as it was.

    A method `_on_NAME` is called after each call of the back end's `NAME`, with its result and its arguments.
    An operation that is made of others, such as `add_norm_linear`, is noted as those.
    """

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._cases: dict[Case, None] = {}
        self._by_layout: dict[object, Matrix] = {}
        self._matrices: dict[int, Matrix] = {}  # by the `id` of each packed weight of its layout
        self._caches: dict[object, Cache] = {}

    @property
    def cases(self) -> list[Case]:
        return list(self._cases)

    def __enter__(self) -> Self:
        for name in (name.removeprefix("_on_") for name in dir(self) if name.startswith("_on_")):
            setattr(self._kernels, name, self._watched(name))
            self.callback(delattr, self._kernels, name)
        return self

    def _watched(self, name: str) -> Callable[..., Any]:
        operation, note = getattr(self._kernels, name), getattr(self, f"_on_{name}")

        def call(*arguments: Any, **options: Any) -> Any:
            result = operation(*arguments, **options)
            if case := note(result, *arguments, **options):
                self._cases[case] = None
            return result

        return call

    def _on_pack(self, packed: PackedWeight, weight: Tensor) -> None:
        self._on_pack_fp8(packed, [weight])

    def _on_pack_fp8(self, packed: PackedWeight, parts: Sequence[Fp8Matrix | Tensor]) -> None:
        if (layout := layout_of(parts)) not in self._by_layout:
            self._by_layout[layout] = Matrix(parts, packed)
        self._matrices[id(packed)] = self._by_layout[layout]

    def _on_embed(self, _: Tensor, token_ids: Tensor, table: PackedWeight) -> Case:
        return Embed(self._matrices[id(table)])

    def _on_linear(self, _: Tensor, x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Case:
        return Product("linear", self._matrices[id(weight)], bias is not None)

    def _on_logits(self, _: Tensor, x: Tensor, weight: PackedWeight) -> Case:
        return Product("logits", self._matrices[id(weight)])

    def _on_rms_norm(self, _: Tensor, x: Tensor, weight: Tensor, epsilon: float) -> Case:
        return Norm("rms_norm", len(weight), epsilon)

    def _on_add_rms_norm(
        self, _: Tensor, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
    ) -> Case:
        return Norm("add_rms_norm", len(weight), epsilon)

    def _on_layer_norm(self, _: Tensor, x: Tensor, norm: LayerNorm) -> Case:
        return Norm("layer_norm", len(norm.weight), norm.epsilon)

    def _on_add_layer_norm(self, _: Tensor, x: Tensor, residual: Tensor, norm: LayerNorm) -> Case:
        return Norm("add_layer_norm", len(norm.weight), norm.epsilon)

    def _on_gelu(self, _: Tensor, x: Tensor, kind: Gelu = "gelu") -> Case:
        return Activation(kind, x.shape[1])

    def _on_gated_silu(self, _: Tensor, gate_up: Tensor) -> Case:
        return Activation("gated_silu", gate_up.shape[1])

    def _on_allocate_kv(
        self, kv: Tensor, layers: int, blocks: int, kv_heads: int, head_size: int, *, exact: bool = False
    ) -> Case | None:
        cache = self._caches[kv.shape[2:], kv.dtype] = Cache(kv_heads, head_size, kv.dtype)
        return None if exact else BlockMoves(cache, layers)  # An exact cache is scratch, and is never moved.

    def _on_rotate_and_store(
        self,
        queries: Tensor,
        qkv: Tensor,
        cos_sin: Tensor,
        layer_kv: Tensor,
        batch: object,
        norms: HeadNorms | None = None,
    ) -> Case:
        return Store(self._cache(layer_kv), queries.shape[1], True, norms.epsilon if norms else None)

    def _on_store_kv(
        self, queries: Tensor, qkv: Tensor, head_size: int, layer_kv: Tensor, slots: Tensor
    ) -> Case:
        return Store(self._cache(layer_kv), queries.shape[1], False)

    def _on_attention(
        self,
        _: Tensor,
        queries: Tensor,
        layer_kv: Tensor,
        batch: object,
        scale: float,
        *,
        window: int = 0,
        causal: bool = True,
        softcap: float = 0.0,
    ) -> Case:
        return Attention(self._cache(layer_kv), queries.shape[1], scale, window, causal, softcap)

    def _cache(self, layer_kv: Tensor) -> Cache:
        return self._caches[layer_kv.shape[1:], layer_kv.dtype]
