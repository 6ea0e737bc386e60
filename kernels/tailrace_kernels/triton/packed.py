"""Quantized weights that stay packed on the GPU: their layout, and how a kernel dequantizes a tile of them.

The layout follows the tensor cores' left operand, in which a thread holds neighbouring pairs of inputs, of
outputs that are 8 apart. A thread therefore dequantizes the words that it loads, two weights at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tailrace_kernels.quantization import Fp8Matrix, GroupedMatrix, Matrix

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter runs no PTX.
_WHOLE_ROW = 1 << 30  # A group this long is a multiple of any tile's depth.
_MIDDLE_CODES = {"uint4": 8, "uint8": 128}
_EXPONENT_BIASES = {"e2m1": 1, "e4m3": 7}


@dataclass(frozen=True, slots=True)
class PackedMatrix:
    """For a layer's experts, each tensor has one more dimension in front. `padded` is a multiple of 16.

    A run is the 32 bytes of one output that hold 64 codes of 4 bits, or 32 of 8. Its 16-bit half-word `i`
    holds the run's codes `i`, `i + 16` and so on, from the lowest bits up. Scales and zero points have the
    outputs of each 16 in the order 0, 8, 1, 9 and so on.
    """

    code: str  # one of `GroupedMatrix`, or "e4m3"
    group: int
    outputs: int
    inputs: int
    words: Tensor  # int32 [runs, padded, 8]
    scales: Tensor  # [groups, padded]
    zeros: Tensor | None  # [groups, padded], each as `_decode` would give that code
    row_scales: Tensor  # float32 [padded], which multiply the finished sums
    order: Tensor | None  # int32 [inputs]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[:-3], self.outputs, self.inputs))


class Kind(NamedTuple):
    code: str
    group: int
    order: bytes | None


def kind_of(part: Matrix) -> Kind | None:
    """What parts must have in common to be packed as one matrix. None for a part that has to be widened."""
    if not isinstance(part, Fp8Matrix | GroupedMatrix):
        return None
    group = part.group if part.group < part.shape[1] else _WHOLE_ROW
    if isinstance(part, Fp8Matrix):
        return Kind("e4m3", group, None)
    return Kind(part.code, group, None if part.order is None else part.order.numpy().tobytes())


def pack(
    parts: Sequence[Matrix], device: torch.device, dtype: torch.dtype, *, alternate: bool = False
) -> PackedMatrix:
    """Stack parts of one kind, or `alternate` their rows. The device does the work of rearranging them."""
    [kind] = set(map(kind_of, parts))
    assert kind
    (code, group, _), outputs = kind, sum(part.shape[0] for part in parts)

    def stack(tensors: Sequence[Tensor]) -> Tensor:
        moved = [tensor.to(device) for tensor in tensors]
        rows = torch.stack(moved, dim=1).flatten(0, 1) if alternate else torch.cat(moved)
        return functional.pad(rows, (0, 0, 0, -outputs % 16))

    grouped = [part for part in parts if isinstance(part, GroupedMatrix)]
    floats = [part for part in parts if isinstance(part, Fp8Matrix)]
    codes = stack([part.codes for part in grouped] + [part.values.view(torch.uint8) for part in floats])
    scales = stack([part.scales for part in grouped] + [part.scales for part in floats])
    scales, row_scales = _factor_scales(scales, _unit(code, dtype), dtype)
    if any(part.row_scales is not None for part in grouped):
        given = [torch.ones(len(p.codes)) if p.row_scales is None else p.row_scales for p in grouped]
        row_scales *= stack([each[:, None] for each in given])
    zeros = None
    if any(part.zeros is not None for part in grouped):
        middle = _MIDDLE_CODES.get(code, 0)
        points = [torch.full(p.scales.shape, middle) if p.zeros is None else p.zeros for p in grouped]
        zeros = _by_group(_as_decoded(stack([each.to(torch.uint8) for each in points]), code, dtype))
    order = grouped[0].order if grouped else None
    return PackedMatrix(
        code=code,
        group=group,
        outputs=outputs,
        inputs=parts[0].shape[1],
        words=_as_words(codes, 8 if code in ("uint8", "e4m3") else 4),
        scales=_by_group(scales),
        zeros=zeros,
        row_scales=row_scales.flatten(),
        order=None if order is None else order.to(device, torch.int32, copy=True),
    )


def with_zeros(matrix: PackedMatrix, dtype: torch.dtype) -> PackedMatrix:
    """The same weights, with any implied zero points written out."""
    if matrix.zeros is not None:
        return matrix
    middle = torch.full_like(matrix.scales, _MIDDLE_CODES.get(matrix.code, 0), dtype=torch.uint8)
    return replace(matrix, zeros=_as_decoded(middle, matrix.code, dtype))


def with_order(matrix: PackedMatrix) -> PackedMatrix:
    """The same weights, with any implied order written out."""
    if matrix.order is not None:
        return matrix
    order = torch.arange(matrix.inputs, device=matrix.words.device, dtype=torch.int32)
    return replace(matrix, order=order.repeat(*matrix.shape[:-2], 1))


def _decoded_type(code: str, dtype: torch.dtype) -> torch.dtype:
    """The fraction of a bfloat16 is too short for a code of 8 bits."""
    return dtype if dtype == torch.bfloat16 and code != "uint8" else torch.float16


def _unit(code: str, dtype: torch.dtype) -> float:
    """What `_decode` makes of a difference of 1. A float code takes on the exponent bias of a wider type."""
    if code not in _EXPONENT_BIASES:
        return 1.0
    return 2.0 ** (_EXPONENT_BIASES[code] - (127 if dtype == torch.bfloat16 else 15))


def _as_decoded(values: Tensor, code: str, dtype: torch.dtype) -> Tensor:
    decoded = _decoded_type(code, dtype)
    offset = 0.0 if code in _EXPONENT_BIASES else 1 / torch.finfo(decoded).eps
    return (values.float() * _unit(code, dtype) + offset).to(decoded)


def _factor_scales(scales: Tensor, unit: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A scale for each group and a float32 one for each row, whose product is `scales / unit`.

    The row's takes the magnitude, so that neither the groups' nor any weight leaves a 16-bit type's range.
    """
    if dtype == torch.float32:
        return scales, torch.full_like(scales[:, :1], 1 / unit, dtype=dtype)
    scales = scales.float()
    if scales.shape[1] == 1:
        return torch.full_like(scales, 1 / unit, dtype=dtype), scales
    largest = scales.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    power_of_two = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
    return (scales / power_of_two * (1 / unit)).to(dtype), power_of_two


