"""Fetches from real servers. 127.0.0.1 is listed, and 127.0.0.2 only where a test says so."""

import asyncio
import base64
import gzip
import socket
import ssl
import subprocess
import tracemalloc
import zlib

import pytest

from tailrace.api.errors import FieldError, can_retry
from tailrace.api.image_urls import ImageUrl
from tailrace.media.fetcher import MediaFetcher
from tailrace.media.options import MediaOptions
from tailrace.redis_io.retry import end_tasks
from tests.support.image_host import PNG_START, ImageHost
from tests.support.images import file_of, noise
from tests.support.redis import eventually

PNG = PNG_START + bytes(range(256)) * 1000


@pytest.fixture
def host():
    with ImageHost() as host:
        yield host


@pytest.fixture
def other():
    with ImageHost("127.0.0.2") as host:
        yield host


def fetcher_of(*hosts, **options):
    options = {"media_fetch_seconds": 120} | options
    return MediaFetcher(MediaOptions(allowed_media_domains=hosts or ("127.0.0.1",), **options))


async def fetch(fetcher, *urls, tenant=None):
    urls = list(urls)
    await fetcher.fetch(fetcher.check([ImageUrl(f"image[{n}]", urls, n) for n in range(len(urls))]), tenant)
    return urls


async def refusal(fetcher, *urls):
    with pytest.raises(FieldError) as raised:
        await fetch(fetcher, *urls)
    assert "secret" not in raised.value.message
    return raised.value


def as_data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


async def test_every_format_arrives_whole_and_a_repeated_url_is_fetched_once(host):
    files = {kind: file_of(noise(0), kind) for kind in ("jpeg", "png", "webp", "gif", "bmp")}
    urls = [host.serve(data, content_type="text/plain") for data in files.values()]
    expected = [as_data_url(data, kind) for kind, data in files.items()]
    assert await fetch(fetcher_of(), *urls, *urls) == expected * 2
    assert len(host.calls) == len(files)


async def test_nothing_is_fetched_unless_every_url_is_listed(host, other):
    for fetcher, field in (fetcher_of(), "image[1]"), (MediaFetcher(), "image[0]"):
        error = await refusal(fetcher, host.serve(), other.serve())
        assert (error.field, can_retry(error)) == (field, False)
        assert "--allowed-media-domains" in error.message
    assert (await refusal(fetcher_of(), *[host.serve()] * 1025)).code == "too_large"
    assert host.num_connections == other.num_connections == 0


async def test_a_redirect_is_followed_only_within_its_host_and_listed_ports(host, other):
    host.serve(PNG, path="/new")
    assert await fetch(fetcher_of(), host.serve(status=302, location="new")) == [as_data_url(PNG)]
    with ImageHost() as neighbour:
        fetcher = fetcher_of(f"127.0.0.1:{host.server_port}", "127.0.0.2")
        for location, words in {
            other.serve(): "another host, 127.0.0.2",
            other.serve().removeprefix("http:"): "another host",
            neighbour.serve(): f"port {neighbour.server_port}",
            "file:///image.png": "no valid http",
            "http://[": "no valid http",
            host.serve(status=301, path="/loop", location="/loop"): "more than 5 times",
        }.items():
            error = await refusal(fetcher, host.serve(status=307, location=location))
            assert words in error.message
            assert not can_retry(error)
    assert other.num_connections == neighbour.num_connections == 0


