"""How a panel of quantized weights is laid out, and the instructions that turn its codes into float32.

A panel is `columns` rows of a matrix, and a line is the panel's weights for one input. The panel holds each
group's scales and zero points, and then its lines in the order of the inputs. A weight decodes to exactly
`(value of its code - zero point) * scale`, rounded once, on every processor.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from tailrace_kernels.cpu import machine
from tailrace_kernels.cpu.pointers import BYTE, INT32, INT64, call_llvm
from tailrace_kernels.cpu.vectors import FLOAT, LANES, broadcast, load_vector, multiply_add, shuffle
from tailrace_kernels.quantization import E2M1

FLOAT_TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BITS = {"uint4": 4, "int4": 4, "e2m1": 4, "uint8": 8, "int8": 8, "e4m3": 8}
BITS |= {name: 8 * dtype.itemsize for name, dtype in FLOAT_TYPES.items()}
E4M3_FACTOR = 256  # E4M3 decodes to its value over this, so its scales are stored multiplied by it.


class Layout(NamedTuple):
    code: str  # Only the unsigned codes have zero points.
    scale: str | None  # the type of the scales, or None if the code is itself a float type
    run: int  # This many neighbouring lines are sure to be in one group.

    @property
    def has_zeros(self) -> bool:
        return self.code.startswith("uint")

    @property
    def word_bits(self) -> int:
        """A word holds one column's codes for neighbouring lines, the first in its low bits."""
        return 32 if BITS[self.code] == 4 else 16 if self.code == "e4m3" else BITS[self.code]

    def line_bytes(self, columns: int) -> int:
        return columns * BITS[self.code] // 8

    def group_bytes(self, columns: int) -> int:
        return columns * (BITS[self.scale] // 8 + self.has_zeros) if self.scale else 0


# Compiled code names a layout by its index here.
LAYOUTS = [Layout(*each) for each in itertools.product(BITS, (None, *FLOAT_TYPES), (1, LANES))]


def advance(builder: Any, pointer: Any, count: Any, size: int = 1) -> Any:
    """`pointer + count * size`, where `count` is a Python or an LLVM integer."""
    offset = INT64(count * size) if isinstance(count, int) else builder.mul(count, INT64(size))
    return builder.gep(pointer, [offset])


def decode_slice(
    builder: Any, layout: Layout, columns: int, scales: Any, codes: Any, groups: Any, index: Any
) -> Iterator[Any]:
    """Lines `16 * index` to `16 * index + 15`, as vectors. `groups` holds the group of each run of lines."""
    codes = advance(builder, codes, index, LANES * layout.line_bytes(columns))
    groups = advance(builder, groups, index, LANES // layout.run)
    lines_per_word = layout.word_bits // BITS[layout.code]
    for line in range(LANES):
        if line % lines_per_word == 0:
            start = advance(builder, codes, line, layout.line_bytes(columns))
            words = load_vector(builder, start, ir.IntType(layout.word_bits), columns)
        values = _values(builder, layout.code, words, line % lines_per_word)
        if layout.scale is None:
            yield values
            continue
        if line % layout.run == 0:
            group = builder.zext(builder.load(advance(builder, groups, line // layout.run)), INT64)
            start = advance(builder, scales, group, layout.group_bytes(columns))
            stored = load_vector(builder, start, ir.IntType(BITS[layout.scale]), columns)
            scale = _values(builder, layout.scale, stored, 0)
            if layout.has_zeros:
                start = advance(builder, start, columns, BITS[layout.scale] // 8)
                zero = _values(builder, "uint8", load_vector(builder, start, BYTE, columns), 0)
                offset = builder.fneg(builder.fmul(zero, scale))
        if not layout.has_zeros:
            yield builder.fmul(values, scale)
        elif layout.scale == "float32":
            yield builder.fmul(builder.fsub(values, zero), scale)
        else:  # A code times a 16-bit scale is exact in float32, so one instruction does for two.
            yield multiply_add(builder, values, scale, offset)


def _values(builder: Any, code: str, words: Any, place: int) -> Any:
    """The value of the code at `place` in each word."""
    floats, integers = (ir.VectorType(element, words.type.count) for element in (FLOAT, INT32))
    match code:
        case "float32":
            return builder.bitcast(words, floats)
        case "bfloat16":
            return builder.bitcast(builder.shl(builder.zext(words, integers), _all(integers, 16)), floats)
        case "float16":
            return _widen_float16(builder, words)
        case "uint8":
            return builder.sitofp(builder.zext(words, integers), floats)
        case "int8":
            return builder.sitofp(words, floats)
        case "e4m3":  # Moving the magnitude down one bit makes a float16, also of a subnormal.
            top = words if place else builder.shl(words, _all(words.type, 8))
            halves = builder.and_(builder.ashr(top, _all(words.type, 1)), _all(words.type, 0xBF80))
            return _widen_float16(builder, halves)
    return _nibble_values(builder, code, words, place)


def _nibble_values(builder: Any, code: str, words: Any, place: int) -> Any:
    integers, floats = words.type, ir.VectorType(FLOAT, words.type.count)
    low = builder.lshr(words, _all(integers, 4 * place))
    top = builder.shl(words, _all(integers, 28 - 4 * place))
    features = machine.target_description()
    if "+avx512f" in features:
        table = {"uint4": range(16), "int4": [*range(8), *range(-8, 0)], "e2m1": E2M1}[code]
        entries = ir.VectorType(FLOAT, 16)([float(value) for value in table])
        return _look_up(builder, "llvm.x86.avx512.permvar.sf.512", entries, low)
    if code == "uint4":
        return builder.sitofp(builder.and_(low, _all(integers, 15)), floats)
    if code == "int4":
        return builder.sitofp(builder.ashr(top, _all(integers, 28)), floats)
    if "+avx2" in features:
        sizes = _look_up(builder, "llvm.x86.avx2.permps", ir.VectorType(FLOAT, 8)(list(E2M1[:8])), low)
    else:  # One word holds the eight magnitudes, doubled, as 4-bit integers.
        doubled = sum(int(2 * size) << 4 * index for index, size in enumerate(E2M1[:8]))
        shifts = builder.shl(builder.and_(low, _all(integers, 7)), _all(integers, 2))
        found = builder.and_(builder.lshr(_all(integers, doubled), shifts), _all(integers, 15))
        sizes = builder.fmul(builder.sitofp(found, floats), broadcast(builder, FLOAT(0.5), floats.count))
    return _with_signs(builder, sizes, top)


def _look_up(builder: Any, permute: str, table: Any, indices: Any) -> Any:
    """`table[index % len(table)]` for each index, a register at a time."""
    size, count = table.type.count, indices.type.count
    pieces = [shuffle(builder, indices, indices, range(at, at + size)) for at in range(0, count, size)]
    found = [call_llvm(builder, permute, table.type, [table, piece]) for piece in pieces]
    while len(found) > 1:
        pairs = zip(found[::2], found[1::2], strict=True)
        found = [shuffle(builder, one, other, range(2 * one.type.count)) for one, other in pairs]
    return found[0]


def _widen_float16(builder: Any, bits: Any) -> Any:
    """Without the processor's own conversion, this is right only for finite numbers, which E4M3's are."""
    count = bits.type.count
    floats, integers = ir.VectorType(FLOAT, count), ir.VectorType(INT32, count)
    if machine.converts_float16():
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), count)), floats)
    wide = builder.sext(bits, integers)
    size = builder.and_(wide, _all(integers, 0x7FFF))
    normal = builder.add(builder.shl(size, _all(integers, 13)), _all(integers, (127 - 15) << 23))
    subnormal = builder.fmul(builder.sitofp(size, floats), broadcast(builder, FLOAT(2.0**-24), count))
    is_subnormal = builder.icmp_signed("<", size, _all(integers, 1 << 10))
    sizes = builder.select(is_subnormal, subnormal, builder.bitcast(normal, floats))
    return _with_signs(builder, sizes, wide)


def _with_signs(builder: Any, sizes: Any, words: Any) -> Any:
    """Each size, negated if its word's top bit is set."""
    signs = builder.and_(words, _all(words.type, 1 << 31))
    return builder.bitcast(builder.or_(builder.bitcast(sizes, words.type), signs), sizes.type)


def _all(vector_type: Any, value: int) -> Any:
    return vector_type([value] * vector_type.count)
