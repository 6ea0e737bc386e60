import re
import socket
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import pytest

from tailrace import AsyncClient, RedisAccessError, RequestGoneError, TailraceError
from tailrace.redis_io.connection import REDIS_ERRORS, SLICE_BYTES, connect, is_transient, with_sliced_writes
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.private_redis import PrivateRedis
from tailrace.redis_io.url import parse_url, redact
from tests.support.redis import RedisServer, SentinelServer, tls_setup, wait_until
from tests.support.scripted_output import KEYS, entries_of, tokens_in, write


async def waiting_after_a_submit(url):
    async with AsyncClient(url) as client:
        await client.submit("Hi")
        return (await client.status()).waiting


@pytest.mark.parametrize("options", ["protocol=3", "protocol=3&legacy_responses=false&decode_responses=true"])
async def test_a_url_cannot_change_the_shape_of_replies(redis_url, options):
    async with aclosing(connect(f"{redis_url}?{options}")) as redis:
        await redis.xadd("s", {"a": "b"}, id="1-1")
        await redis.xgroup_create("s", "g", "0")
        assert await redis.xreadgroup("g", "c", {"s": ">"}) == [[b"s", [(b"1-1", {b"a": b"b"})]]]


async def test_the_rest_of_a_large_command_never_goes_to_a_new_connection():
    class ClosedAfterOneWrite:
        is_connected, writes = True, 0

        async def send_packed_command(self, command, check_health):
            self.is_connected, self.writes = False, self.writes + 1

    connection = with_sliced_writes(ClosedAfterOneWrite)()
    with pytest.raises(REDIS_ERRORS, match="middle of a command") as caught:
        await connection.send_packed_command([bytes(SLICE_BYTES + 1)])
    assert (connection.writes, is_transient(caught.value)) == (1, True)


def test_sentinel_and_cluster_urls_take_several_hosts():
    address = parse_url("rediss+sentinel://me:p%40ss@a,[::1]:7/main/2?sentinel_password=other")
    assert (address.hosts, address.service) == ([("a", 26379), ("::1", 7)], "main")
    assert address.server == {"username": "me", "password": "p@ss", "db": 2}
    assert (address.tls, address.sentinel) == ({"ssl": True}, {"password": "other"})
    assert parse_url("redis+cluster://a,b:7").hosts == [("a", 6379), ("b", 7)]


def test_an_option_overrides_whatever_comes_before_it_in_the_url():
    address = parse_url("rediss://:old@host/1?ssl_cert_reqs=none&password=new&db=2&ssl_cert_reqs=required")
    assert address.server == {"password": "new", "db": 2}
    assert address.tls == {"ssl": True, "ssl_cert_reqs": "required"}


@pytest.mark.parametrize(("value", "checks"), [("False", False), ("0", False), ("true", True), ("f", True)])
def test_only_a_plain_no_turns_off_the_check_of_the_host_name(value, checks):
    assert parse_url(f"rediss://host?ssl_check_hostname={value}").tls["ssl_check_hostname"] is checks


def test_an_ignored_option_may_have_any_value():
    assert parse_url("redis://host?socket_timeout=None&retry_on_error=Mine&max_connections=").server == {}


