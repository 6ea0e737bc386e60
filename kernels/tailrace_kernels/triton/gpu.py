"""What launchers need to know about a GPU to choose tiles and grids."""

from typing import NamedTuple


class Gpu(NamedTuple):
    processors: int
    is_hopper: bool
    multiplies_fp8: bool = False
