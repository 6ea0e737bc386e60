"""Which URLs pass the list. Nothing here connects."""

import pytest

from tailrace.api.errors import FieldError
from tailrace.media.hosts import AllowedHosts
from tailrace.wire.errors import TailraceError

HOSTS = AllowedHosts(["Img.Example, one.example:443", "*.cdn.example", "bücher.example [::1]:81 127.0.0.1"])


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("HTTPS://IMG.example:8443/a b?c#d", "img.example"),
        ("https://one.example/a", "one.example"),
        ("http://one.example:443/a", "one.example"),
        ("https://other.example:password@img.example/a", "img.example"),
        ("https://a.b.cdn.example/a", "a.b.cdn.example"),
        ("https://BÜCHER.example/a", "xn--bcher-kva.example"),
        ("https://xn--bcher-kva.example/a", "xn--bcher-kva.example"),
        ("http://[0:0::1]:81/a", "0:0::1"),
    ],
)
def test_a_listed_host_may_be_spelled_in_any_way_that_reaches_it(url, host):
    assert HOSTS.parse(url, "field").raw_host.decode() == host


@pytest.mark.parametrize(
    "url",
    [
        "https://img.example.other.example/secret",
        "https://www.img.example/secret",
        "https://img.example./secret",
        "https://img.example@other.example/secret",
        "https://img.example:secret@other.example/",
        "https://img.example\\@other.example/secret",
        "https://other.example\\.cdn.example/secret",
        "https://other.example%2f.cdn.example/secret",
        "https://other.example#@img.example/secret",
        "https://other.example?@img.example/secret",
        "https://img.example\n.other.example/secret",
        "https://\u0131mg.example/secret",
        "https://cdn.example/secret",
        "https://acdn.example/secret",
        "http://one.example/secret",
        "https://img.example:65979/secret",
        "https://img.example:0/secret",
        "https:///img.example/secret",
        "ftp://img.example:80/secret",
        "http://[::1]:82/secret",
        "http://127.1/secret",
        "http://127.0.0.01/secret",
    ],
)
def test_any_other_url_is_refused_without_being_quoted(url):
    with pytest.raises(FieldError, match=r"field is (not a valid|a URL at .* does not list)") as refusal:
        HOSTS.parse(url, "field")
    assert "secret" not in refusal.value.message


@pytest.mark.parametrize(
    "entry", ["*", "*.", "https://a.example", "a.example/b", "a@b", "a:0", "::1", "*.0.1"]
)
def test_an_entry_that_is_no_host_is_refused(entry):
    with pytest.raises(TailraceError, match="--allowed-media-domains takes hosts"):
        AllowedHosts([entry])
