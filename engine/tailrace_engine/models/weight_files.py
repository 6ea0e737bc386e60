"""A checkpoint's tensors by name, each checked against what its config.json implies."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType

import msgspec
import torch
from torch import Tensor

from tailrace.errors import TailraceError
from tailrace_engine.checkpoint import read_json
from tailrace_engine.models.quantization import Quantization, read_quantization
from tailrace_engine.models.tensor_reader import StoredTensor, TensorReader, read_header, reading
from tailrace_kernels.interface import Fp8Matrix, Kernels, LayerNorm, PackedWeight

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FP8 = torch.float8_e4m3fn


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class WeightFiles:
    _quantization: Quantization | None = None
    _stored: Mapping[str, StoredTensor] = MappingProxyType({})

    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, TensorReader()
        self._quantization = read_quantization(read_json(folder / "config.json", dict))
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            paths = {single}
        elif index.exists():
            with reading(index):
                shards = msgspec.json.decode(index.read_bytes(), type=_ShardIndex)
            paths = {folder / name for name in shards.weight_map.values()}
        else:
            raise TailraceError(
                f"{folder} has no {single.name} or {index.name}; save the model as safetensors"
            )
        self._stored = {name: stored for path in sorted(paths) for name, stored in read_header(path).items()}
        self.unread = {name: stored.path for name, stored in self._stored.items()}
        if self._quantization and self._quantization.kv_cache_scheme:  # our cache has no use for its scales
            for name in [name for name in self.unread if name.endswith((".k_scale", ".v_scale"))]:
                del self.unread[name]

    def take(self, name: str, *shape: int) -> Tensor:
        """FP8 comes out multiplied by its scales, in float32."""
        stored = self._take_stored(name, shape)
        return stored if isinstance(stored, Tensor) else stored.widened()

    def take_all(self, widened: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Whatever is unread, of any shape, with FP8 multiplied by its scales."""
        tensors = {}
        # Weights go first, and take their scales with them.
        for name in sorted(self.unread, key=lambda name: not name.endswith(".weight")):
            if name in self.unread:
                stored = self._claim(name)
                tensor = self._reader.read(stored)
                is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
                if is_fp8:
                    tensor = self._with_scales(name, stored, tensor).widened().to(widened)
                tensors[name] = tensor
        return tensors

    def pack(self, kernels: Kernels, inputs: int, modules: dict[str, int]) -> PackedWeight:
        """The weights of linear `modules`, each given with its number of outputs, as one matrix."""
        return self.read_ahead(kernels, inputs, modules)()

    def read_ahead(
        self, kernels: Kernels, inputs: int, modules: dict[str, int]
    ) -> Callable[[], PackedWeight]:
        """`pack` in two halves, so that one matrix is read while another is packed."""
        shapes = {f"{module}.weight": (outputs, inputs) for module, outputs in modules.items()}
        if self._quantization is not None:
            return lambda: kernels.pack_fp8(
                [self._take_stored(name, shape) for name, shape in shapes.items()]
            )
        dtypes = {self._stored[name].dtype if name in self._stored else None for name in shapes}
        if len(dtypes) > 1 or not dtypes <= set(_DTYPES):  # Such parts need converting, or are refused.
            return lambda: kernels.pack(
                torch.cat([self.take(name, *shape) for name, shape in shapes.items()])
            )
        wait = self._reader.start([self._find(name, shape) for name, shape in shapes.items()], kernels.device)
        return lambda: kernels.pack(wait().view(-1, inputs))

    def vector(self, kernels: Kernels, name: str, size: int) -> Tensor:
        """A bias or a norm's weight, ready for `kernels`."""
        return self.take(name, size).to(kernels.device, kernels.dtype)

    def layer_norm(self, kernels: Kernels, module: str, size: int, epsilon: float) -> LayerNorm:
        weight, bias = (self.vector(kernels, f"{module}.{part}", size) for part in ("weight", "bias"))
        return LayerNorm(weight, bias, epsilon)

    def _claim(self, name: str) -> StoredTensor:
        if self.unread.pop(name, None) is None:
            raise TailraceError(
                f"the checkpoint in {self._folder} lacks {name}, which its config.json implies"
            )
        return self._stored[name]

    def _read(self, name: str) -> Tensor:
        return self._reader.read(self._claim(name))

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self._claim(name)
        if stored.shape != shape:
            raise TailraceError(
                f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json implies "
                f"{list(shape)}"
            )
        if stored.dtype not in (*_DTYPES, _FP8):
            raise TailraceError(
                f"{name} in {stored.path} is {stored.dtype}; use float32, bfloat16 or float16 weights"
            )
        return stored

    def _take_stored(self, name: str, shape: tuple[int, ...]) -> Tensor | Fp8Matrix:
        stored = self._find(name, shape)
        tensor = self._reader.read(stored)
        return self._with_scales(name, stored, tensor) if tensor.dtype == _FP8 else tensor

    def _with_scales(self, name: str, stored: StoredTensor, values: Tensor) -> Fp8Matrix:
        """The scales are those of the whole matrix, even if `values` are a shard of it."""
        module = name.removesuffix(".weight")
        scheme = self._quantization.scheme_of(module) if self._quantization else None
        if scheme is None or values.dtype != _FP8 or values.ndim != 2:
            raise TailraceError(
                f"{name} in {self._folder} is {values.dtype}, but is not an E4M3 matrix that a "
                "quantization_config in config.json covers, so its scales are unknown"
            )
        outputs, inputs = stored.whole_shape
        height, group = scheme.weights.block(outputs, inputs)
        scales = self._take_scales(f"{module}.weight", -(-outputs // height), -(-inputs // group))
        input_group = input_scale = None
        if rounding := scheme.input_activations:
            input_group = rounding.block(1, inputs)[1]  # a token's scale never depends on its batch
            input_scale = None if rounding.dynamic else float(self._take_scales(f"{module}.input", 1, 1))
            if input_scale == 0:
                raise TailraceError(f"{module}.input_scale in {self._folder} is 0; calibrate the model again")
        scales_by_row = scales.repeat_interleave(height, dim=0)[:outputs]
        return Fp8Matrix(values, scales_by_row, group, input_group, input_scale)

    def _take_scales(self, of: str, rows: int, columns: int) -> Tensor:
        scales = self._read(f"{of}_scale")
        if (*scales.shape, 1, 1)[: max(2, scales.ndim)] != (rows, columns) or scales.dtype not in _DTYPES:
            raise TailraceError(
                f"{of}_scale in {self._folder} is {scales.dtype} of shape {list(scales.shape)}, but "
                f"config.json implies floats of shape {[rows, columns]}"
            )
        if not (scales.isfinite() & (scales >= 0)).all():
            raise TailraceError(
                f"{of}_scale in {self._folder} is negative or not finite; quantize the model again"
            )
        if f"{of}_zero_point" in self.unread and self._read(f"{of}_zero_point").float().any():
            raise TailraceError(
                f"{of}_zero_point in {self._folder} is not 0, though config.json says symmetric"
            )
        return scales.float().reshape(rows, columns)
