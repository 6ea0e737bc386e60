"""Each processor's way to add four products of bytes to every 32-bit lane. All are exact, so all agree."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from tailrace_kernels.cpu.machine import target_description
from tailrace_kernels.cpu.pointers import BYTE, INT32, call_llvm

INT16 = ir.IntType(16)


def filled(vector_type: Any, value: int) -> Any:
    return vector_type([value] * vector_type.count)


class Dots:
    """The portable way. Inputs are from -127 to 127. Weights are levels from 0 to 127, or `full` bytes."""

    name = "portable"
    features: tuple[str, ...] = ()
    lanes, registers = 4, 16
    temporaries = 4  # the registers that `add` needs besides its operands
    unsigned = False  # whether full bytes are taken as 0 to 255, and not as -128 to 127

    def __init__(self) -> None:
        self.bytes = ir.VectorType(BYTE, 4 * self.lanes)
        self.halves = ir.VectorType(INT16, 2 * self.lanes)
        self.words = ir.VectorType(INT32, self.lanes)

    def add(self, builder: Any, sums: Any, weights: Any, inputs: Any, full: bool) -> Any:
        # Shifts take the even and the odd bytes out of 16-bit lanes. Two products fit in such a lane.
        def signed_halves(vector: Any, wide: Any) -> list[Any]:
            vector, shift = builder.bitcast(vector, wide), filled(wide, wide.element.width // 2)
            return [builder.ashr(builder.shl(vector, shift), shift), builder.ashr(vector, shift)]

        factors = signed_halves(weights, self.halves), signed_halves(inputs, self.halves)
        pairs = builder.add(*map(builder.mul, *factors))
        return builder.add(sums, builder.add(*signed_halves(pairs, self.words)))

    def look_up(self, builder: Any, levels: Sequence[int], codes: Any) -> Any:
        """`levels[code]` for bytes from 0 to 15."""
        choices = [filled(self.bytes, level) for level in levels]
        for bit in (1, 2, 4, 8):
            is_set = builder.icmp_unsigned(
                "!=", builder.and_(codes, filled(self.bytes, bit)), self.bytes(None)
            )
            choices = [
                builder.select(is_set, *pair) for pair in zip(choices[1::2], choices[::2], strict=True)
            ]
        return choices[0]


class Avx2(Dots):
    """`pmaddubsw` adds two products in 16 bits. With factors of at most 128 and 127, it never saturates."""

    name = "avx2"
    features: tuple[str, ...] = ("+avx2",)
    lanes = 8
    _pairs, _quads, _shuffle = "avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"

    def add(self, builder: Any, sums: Any, weights: Any, inputs: Any, full: bool) -> Any:
        if full:  # The first factor is unsigned, so each weight's sign moves to its input.
            inputs = self._with_signs(builder, inputs, weights)
            weights = call_llvm(
                builder, f"llvm.abs.v{self.bytes.count}i8", self.bytes, [weights, ir.IntType(1)(0)]
            )
        pairs = call_llvm(builder, f"llvm.x86.{self._pairs}", self.halves, [weights, inputs])
        quads = call_llvm(builder, f"llvm.x86.{self._quads}", self.words, [pairs, filled(self.halves, 1)])
        return builder.add(sums, quads)

    def look_up(self, builder: Any, levels: Sequence[int], codes: Any) -> Any:
        table = self.bytes([*levels] * (self.lanes // 4))
        return call_llvm(builder, f"llvm.x86.{self._shuffle}", self.bytes, [table, codes])

    def _with_signs(self, builder: Any, inputs: Any, weights: Any) -> Any:
        return call_llvm(builder, "llvm.x86.avx2.psign.b", self.bytes, [inputs, weights])


class Avx512(Avx2):
    name = "avx512bw"
    features: tuple[str, ...] = ("+avx512bw",)
    lanes, registers = 16, 32
    _pairs, _quads, _shuffle = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"

    def _with_signs(self, builder: Any, inputs: Any, weights: Any) -> Any:
        return builder.select(
            builder.icmp_signed("<", weights, self.bytes(None)), builder.neg(inputs), inputs
        )


class AvxVnni(Avx2):
    name = "avx-vnni"
    features: tuple[str, ...] = ("+avx2", "+avxvnni")
    temporaries, unsigned = 0, True

    def add(self, builder: Any, sums: Any, weights: Any, inputs: Any, full: bool) -> Any:
        factors = [builder.bitcast(factor, self.words) for factor in (weights, inputs)]
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.words, [sums, *factors])


class Avx512Vnni(AvxVnni, Avx512):
    name = "avx512-vnni"
    features = ("+avx512bw", "+avx512vnni")


class ArmDot(Dots):
    name = "arm-dotprod"
    features = ("+dotprod",)
    registers, temporaries = 32, 0

    def add(self, builder: Any, sums: Any, weights: Any, inputs: Any, full: bool) -> Any:
        return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", self.words, [sums, weights, inputs])

    def look_up(self, builder: Any, levels: Sequence[int], codes: Any) -> Any:
        return call_llvm(builder, "llvm.aarch64.neon.tbl1.v16i8", self.bytes, [self.bytes(levels), codes])


DOTS = (Avx512Vnni(), AvxVnni(), Avx512(), Avx2(), ArmDot(), Dots())  # the fastest first


def usable_dots(columns: int) -> list[Dots]:
    """The ways that this processor has for panels of `columns`, the fastest first."""
    features = set(target_description())
    return [dots for dots in DOTS if features.issuperset(dots.features) and dots.lanes <= columns]
