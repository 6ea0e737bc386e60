"""What a LoRA adapter's name stands for."""

from collections.abc import Iterable

import msgspec

from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError

_MAX_NAMES_SHOWN = 50


class AdapterRecord(msgspec.Struct, frozen=True, kw_only=True):
    v: int = 1
    name: str
    source: str  # an absolute folder, or a hub name, `@` and a commit
    digest: str  # of the adapter's files; a worker refuses any others that it finds at `source`


def unknown_adapter(name: object, known: Iterable[str]) -> RequestError:
    names = sorted(known)
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        shown += f" and {len(names) - _MAX_NAMES_SHOWN} more"
    advice = f"use one of {shown}" if names else "none is loaded"
    return RequestError("invalid_request", f"lora '{excerpt(str(name))}' is not an adapter's name: {advice}")