def _by_group(values: Tensor) -> Tensor:
    return torch.unflatten(values, 0, (-1, 2, 8)).permute(3, 0, 2, 1).flatten(1).contiguous()


def _as_words(codes: Tensor, bits: int) -> Tensor:
    runs = torch.unflatten(functional.pad(codes, (0, -codes.shape[1] % 32)), 1, (-1, 2, 16))
    if bits == 4:
        first, second = runs[..., :8], runs[..., 8:]
        runs = torch.stack([first & 15 | second << 4, first >> 4 | second & 0xF0], dim=4).flatten(3)
    return runs.permute(1, 0, 3, 2).flatten(2).contiguous().view(torch.int32)


@triton.jit
def dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    tile: tl.tensor,
    step: tl.tensor,
    TYPE: tl.constexpr,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`[TILE, DEPTH]` weights from output `tile * TILE` and column `step * DEPTH`, without their row scales.

    Past the matrix's edges they are finite. The compiler keeps this work in the tensor cores' registers only
    while it is made of loads, constants, views and element-wise operations, so shifts are not an `arange`.
    """
    PADDED: tl.constexpr = (OUTPUTS + 15) // 16 * 16
    RUN: tl.constexpr = 32 if CODE == "uint8" or CODE == "e4m3" else 64
    RUNS: tl.constexpr = (INPUTS + RUN - 1) // RUN
    runs = step * (DEPTH // RUN) + tl.arange(0, DEPTH // RUN)[:, None]
    places = tile * (TILE * 8) + tl.arange(0, TILE * 8)[None, :]
    inside = ((runs < RUNS) | (RUNS * RUN % DEPTH == 0)) & ((places < PADDED * 8) | (PADDED % TILE == 0))
    loaded = tl.load(words + runs * (PADDED * 8) + places, mask=inside, other=0).to(tl.uint32, bitcast=True)
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == TYPE and CODE != "uint8" else tl.float16
    pairs = tl.join(_decode(loaded, 0, HALF, CODE), _decode(loaded, 8, HALF, CODE))
    if RUN == 64:
        pairs = tl.join(pairs, tl.join(_decode(loaded, 4, HALF, CODE), _decode(loaded, 12, HALF, CODE)))
    values = _halves(tl.reshape(pairs, [DEPTH // RUN, TILE, 8, RUN // 16]), HALF)

    # Every `SPAN` columns lie in one group, whatever its length.
    SPAN: tl.constexpr = GROUP & -GROUP if GROUP % DEPTH else DEPTH
    values = tl.reshape(tl.permute(values, [1, 0, 3, 2, 4]), [TILE, DEPTH // SPAN, SPAN])
    firsts = step * DEPTH + tl.arange(0, DEPTH // SPAN)[:, None] * SPAN
    groups, in_groups = firsts // GROUP, (firsts < INPUTS) | (INPUTS % DEPTH == 0)
    if zeros is not None:
        values = _subtract(values, _load_by_group(zeros, groups, in_groups, tile, PADDED, TILE))
    elif CODE == "uint4" or CODE == "uint8":
        MIDDLE: tl.constexpr = (128.0 if tl.bfloat16 == HALF else 1024.0) + (8 if CODE == "uint4" else 128)
        values = _subtract(values, tl.full([TILE, DEPTH // SPAN, SPAN], MIDDLE, HALF))
    if values.dtype != TYPE:
        values = values.to(tl.float32).to(TYPE)
    values = _multiply(values, _load_by_group(scales, groups, in_groups, tile, PADDED, TILE).to(TYPE))
    return tl.reshape(values, [TILE, DEPTH])


@triton.jit
def _decode(words: tl.tensor, BIT: tl.constexpr, HALF: tl.constexpr, CODE: tl.constexpr) -> tl.tensor:
    """Turn the code that starts at `BIT` of each half-word into the bits of a 16-bit float.

    An integer becomes the fraction of the power of two whose last place is 1. A float keeps its fields.
    """
    if CODE == "uint4":
        pairs = words >> BIT & 0x000F000F | (0x43004300 if tl.bfloat16 == HALF else 0x64006400)
    elif CODE == "uint8":
        pairs = words >> BIT & 0x00FF00FF | 0x64006400
    else:
        SIGN: tl.constexpr = 3 if CODE == "e2m1" else 7
        PLACE: tl.constexpr = (7 if tl.bfloat16 == HALF else 10) - (1 if CODE == "e2m1" else 3)
        MAGNITUDES: tl.constexpr = (0x00070007 if CODE == "e2m1" else 0x007F007F) << PLACE
        moved = words << (PLACE - BIT) if PLACE > BIT else words >> (BIT - PLACE)
        pairs = words << (15 - SIGN - BIT) & 0x80008000 | moved & MAGNITUDES
    return pairs


@triton.jit
def _subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton would split each pair and join it again. sm_80 has only a fused operation for bfloat16."""
    if _INTERPRETED:
        result = a - b
    elif a.dtype == tl.float16:
        result = _in_pairs("sub.rn.f16x2 $0, $1, $2;", a, b)
    else:
        result = _in_pairs("{.reg .b32 c; mov.b32 c, 0xBF80BF80; fma.rn.bf16x2 $0, $2, c, $1;}", a, b)  # -1
    return result