async def test_no_proxy_netrc_cookie_or_earlier_password_is_used(host, other, monkeypatch, tmp_path):
    (netrc := tmp_path / ".netrc").write_text("machine 127.0.0.1 login operator password secret")
    for name in "http_proxy", "HTTP_PROXY", "ALL_PROXY":
        monkeypatch.setenv(name, other.origin)
    for name, value in {"no_proxy": "", "NO_PROXY": "", "NETRC": netrc, "HOME": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    fetcher, url = fetcher_of(), host.serve(set_cookie="session=ada")
    await fetch(fetcher, url.replace("//", "//ada:a%40b@"), tenant="ada")
    await fetch(fetcher, url, tenant="bob")
    (_, first), (_, second) = host.calls
    assert first["authorization"] == "Basic " + base64.b64encode(b"ada:a@b").decode()
    assert second.keys() == {"host", "accept", "accept-encoding", "user-agent"}
    assert other.num_connections == 0


@pytest.mark.parametrize(
    ("reply", "words", "may_retry"),
    [
        ({"status": 404}, "127.0.0.1 answered 404", False),
        ({"status": 503}, "answered 503", True),
        ({"body": b"<html>secret"}, "other than a JPEG", False),
        ({"content_length": 99}, "no complete answer", True),
        ({"content_length": "secret"}, "no complete answer", True),
        ({"content_encoding": "br", "body": b"\x0b\x03"}, "other than a JPEG", False),
        ({"content_encoding": "gzip"}, "damaged", False),
        ({"content_encoding": "gzip", "body": gzip.compress(PNG)[:-9]}, "damaged", False),
    ],
)
async def test_a_failure_names_its_field_and_cause_and_ends_the_other_fetches(host, reply, words, may_retry):
    error = await refusal(fetcher_of(), host.serve(hold=True), host.serve(**reply))
    assert (error.field, can_retry(error)) == ("image[1]", may_retry)
    assert words in error.message
    await eventually(lambda: not host.num_held)


async def test_a_host_that_takes_no_connection_may_be_tried_again():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = await refusal(fetcher_of(), f"http://127.0.0.1:{closed.getsockname()[1]}/")
    assert "cannot be reached" in error.message
    assert can_retry(error)


async def test_the_size_limit_is_for_the_whole_call_however_the_bytes_come(host):
    fetcher = fetcher_of(max_media_bytes=2 * len(PNG))
    ways = [
        host.serve(PNG),
        host.serve(PNG, content_length=None),
        host.serve(PNG, content_encoding="aws-chunked"),
        host.serve(gzip.compress(PNG), content_encoding="gzip"),
        host.serve(gzip.compress(PNG), content_encoding="GZIP, aws-chunked"),
        host.serve(zlib.compress(PNG), content_encoding="deflate"),
    ]
    for url in ways:
        assert await fetch(fetcher, url, host.serve(PNG)) == [as_data_url(PNG)] * 2
        for more in [host.serve(PNG + b"1")], [url, url]:
            error = await refusal(fetcher, url, *more)
            assert (error.code, can_retry(error)) == ("too_large", False)
            assert "--max-media-bytes" in error.message
    assert (await refusal(fetcher, host.serve(hold=True, content_length=2**40))).code == "too_large"

    bomb = host.serve(gzip.compress(PNG_START + bytes(2**25)), content_encoding="gzip")
    tracemalloc.start()
    try:
        assert (await refusal(fetcher, bomb)).code == "too_large"
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


async def test_a_drip_ends_at_the_time_limit(host):
    error = await refusal(fetcher_of(media_fetch_seconds=0.2), host.serve(hold=True))
    assert "0.2 s of --media-fetch-seconds" in error.message
    assert can_retry(error)
    await eventually(lambda: not host.num_held)


async def test_fetches_are_bounded_and_delay_no_other_host_or_tenant(host, other):
    fetcher, slow = fetcher_of("127.0.0.1", "127.0.0.2"), [host.serve(hold=True) for _ in range(9)]
    calls = []
    try:
        for count, num_held in (1, 8), (8, 64):
            calls += [asyncio.create_task(fetch(fetcher, *slow, tenant="ada")) for _ in range(count)]
            await eventually(lambda num_held=num_held: host.num_held >= num_held)
            await fetch(fetcher, other.serve(), tenant="ada")
            await fetch(fetcher, host.serve(), tenant="bob")
            assert host.num_held == num_held
    finally:
        await end_tasks(*calls)
    await eventually(lambda: not host.num_held)


async def test_https_needs_a_trusted_certificate_and_is_not_left_for_http(host, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    files = "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with ImageHost(tls=tls) as secure:
        error = await refusal(fetcher_of(), secure.serve())
        assert "certificate" in error.message
        assert not can_retry(error)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await fetch(fetcher := fetcher_of(), secure.serve(PNG)) == [as_data_url(PNG)]
        assert (
            "https to http"
            in (await refusal(fetcher, secure.serve(status=302, location=host.serve()))).message
        )
    assert host.num_connections == 0
