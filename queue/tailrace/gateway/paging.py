"""OpenAI's lists, which are read a page at a time with `after` and `limit`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated

import msgspec

from tailrace.api.call import Json
from tailrace.api.errors import FieldError
from tailrace.api.fields import convert
from tailrace.safe_text import excerpt
from tailrace.storage.collection import Collection
from tailrace.storage.objects import off_loop

_READ_AT_ONCE = 8


async def list_page(
    collection: Collection,
    tenant: str | None,
    query: Mapping[str, str],
    show: Callable[[str], Json | None],
    *,
    default_limit: int,
    max_limit: int,
) -> Json:
    """`show` reads an item, or gives None to leave it out. `after` may name an item that has been deleted."""
    limits = Annotated[int, msgspec.Meta(ge=1, le=max_limit)]
    limit = convert("limit", query.get("limit") or default_limit, limits, strict=False)
    if (order := query.get("order") or "desc") not in ("asc", "desc"):
        raise FieldError("order", f"must be asc or desc, not '{excerpt(order)}'")
    if (after := query.get("after")) and not collection.is_id(after):
        raise FieldError("after", f"must be the id of an item of this list, not '{excerpt(after)}'")
    ids = await off_loop(collection.ids, tenant)
    if order == "asc":
        ids = [id for id in ids if not after or id > after]
    else:
        ids = [id for id in reversed(ids) if not after or id < after]
    items: list[Json] = []
    for start in range(0, len(ids), _READ_AT_ONCE):
        found = await asyncio.gather(*(off_loop(show, id) for id in ids[start : start + _READ_AT_ONCE]))
        items += filter(None, found)
        if len(items) > limit:
            break
    page = items[:limit]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    has_more = len(items) > limit
    return {"object": "list", "data": page, "first_id": first_id, "last_id": last_id, "has_more": has_more}