def test_a_password_may_hold_brackets_and_a_plus():
    assert parse_url("redis://:a[b]+c:%25@host/3").server == {"password": "a[b]+c:%", "db": 3}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("me:hunter2@host", "must start with"),
        ("http://me:hunter2@host", "must start with"),
        ("redis://me:hunter2", "HOST:PORT"),
        ("redis://:hunter2@host:99999", "HOST:PORT"),
        ("redis://:hunter2/x@host", "percent-encode"),
        ("redis://:hunter2#x@host", "percent-encode"),
        ("redis://:12?hunter2=x@host", "percent-encode"),
        ("redis://host/zero?password=hunter2", "database"),
        ("redis://host?pasword=a@hunter2", "unknown option 'pasword'"),
        ("redis://:hunter2@host?ssl_ca_certs=ca.pem", "rediss"),
        ("redis://:hunter2@a,b", "several hosts"),
        ("redis+sentinel://:hunter2@host", "name the master"),
        ("unix://:hunter2@relative", "absolute path"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(url, cause):
    with pytest.raises(TailraceError, match=cause) as caught:
        parse_url(url)
    assert "hunter2" not in str(caught.value)


def test_redacting_keeps_the_address():
    assert redact("rediss://me:secret@a:1,[::1]:2/0?password=secret") == "rediss://***@a:1,[::1]:2/0"


@pytest.mark.parametrize("name", ["", "a}b", "a b", "x" * 129])
def test_a_queue_name_cannot_break_its_keys(name):
    with pytest.raises(TailraceError, match="queue name"):
        QueueKeys(queue=name)


@pytest.mark.parametrize("form", ["redis://{}", "redis+cluster://{}", "redis+sentinel://{}/main"])
async def test_a_redis_that_never_answered_is_reported_without_waiting_for_it(form):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = form.format(f":hunter2@127.0.0.1:{not_listening.getsockname()[1]}")
        async with AsyncClient(url, reconnect_seconds=10**6) as client:
            with pytest.raises(RedisAccessError, match="cannot reach") as caught:
                await client.submit("Hi")
    assert "hunter2" not in str(caught.value)


async def test_a_unix_socket_works(tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"
    with RedisServer(f"unixsocket {path}"):
        assert await waiting_after_a_submit(f"unix://{path}?db=1") == 1


async def test_tls_verifies_the_server_and_presents_a_client_certificate(tmp_path):
    config, url, certificate = tls_setup(tmp_path)
    with RedisServer(*config):
        assert await waiting_after_a_submit(f"{url}&ssl_ca_certs={certificate}") == 1
        with pytest.raises(RedisAccessError, match="certificate verify failed"):
            await waiting_after_a_submit(url)
        with pytest.raises(TailraceError, match=r"ssl_ca_certs.*missing\.pem"):
            await waiting_after_a_submit(f"{url}&ssl_ca_certs={tmp_path}/missing.pem")


@pytest.mark.usefixtures("patient_last_look")
async def test_the_documented_acl_is_enough_for_a_producer_and_keeps_it_to_its_queue():
    manual = (Path(__file__).parents[3] / "docs" / "security.md").read_text()
    rules = re.search(r"ACL SETUSER (producer [^`]*)", manual)[1].split()
    with RedisServer() as server:
        server.call("ACL", "SETUSER", *rules)
        url = server.url.replace("//", "//producer:PASSWORD@")
        async with AsyncClient(url, max_queue_length=9) as client, aclosing(connect(server.url)) as admin:
            await client.cancel(await client.submit("Hi"))
            await admin.xgroup_create(KEYS.requests, "workers", "$")
            with pytest.raises(RequestGoneError):
                await client.result("unknown")
            with pytest.raises(TimeoutError, match="no live worker"):
                await client.generate("Hi", timeout=0)
            await write(admin, "r", *entries_of([1]))
            assert tokens_in([await client.result("r")]) == [1]
            assert await admin.acl_log() == []
        async with AsyncClient(url, queue="other") as client:
            with pytest.raises(RedisAccessError, match="ACL"):
                await client.submit("Hi")
        with pytest.raises(RedisAccessError, match="refused access"):
            await waiting_after_a_submit(url.replace("PASSWORD", "wrong"))


async def test_a_sentinel_and_its_master_may_have_different_passwords():
    with RedisServer("requirepass one") as master:
        watch = f"sentinel monitor main 127.0.0.1 {master.port} 1", "sentinel auth-pass main one"
        with SentinelServer(*watch, "requirepass two") as sentinel:
            url = f"redis+sentinel://:one@127.0.0.1:{sentinel.port}/main?sentinel_password=two"
            assert await waiting_after_a_submit(url) == 1


async def test_a_private_redis_needs_its_password():
    with PrivateRedis() as server:
        assert await waiting_after_a_submit(server.url) == 1
        with pytest.raises(RedisAccessError, match="refused access"):
            await waiting_after_a_submit(f"redis://127.0.0.1:{server.port}")


def test_a_private_redis_dies_with_its_parent_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    program = (
        "from tailrace.redis_io.private_redis import *; s = PrivateRedis().start(); print(s.port); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        port = int(parent.stdout.readline())

        def is_listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        assert is_listening()
        parent.kill()
    wait_until(lambda: not list(tmp_path.iterdir()) and not is_listening())


def test_a_private_redis_that_cannot_start_says_why():
    with pytest.raises(TailraceError, match="not on PATH"):
        PrivateRedis(executable="no-such-server")
    with pytest.raises(TailraceError, match="no-such-option"):
        PrivateRedis(["no-such-option 1"]).start()
