"""Reads facts about a Triton build from its intermediate and machine code."""

import math
import re
import subprocess
import tempfile
from pathlib import Path

WIDEST_LOAD = 16  # bytes for one thread


def _inspect(build, tool, option):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.asm["cubin"])
        file.flush()
        command = [getattr(knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_stack(build):
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", _inspect(build, "cuobjdump", "-res-usage")).groups())


def narrow_loads(build):
    """`{"file.py:line": bytes}` for each bulk load that is made in narrower pieces.

    The line numbers of machine code drift within inline assembly. So each load's instructions are read where
    LLVM holds them, and the machine code has to confirm that wide loads came of them.
    """
    code, widths = build.asm["llir"], {}
    places = dict(re.findall(r"^(!\d+) = .*DILocation\((line: \d+, column: \d+)", code, re.MULTILINE))
    for load, place in re.findall(r"((?:ld\.global|cp\.async\.c[ag]).*)!dbg (!\d+)", code):
        widths.setdefault(places.get(place), []).append(_width(load))
    found = {name: min(widths.get(place, [0])) for name, place in _bulk_loads(build)}
    if WIDEST_LOAD in found.values():
        assert re.search(r"LDG\S*\.128", _inspect(build, "cuobjdump", "-sass")), "ptxas split the wide loads"
    return {name: width for name, width in found.items() if width < WIDEST_LOAD}


def _width(load):
    if copy := re.match(r"cp\.async.*?\], (0x\w+|\d+)", load):
        return int(copy[1], 0)
    count, bits = re.match(r"\S*?(?:\.v(\d))?\.b(\d+)", load).groups()
    return int(count or 1) * int(bits) // 8


def _bulk_loads(build):
    """Where the source loads a tile with enough bytes for every thread to take the widest load."""
    code = build.asm["ttgir"]
    places = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", code, re.MULTILINE))
    loads = r"(?:tt\.load|async_copy_global_to_local) .*?tensor<([\dx]+)x!tt\.ptr<\D+(\d+).*loc\((#loc\d*)\)"
    for sizes, bits, place in re.findall(loads, code):
        if (
            math.prod(map(int, sizes.split("x"))) * int(bits) // 8
            >= WIDEST_LOAD * 32 * build.metadata.num_warps
        ):
            while inner := re.search(r"#loc\d*", place):  # A name or a call wraps the load's own place.
                place = places[inner[0]]
            path, line, column = re.match(r'"(.+)":(\d+):(\d+)', place).groups()
            yield f"{Path(path).name}:{line}", f"line: {line}, column: {column}"


def way_to_sum(build):
    """A product's tensor-core instructions and the order of their inputs, apart from tile sizes."""
    names = re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)\.\S+", build.asm["ptx"])
    orders = re.findall(r"kWidth = \d+", build.asm["ttgir"])
    return {re.sub(r"m\d+n\d+", "", name) for name in names} | set(orders)