@triton.jit
def _multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if _INTERPRETED or a.dtype == tl.float32:
        result = a * b
    elif a.dtype == tl.float16:
        result = _in_pairs("mul.rn.f16x2 $0, $1, $2;", a, b)
    else:
        result = _in_pairs("{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn.bf16x2 $0, $1, $2, c;}", a, b)  # -0
    return result


@triton.jit
def _in_pairs(PTX: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, is_pure=True, pack=2)


@triton.jit
def _halves(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(HALF, bitcast=True)


@triton.jit
def _load_by_group(
    table: tl.tensor,
    groups: tl.tensor,
    in_groups: tl.tensor,
    tile: tl.tensor,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """`[TILE, groups, 1]`. Values come in pairs, because Triton prefetches no load of under 4 bytes."""
    pairs = tile * (TILE // 2) + tl.arange(0, TILE // 2)[None, :]
    offsets = groups * (PADDED // 2) + pairs
    inside = in_groups & ((pairs < PADDED // 2) | (PADDED % TILE == 0))
    if table.dtype.element_ty == tl.float32:
        first = tl.load(table + 2 * offsets, mask=inside, other=0.0)
        values = tl.join(first, tl.load(table + 2 * offsets + 1, mask=inside, other=0.0))
    else:
        loaded = tl.load(table.to(tl.pointer_type(tl.int32)) + offsets, mask=inside, other=0)
        values = _halves(loaded, table.dtype.element_ty)
    values = tl.permute(tl.reshape(values, [groups.shape[0], TILE // 16, 8, 2]), [1, 3, 2, 0])
    return tl.reshape(values, [TILE, groups.shape[0], 1])
