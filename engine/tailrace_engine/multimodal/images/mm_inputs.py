"""Validates `mm_inputs`, the tensors of a producer that ran the image processor itself."""

from typing import Annotated, Any

import msgspec
import numpy as np

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.tensors import as_numpy
from tailrace_engine.frontend.errors import invalid, too_large

MAX_LEVEL = 256  # No processor gives larger values, and far larger ones would overflow in the encoder.
# A processor returns these beside the pixels, and the prompt already says all that they do.
TEXT_NAMES = "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "video_metadata"

_Index = Annotated[int, msgspec.Meta(ge=0)]
_FORMS = (
    'a tensor, {"batched": tensor}, {"flat": tensor, "slices": [[start, stop], ...]} or {"shared": tensor}'
)


class _Layout(msgspec.Struct, forbid_unknown_fields=True):
    batched: Any = None
    flat: Any = None
    slices: Any = None
    shared: Any = None
    count: Annotated[int, msgspec.Meta(ge=1)] | None = None


def given_inputs(inputs: dict[str, Any], names: tuple[str, ...], ignored: tuple[str, ...]) -> dict[str, Any]:
    inputs = {name: value for name, value in inputs.items() if value is not None and name not in ignored}
    if unknown := [name for name in inputs if name not in names]:
        raise invalid_input("", f"may hold {', '.join(names)}, not '{excerpt(str(unknown[0]))}'")
    return inputs


def read_rows(inputs: dict[str, Any], name: str, kinds: str, shape: tuple[int, ...], most: int) -> np.ndarray:
    """`[rows, *shape]` of one of NumPy's `kinds` of type, which is all of a value's items end to end."""
    value = inputs[name] if isinstance(inputs[name], dict) else {"shared": inputs[name]}
    items = split_items(value, f".{name}", most)
    items = items if isinstance(items, list) else [items]
    for item in items:
        if item.dtype.kind not in kinds or item.shape[max(0, item.ndim - len(shape)) :] != shape:
            expected = ", ".join(map(str, ("n", *shape)))
            numbers = "numbers" if {*"if"} <= {*kinds} else "floats" if "f" in kinds else "integers"
            raise invalid_input(
                f".{name}", f"must be {numbers} with shape [{expected}], not {described(item)}"
            )
    items = [item.reshape(-1, *shape) for item in items]
    check_count(sum(map(len, items)), f"rows of {name}", most, "rows")
    return np.concatenate(items) if len(items) > 1 else items[0]


def as_pixels(values: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        pixels = values.astype(np.float32, order="C", copy=False)
    if not -MAX_LEVEL <= pixels.min() <= pixels.max() <= MAX_LEVEL:  # NaN fails this test too.
        raise invalid_input(f".{name}", f"must be finite, and normalized to within {MAX_LEVEL} of zero")
    return pixels


def split_items(value: Any, field: str, most: int) -> list[np.ndarray] | np.ndarray:
    """Returns a list with each item's part, or the one tensor that any number of items share."""
    try:
        given = value if isinstance(value, dict) else {"batched": value}
        layout = msgspec.convert(given, _Layout, strict=False)
        match sorted(name for name, part in given.items() if part is not None):
            case ["shared"]:
                return np.asarray(as_numpy(layout.shared))
            case ["count", "shared"] if layout.count:
                check_count(layout.count, "items", most)
                return [np.asarray(as_numpy(layout.shared))] * layout.count
            case ["batched"]:
                batch = np.asarray(as_numpy(layout.batched))
                check_count(len(batch), "items", most)
                return [np.asarray(part) for part in batch]
            case ["flat", "slices"]:
                check_count(len(layout.slices), "items", most)
                return _slice(np.asarray(as_numpy(layout.flat)), layout.slices, field)
    except (TypeError, ValueError, OverflowError, msgspec.ValidationError):
        pass
    raise invalid_input(field, f"must be {_FORMS}")


def _slice(flat: np.ndarray, slices: Any, field: str) -> list[np.ndarray]:
    parts = []
    for given in as_numpy(slices):
        if isinstance(given, slice):
            given = given.start, given.stop, given.step
        given = given.tolist() if isinstance(given, np.ndarray) else given
        start, stop, *step = msgspec.convert(given, list[_Index | None], strict=False)
        start, stop = start or 0, len(flat) if stop is None else stop
        if not start < stop <= len(flat) or step not in ([], [None], [1]):
            raise invalid_input(
                field, f"has {len(flat)} rows, so each slice must be [start, stop] with start < stop <= that"
            )
        parts.append(flat[start:stop])
    return parts


def check_count(count: int, things: str, most: int, unit: str = "tiles") -> None:
    if not count:
        raise invalid_input("", f"has no {things}")
    if count > most:
        raise too_large(f"mm_inputs has {count} {things}, and a request holds at most {most} {unit}")


def described(tensor: np.ndarray) -> str:
    return f"{tensor.dtype.name} with shape {list(tensor.shape)}"


def invalid_input(field: str, problem: str) -> RequestError:
    return invalid(f"mm_inputs{field} {problem}")
