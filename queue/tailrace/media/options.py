"""The options for image URLs, which `tailrace gateway` and `tailrace batch` share."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from tailrace.wire.errors import check_option
from tailrace.wire.requests import DEFAULT_LIMITS


@Parameter(name="*", group="Image URLs")
@dataclass(frozen=True, kw_only=True)
class MediaOptions:
    allowed_media_domains: Annotated[tuple[str, ...], Parameter(negative=(), consume_multiple=True)] = ()
    """The hosts from which image URLs are fetched, each as HOST, HOST:PORT or *.DOMAIN. Unset is none."""

    max_media_bytes: int = 10 * 2**20
    """The most that the fetched images of one call or row may take together."""

    media_fetch_seconds: float = 10.0
    """How long all the fetches of one call or row may take together."""

    def __post_init__(self) -> None:
        # The images go into a request's entry as base64.
        check_option("max_media_bytes", self.max_media_bytes, 1, DEFAULT_LIMITS.max_entry_bytes // 4 * 3)
        check_option("media_fetch_seconds", self.media_fetch_seconds, 0.01, 3600)


DEFAULT_MEDIA_OPTIONS = MediaOptions()
