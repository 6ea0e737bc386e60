"""Notes which operations a model calls, and in which shapes."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Self

from torch import Tensor

from tailrace_kernels.interface import Kernels, LatentKernels
from tailrace_kernels.interface.experts import ExpertKernels
from tailrace_kernels.interface.recurrent import RecurrentKernels
from tailrace_kernels.self_check import recurrent
from tailrace_kernels.self_check.experts import ExpertCases
from tailrace_kernels.self_check.harness import Case
from tailrace_kernels.self_check.kv_cache import Attention, BlockMoves, Cache, LatentCache, Store
from tailrace_kernels.self_check.linear import Embed, HeadProduct, Product, SampledMatrix, layout_of
from tailrace_kernels.self_check.rowwise import Activation, Columnwise, Norm, Rotate

CaseFor = Callable[[Any, SimpleNamespace, Any], Case | None]
"""From an operation's name, its arguments under the protocol's names, and its result, to its case."""


class Recorder(ExitStack):
    """Load a model and run a step inside this context. Afterwards, the back end is as it was.

    An operation that is made of others, such as `add_norm_linear`, is noted as those.
    """

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels
        self._cases: dict[Case, None] = {}
        self._by_layout: dict[object, SampledMatrix] = {}
        self._matrices: dict[int, SampledMatrix] = {}  # by the `id` of each packed weight of that layout
        self._caches: dict[object, Cache] = {}

    @property
    def cases(self) -> list[Case]:
        return list(self._cases)

    def __enter__(self) -> Self:
        self._watch(self._kernels.latent, LatentKernels, _latent_case_for)
        self._watch(self._kernels, Kernels, self._case_for)
        self._watch(self._kernels.recurrent, RecurrentKernels, recurrent.case_for)
        experts, noted = self._kernels.experts, ExpertCases()
        self._watch(experts, ExpertKernels, noted.case_for)
        vars(experts)["pack"] = noted.sampling(experts.pack)
        return self

    def _watch(self, target: object, protocol: type, case_for: CaseFor) -> None:
        """Note the case, if any, of each call to one of `protocol`'s methods on `target`."""
        for name, method in inspect.getmembers(protocol, inspect.isfunction):
            if not name.startswith("_"):
                setattr(target, name, self._recording(target, method, case_for))
                self.callback(delattr, target, name)

    def _recording(self, target: object, method: Callable[..., Any], case_for: CaseFor) -> Callable[..., Any]:
        name, signature = method.__name__, inspect.signature(method)
        operation = getattr(target, name)

        def call(*arguments: Any, **options: Any) -> Any:
            result = operation(*arguments, **options)
            bound = signature.bind(target, *arguments, **options)
            bound.apply_defaults()
            if case := case_for(name, SimpleNamespace(**bound.arguments), result):
                self._cases[case] = None
            return result

        return call

    def _case_for(self, name: Any, call: SimpleNamespace, result: Any) -> Case | None:
        match name:
            case "pack":
                if (layout := layout_of(call.parts)) not in self._by_layout:
                    self._by_layout[layout] = SampledMatrix(call.parts, result)
                self._matrices[id(result)] = self._by_layout[layout]
            case "embed":
                return Embed(self._matrices[id(call.table)])
            case "linear":
                return Product(name, self._matrices[id(call.weight)], call.bias is not None)
            case "logits":
                return Product(name, self._matrices[id(call.weight)])
            case "rms_norm" | "add_rms_norm":
                return Norm(name, call.weight.shape, call.weight.dtype, call.epsilon)
            case "layer_norm" | "add_layer_norm":
                return Norm(name, call.norm.weight.shape, call.norm.weight.dtype, call.norm.epsilon)
            case "activate":
                times_width = 0 if call.times is None else call.times.shape[1]
                return Activation(call.kind, call.x.shape[1], call.x.dtype, times_width)
            case "gated_silu":
                return Activation(name, call.gate_up.shape[1], result.dtype)
            case "add" | "scale" | "select_columns":
                return Columnwise(name, call.x.shape[1], call.x.dtype)
            case "rotate":
                return Rotate(*result.shape[1:])
            case "allocate_kv":
                cache = Cache(call.kv_heads, call.head_size, call.value_size or call.head_size, result.dtype)
                self._caches[result.shape[2:], result.dtype, cache.head_size, cache.value_size] = cache
                if not call.exact:  # An exact cache is scratch memory, whose blocks are never moved.
                    return BlockMoves(result.shape[2:], result.dtype)
            case "rotate_and_store":
                norms = call.norms
                normed = (norms.query_weight.dtype, norms.epsilon, norms.values) if norms else ()
                return Store(self._cache(call, result), result.shape[1], call.cos_sin.shape[1], *normed)
            case "store_kv":
                return Store(self._cache(call, result), result.shape[1])
            case "attention":
                cache, heads = self._cache(call, call.queries), call.queries.shape[1]
                biases = 0 if call.position_bias is None else call.position_bias.shape[1]
                extras = call.softcap, call.sinks is not None, biases, call.lookahead is not None
                return Attention(cache, heads, call.scale, call.window, call.causal, *extras)
        return None

    def _cache(self, call: SimpleNamespace, queries: Tensor) -> Cache:
        sizes = queries.shape[2], call.value_size or queries.shape[2]
        return self._caches[call.layer_kv.shape[1:], call.layer_kv.dtype, *sizes]


def _latent_case_for(name: str, call: SimpleNamespace, result: Any) -> Case | None:
    match name:
        case "allocate":
            return BlockMoves(result.shape[2:], result.dtype)
        case "attention":
            (_, heads, size), rotary_size = call.queries.shape, call.rotary_queries.shape[2]
            return Attention(LatentCache(1, size, rotary_size, call.layer_kv.dtype), heads, call.scale)
        case "pack_heads":
            return HeadProduct(*call.weights.shape)
    return None
