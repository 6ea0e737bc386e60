"""One image's download.

It uses a bare transport and not a client, so no proxy, netrc, cookie or connection is ever shared between
callers, and no redirect is followed or body inflated except by the code here.
"""

import base64
import re
import ssl
import zlib
from collections.abc import Callable
from contextlib import aclosing

import httpx2

from tailrace.api.errors import FieldError
from tailrace.media.hosts import AllowedHosts, address_of
from tailrace.safe_text import excerpt

_MAX_REDIRECTS = 5
_PASSING_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATED_AT_ONCE = 2**16
# Only an image is passed on. A stored response would otherwise show its caller any page of a listed host.
_IMAGE_START = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)|(?P<bmp>BM.{14}\0\0)",
    re.DOTALL,
)
_HEADERS = {
    "accept": ", ".join(f"image/{kind}" for kind in _IMAGE_START.groupindex) + ", */*;q=0.1",
    "accept-encoding": "identity",
    "user-agent": "tailrace",
}


class Downloader:
    def __init__(self, hosts: AllowedHosts) -> None:
        self._hosts, self._tls = hosts, ssl.create_default_context()

    async def data_url(self, url: httpx2.URL, field: str, reserve: Callable[[int], None]) -> str:
        """`reserve` is told each size that the image is known to reach, and raises past a limit."""
        host, _ = address_of(url)
        # An error of the library may quote what the host has sent, so none is passed on.
        try:
            async with httpx2.AsyncHTTPTransport(verify=self._tls) as transport:
                data = await self._follow(transport, url, reserve)
            if not (start := _IMAGE_START.match(data)):
                raise _FailedError("sent something other than a JPEG, PNG, WebP, GIF or BMP image")
            return f"data:image/{start.lastgroup};base64,{base64.b64encode(data).decode()}"
        except _FailedError as error:
            failure = error
        except (httpx2.TransportError, OSError) as error:
            failure = _failure_of(error)
        problem = f"was not fetched, because {host} {failure}"
        if failure.may_pass:
            raise FieldError(field, f"{problem}: try again later", "media_unavailable")
        raise FieldError(field, f"{problem}: give another URL, or the image itself")

    async def _follow(
        self, transport: httpx2.AsyncHTTPTransport, url: httpx2.URL, reserve: Callable[[int], None]
    ) -> bytearray:
        for _ in range(_MAX_REDIRECTS + 1):
            request = httpx2.Request("GET", url, headers=_HEADERS)
            if url.userinfo:
                request = next(httpx2.BasicAuth(url.username, url.password).auth_flow(request))
            async with aclosing(await transport.handle_async_request(request)) as response:
                if (status := response.status_code) == 200:
                    return await _read(response, reserve)
                if not response.has_redirect_location:
                    raise _FailedError(f"answered {status}", may_pass=status in _PASSING_STATUSES)
                url = self._redirected(url, response.headers["location"])
        raise _FailedError(f"redirected it more than {_MAX_REDIRECTS} times")

    def _redirected(self, url: httpx2.URL, location: str) -> httpx2.URL:
        try:
            host, port = address_of(target := url.join(location))
        except (httpx2.InvalidURL, ValueError):
            raise _FailedError("redirected it to no valid http or https URL") from None
        if host != address_of(url)[0]:
            raise _FailedError(f"redirected it to another host, {excerpt(host, 255)}")
        if not self._hosts.allows(host, port):
            raise _FailedError(f"redirected it to port {port}, which --allowed-media-domains does not list")
        if (url.scheme, target.scheme) == ("https", "http"):
            raise _FailedError("redirected it from https to http")
        return target


class _FailedError(Exception):
    """The message says what the host did."""

    def __init__(self, message: str, may_pass: bool = False) -> None:
        super().__init__(message)
        self.may_pass = may_pass


def _failure_of(error: BaseException) -> _FailedError:
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _FailedError("has a TLS certificate that cannot be verified")
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, httpx2.ConnectError):
        return _FailedError("cannot be reached", may_pass=True)
    return _FailedError("gave no complete answer in HTTP", may_pass=True)


async def _read(response: httpx2.Response, reserve: Callable[[int], None]) -> bytearray:
    """A bucket sends an object as it was stored, which may be compressed whatever was asked for.

    Uploads also leave encodings that mean nothing, such as `utf-8` or `aws-chunked`, which browsers ignore.
    """
    is_compressed = re.search("gzip|deflate", response.headers.get("content-encoding", ""), re.IGNORECASE)
    if (announced := response.headers.get("content-length", "")).isdecimal():
        reserve(int(announced))
    data = bytearray()
    async for piece in response.aiter_raw():
        reserve(len(data) + len(piece))
        data += piece
    return _inflate(data, reserve) if is_compressed else data


def _inflate(compressed: bytearray, reserve: Callable[[int], None]) -> bytearray:
    inflater, data = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray()
    try:
        for start in range(0, len(compressed), _INFLATED_AT_ONCE):
            rest = bytes(compressed[start : start + _INFLATED_AT_ONCE])
            while not inflater.eof and (piece := inflater.decompress(rest, _INFLATED_AT_ONCE)):
                reserve(len(data) + len(piece))
                data += piece
                rest = inflater.unconsumed_tail
    except zlib.error:
        pass
    if not inflater.eof:
        raise _FailedError("sent compressed data that is damaged")
    return data
