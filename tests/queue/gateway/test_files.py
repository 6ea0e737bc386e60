"""The Files API through OpenAI's client, and a gateway whose storage is wrong."""

import hashlib
import random
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types import FileObject

from tailrace.storage.objects import storage_at
from tests.support.gateway import KEY_FLAGS, KEYS, GatewayProcess, Site, checked, error_of
from tests.support.redis import wait_until
from tests.support.storage import stored_names

MAX_BYTES, QUOTA = 6 * 2**20, 10 * 2**20
FORM = {"content-type": "multipart/form-data; boundary=b"}
PURPOSE = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE_START = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
END = b"\r\n--b--\r\n"


@pytest.fixture(scope="module")
def location(new_storage_location):
    return new_storage_location()


@pytest.fixture(scope="module")
def gateway(location):
    limits = f"--max-file-bytes={MAX_BYTES}", f"--storage-quota-bytes={QUOTA}"
    with Site() as site, GatewayProcess(site.url, *KEY_FLAGS, f"--storage={location}", *limits) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def nothing_is_left(gateway, location):
    yield
    with gateway.client() as client:
        for file in client.files.list():
            client.files.delete(file.id)
    wait_until(lambda: not stored_names(storage_at(location, "tailrace"), "files"))


def test_a_file_is_uploaded_shown_downloaded_and_deleted(client):
    data, name = random.Random(0).randbytes(5 * 2**20), "résumé 1; 数据.jsonl"
    file = checked(client.files.create(file=(name, data), purpose="batch"))
    assert set(file.to_dict()) == set(FileObject.model_fields)
    assert (file.bytes, file.filename, file.purpose) == (len(data), name, "batch")
    assert file.expires_at - file.created_at == 30 * 24 * 3600
    assert client.files.wait_for_processing(file.id) == file
    content = client.files.content(file.id)
    assert (content.content == data, content.response.headers["content-length"]) == (True, str(len(data)))
    assert checked(client.files.delete(file.id)).to_dict() == {
        "id": file.id,
        "object": "file",
        "deleted": True,
    }
    for action in client.files.retrieve, client.files.content, client.files.delete:
        with pytest.raises(openai.NotFoundError, match=file.id):
            action(file.id)


def test_a_list_is_paged_ordered_and_filtered(client):
    expiry = {"anchor": "created_at", "seconds": 3600}
    purposes = "batch", "user_data", "batch", "batch", "vision"
    made = [client.files.create(file=b"", purpose=purpose, expires_after=expiry) for purpose in purposes]
    assert {file.expires_at - file.created_at for file in made} == {3600}
    assert list(client.files.list(limit=2)) == made[::-1]
    assert list(client.files.list(limit=1, order="asc", purpose="batch")) == [made[0], made[2], made[3]]
    client.files.delete(made[2].id)
    page = client.files.list(after=made[2].id, limit=2)
    assert (page.data, page.has_more, page.last_id) == ([made[1], made[0]], False, made[0].id)
    for name, value in ("limit", 0), ("limit", 10_001), ("order", "up"), ("after", "../x"):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.files.list(**{name: value})
        assert refusal.value.param == name


