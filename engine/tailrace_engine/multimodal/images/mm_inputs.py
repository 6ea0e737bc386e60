"""Validates `mm_inputs`, the tensors of a producer that ran the image processor itself."""

from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.tensors import as_numpy
from tailrace_engine.frontend.errors import invalid, too_large
from tailrace_engine.multimodal.images.image_processor import Grid

NAMES = ("pixel_values", "pixel_attention_mask", "rows", "cols")
MAX_LEVEL = 256  # No processor gives larger values, and far larger ones would overflow in the encoder.

_Index = Annotated[int, msgspec.Meta(ge=0)]
_FORMS = (
    'a tensor, {"batched": tensor}, {"flat": tensor, "slices": [[start, stop], ...]} or {"shared": tensor}'
)


class Item(NamedTuple):
    """One item of the processor's batch, which holds one or more images."""

    tiles: list[np.ndarray]  # float32 `[3, size, size]`
    grids: list[Grid] | None  # if the producer gave them


class _Layout(msgspec.Struct, forbid_unknown_fields=True):
    batched: Any = None
    flat: Any = None
    slices: Any = None
    shared: Any = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None


def read_items(inputs: dict[str, Any], size: int, max_tiles: int) -> list[Item]:
    """Slices may overlap, so `max_tiles` is checked before any pixel is read."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    if unknown := [name for name in inputs if name not in NAMES]:
        raise _invalid("", f"may hold {', '.join(NAMES)}, not '{excerpt(str(unknown[0]))}'")
    if "pixel_values" not in inputs or ("rows" in inputs) != ("cols" in inputs):
        raise _invalid("", "must hold pixel_values, and either both of rows and cols or neither")
    fields = {name: _split(value, f".{name}", max_tiles) for name, value in inputs.items()}
    counts = {name: len(parts) for name, parts in fields.items() if isinstance(parts, list)}
    if len({*counts.values()}) > 1:
        raise _invalid("", f"must have the same number of items under each name, not {counts}")
    count = max(counts.values(), default=1)
    columns = {name: parts if isinstance(parts, list) else [parts] * count for name, parts in fields.items()}
    columns["pixel_values"] = [_as_tiles(pixels, size) for pixels in columns["pixel_values"]]
    _check_count(sum(map(len, columns["pixel_values"])), "tiles", max_tiles)
    return [_item(**{name: parts[n] for name, parts in columns.items()}) for n in range(count)]


def _split(value: Any, field: str, most: int) -> list[np.ndarray] | np.ndarray:
    """Returns a list with each item's part, or the one tensor that any number of items share."""
    try:
        given = value if isinstance(value, dict) else {"batched": value}
        layout = msgspec.convert(given, _Layout, strict=False)
        match sorted(name for name, part in given.items() if part is not None):
            case ["shared"]:
                return np.asarray(as_numpy(layout.shared))
            case ["count", "shared"] if layout.count:
                _check_count(layout.count, "items", most)
                return [np.asarray(as_numpy(layout.shared))] * layout.count
            case ["batched"]:
                batch = np.asarray(as_numpy(layout.batched))
                _check_count(len(batch), "items", most)
                return [np.asarray(part) for part in batch]
            case ["flat", "slices"]:
                _check_count(len(layout.slices), "items", most)
                return _slice(np.asarray(as_numpy(layout.flat)), layout.slices, field)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError):
        pass
    raise _invalid(field, f"must be {_FORMS}")


def _slice(flat: np.ndarray, slices: Any, field: str) -> list[np.ndarray]:
    parts = []
    for given in as_numpy(slices):
        if isinstance(given, slice):
            given = given.start, given.stop, given.step
        given = given.tolist() if isinstance(given, np.ndarray) else given
        start, stop, *step = msgspec.convert(given, list[_Index | None], strict=False)
        start, stop = start or 0, len(flat) if stop is None else stop
        if not start < stop <= len(flat) or step not in ([], [None], [1]):
            raise _invalid(
                field, f"has {len(flat)} rows, so each slice must be [start, stop] with start < stop <= that"
            )
        parts.append(flat[start:stop])
    return parts


def _as_tiles(pixels: np.ndarray, size: int) -> np.ndarray:
    if pixels.dtype.kind != "f" or pixels.ndim > 4 or pixels.shape[-3:] != (3, size, size):
        raise _invalid(
            ".pixel_values",
            f"must give each item floats with shape [tiles, 3, {size}, {size}], not {_described(pixels)}",
        )
    return pixels.reshape(-1, 3, size, size)


def _item(
    pixel_values: np.ndarray,
    pixel_attention_mask: np.ndarray | None = None,
    rows: np.ndarray | None = None,
    cols: np.ndarray | None = None,
) -> Item:
    is_real = np.asarray(pixel_values.any(axis=(1, 2, 3)))  # The processor pads with tiles of zeros.
    with np.errstate(over="ignore"):
        tiles = list(pixel_values[is_real].astype(np.float32, order="C", copy=False))
    if not tiles:
        raise _invalid(".pixel_values", "must give each item a tile that is not all zeros, which is padding")
    if not all(np.abs(tile).max() <= MAX_LEVEL for tile in tiles):  # NaN fails this test too.
        raise _invalid(".pixel_values", f"must be finite, and normalized to within {MAX_LEVEL} of zero")
    if pixel_attention_mask is not None:
        _check_mask(pixel_attention_mask, is_real, pixel_values.shape[-1])
    return Item(tiles, None if rows is None or cols is None else _grids(rows, cols, len(tiles)))


def _check_mask(mask: np.ndarray, is_real: np.ndarray, size: int) -> None:
    shape = len(is_real), size, size
    if mask.dtype.kind not in "biuf" or mask.shape not in (shape, shape[1:]):
        raise _invalid(
            ".pixel_attention_mask",
            f"must give an item numbers of shape {list(shape)} or {list(shape[1:])}, not {_described(mask)}",
        )
    if not (np.broadcast_to(mask, shape)[is_real] == 1).all():
        raise _invalid(".pixel_attention_mask", "must be all ones on a tile that is not padding")


def _grids(rows: np.ndarray, cols: np.ndarray, tiles: int) -> list[Grid]:
    if {rows.dtype.kind, cols.dtype.kind} - {*"iu"} or not rows.size == cols.size <= tiles:
        raise _invalid(
            "",
            f"must have an integer in rows and in cols for each image, not {_described(rows)} and "
            f"{_described(cols)}",
        )
    grids = list(map(Grid, rows.ravel().tolist(), cols.ravel().tolist()))
    if any(min(grid) < 1 and any(grid) for grid in grids) or sum(grid.tiles for grid in grids) != tiles:
        raise _invalid(
            "",
            f"has an item of {tiles} tiles with rows and cols {excerpt(str([*map(list, grids)]))}: an image "
            "must have rows * cols + 1 tiles, and both are 0 if it has one",
        )
    return grids


def _check_count(count: int, things: str, most: int) -> None:
    if not count:
        raise _invalid("", f"has no {things}")
    if count > most:
        raise too_large(f"mm_inputs has {count} {things}, and the context holds at most {most} tiles")


def _described(tensor: np.ndarray) -> str:
    return f"{tensor.dtype.name} with shape {list(tensor.shape)}"


def _invalid(field: str, problem: str) -> RequestError:
    return invalid(f"mm_inputs{field} {problem}")
