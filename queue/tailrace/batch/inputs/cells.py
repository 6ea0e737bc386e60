"""A table's column names, and its cells as text."""

import base64
import datetime
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import count
from typing import Any

from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError


def loose_name(name: str) -> str:
    """Case, spaces, `_` and `-` do not matter in a column's name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def find_column(wanted: str, names: Sequence[str]) -> str | None:
    """The column of exactly that name, or else the only one with a name like it."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if loose_name(name) == loose_name(wanted)]
    if len(found) > 1:
        raise TailraceError(f"it has the column '{excerpt(wanted)}' twice: rename one")
    return found[0] if found else None


def unused_name(name: str, taken: set[str], numbers: Iterator[int] | None = None) -> str:
    """Adds the name to `taken`, which is case-folded, since SQL engines and Spark ignore case."""
    unused, numbers = name, numbers or count(2)
    while unused.casefold() in taken:
        unused = f"{name}_{next(numbers)}"
    taken.add(unused.casefold())
    return unused


def distinct_names(names: Sequence[str]) -> list[str]:
    """A column keeps its name, unless it has none or an earlier column has the same."""
    taken = {name.casefold() for name in names}
    untried: dict[str, Iterator[int]] = defaultdict(lambda: count(2))  # the numbers to put after each name
    distinct: dict[str, None] = {}
    for place, name in enumerate(names, 1):
        if not name or name in distinct:
            stem = name or f"column_{place}"
            name = unused_name(stem, taken, untried[stem.casefold()])
        distinct[name] = None
    return list(distinct)


def as_text(cell: Any) -> str:
    """Null and NaN are empty, dates are ISO 8601, and booleans, lists and objects are JSON."""
    if isinstance(cell, str):
        return cell
    if cell is None or (isinstance(cell, float) and cell != cell):
        return ""
    if isinstance(cell, bool | list | tuple | dict):
        return as_json(cell)
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeError:
            return base64.b64encode(cell).decode()
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ")
    return format(cell, "f") if isinstance(cell, Decimal) else str(cell)


def as_json(cell: Any, indent: int | None = None) -> str:
    return json.dumps(_plain(cell), ensure_ascii=False, indent=indent)


def _plain(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {as_text(key): _plain(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, str | int | float):
        return cell if cell == cell else None
    # The null of a template is an object whose text is empty.
    return as_text(cell) or None