def test_a_tenant_sees_only_its_own_files(gateway, client):
    file = client.files.create(file=b"mine", purpose="batch")
    with gateway.client("bob") as other, gateway.http(None) as stranger:
        assert list(other.files.list()) == []
        for action in other.files.retrieve, other.files.content, other.files.delete:
            with pytest.raises(openai.NotFoundError):
                action(file.id)
        assert stranger.get(f"/v1/files/{file.id}/content").status_code == 401
    assert client.files.content(file.id).content == b"mine"


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (FILE_START + b"x" + END, "purpose is required"),
        (PURPOSE + END[2:], "file is required"),
        (PURPOSE.replace(b"batch", b"batch_output") + FILE_START + END, "purpose is not valid"),
        (PURPOSE + FILE_START + b"cut short", "ends before"),
        (PURPOSE + FILE_START + b"\r\n" + FILE_START + END, "given twice"),
        (PURPOSE.replace(b"purpose", b"file") + END[2:], "file=@NAME"),
        (PURPOSE + PURPOSE.replace(b"purpose", b"colour") + FILE_START + END, "colour is not supported"),
        (PURPOSE.replace(b"batch", b"x" * 2**17) + FILE_START + END, "outside the field"),
        (b"no form", "not a valid form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_with_its_cause(http, body, problem):
    response = http.post("/v1/files", content=body, headers=FORM)
    assert (response.status_code, problem in response.text) == (400, True), response.text


@pytest.mark.parametrize("states_length", [True, False])
def test_the_size_limit_and_the_quota_hold_for_uploads_made_together(gateway, http, states_length):
    def upload(size, http=http):
        pieces = [FILE_START, bytes(size), b"\r\n" + PURPOSE + END[2:]]
        return http.post(
            "/v1/files", content=b"".join(pieces) if states_length else iter(pieces), headers=FORM
        )

    assert error_of(upload(MAX_BYTES + 1)) == (413, "body_too_large")
    with ThreadPoolExecutor(4) as threads:
        responses = list(threads.map(upload, [MAX_BYTES] * 4))
    responses.append(upload(MAX_BYTES))
    refusals = [error_of(response) for response in responses if not response.is_success]
    assert refusals == [(413, "storage_quota_exceeded")] * 4
    with gateway.http("bob") as other:
        other.delete(f"/v1/files/{upload(MAX_BYTES, other).json()['id']}").raise_for_status()


def test_an_upload_whose_client_leaves_is_deleted(gateway, location):
    head = f"POST /v1/files HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEYS['ada']}\r\n"
    head += f"Content-Type: {FORM['content-type']}\r\nContent-Length: {MAX_BYTES}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2]))) as connection:
        connection.sendall(head.encode() + FILE_START + bytes(MAX_BYTES - 1000))
        wait_until(lambda: stored_names(storage_at(location, "tailrace"), "files/items"))
    wait_until(lambda: not stored_names(storage_at(location, "tailrace"), "files"))


def test_a_large_file_passes_through_in_flat_memory_and_then_expires(storage_location):
    def peak_bytes():
        status = Path(f"/proc/{gateway.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    block, sent, received = random.Random(0).randbytes(2**20), hashlib.sha256(), hashlib.sha256()
    with Site() as site, GatewayProcess(site.url, f"--storage={storage_location}") as gateway:
        with gateway.http() as http:
            assert http.get("/v1/files").is_success
            before, pieces = peak_bytes(), [PURPOSE + FILE_START, *[block] * 300, END]
            path = "/v1/files/" + http.post("/v1/files", content=iter(pieces), headers=FORM).json()["id"]
            with http.stream("GET", f"{path}/content") as response:
                for piece in response.iter_bytes():
                    received.update(piece)
            for piece in pieces[1:-1]:
                sent.update(piece)
            assert (received.digest(), peak_bytes() - before < 150 * 2**20) == (sent.digest(), True)
            http.delete(path)
        flags = f"--storage={storage_location}", "--file-expiry-seconds=1"
        with GatewayProcess(site.url, *flags) as brief, brief.client() as client:
            file = client.files.create(file=b"x", purpose="batch")
            wait_until(lambda: not client.files.list().data)
            with pytest.raises(openai.NotFoundError):
                client.files.content(file.id)


def test_a_gateway_with_other_or_unusable_storage_refuses_only_these_routes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (tmp_path / "plain").touch()
    with Site() as site, GatewayProcess(site.url) as first, first.http() as http:
        assert http.get("/v1/files").is_success
        assert error_of(http.post("/v1/files", headers={"origin": "http://elsewhere"})) == (
            403,
            "unknown_origin",
        )
        [folder] = tmp_path.glob(f"tailrace/redis-127.0.0.1-{site.port}/tailrace")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        for name, code in ("other", "storage_mismatch"), ("plain/folder", "storage_unavailable"):
            with GatewayProcess(site.url, f"--storage={tmp_path / name}") as stray, stray.http() as calls:
                for path in "/v1/files", "/v1/batches":
                    assert error_of(response := calls.get(path)) == (503, code)
                    assert str(tmp_path) not in response.text
                assert [calls.get(path).status_code for path in ("/v1/models", "/readyz")] == [200, 200]
                assert str(tmp_path / name) in stray.logged(code)[0]["cause"]
        assert http.get("/v1/files").is_success
