"""Other processors that the CPU kernels can be built for here."""

import platform

from tailrace_kernels.cpu import machine


def lesser_processors():
    """The processors whose code this one can run. AVX2 is left out if every other test already runs it."""
    if platform.machine() != "x86_64":
        return [("generic", "")]
    has_avx512 = machine.best_tile() == machine.WIDE_TILE
    return [("x86-64", ""), *([("haswell", "+avx2,+fma,+f16c")] if has_avx512 else [])]
