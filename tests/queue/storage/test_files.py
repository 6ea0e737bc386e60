import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.storage.collection import GRACE_SECONDS, Hold
from tailrace.storage.files import PART_BYTES, WRITER_SECONDS, Files, FileWriter
from tailrace.wire.errors import RequestError
from tests.support.storage import stored_names


@pytest.fixture
def files(storage):
    return Files(storage)


def write(files, data, tenant="ada", quota=None, seconds=3600):
    writer = FileWriter(files, tenant, files.new_id(), quota)
    writer.write(data)
    return writer.commit("name", "batch", seconds)


@pytest.mark.parametrize("size", [0, 1, PART_BYTES, PART_BYTES + 1])
def test_a_file_reads_as_it_was_written(files, size):
    record = write(files, data := random.Random(size).randbytes(size))
    with files.open("ada", record.id, record.bytes) as file:
        assert file.read() == data
        file.seek(0)
        assert file.read(5) == data[:5]
    assert (files.used_bytes("ada"), files.used_bytes("bob")) == (size, 0)


def test_writers_that_race_never_pass_the_quota_together(files):
    def fits(_):
        try:
            FileWriter(files, "ada", files.new_id(), 1000).reserve(300)
        except RequestError as error:
            return error.code
        return True

    with ThreadPoolExecutor(12) as threads:
        outcomes = list(threads.map(fits, range(12)))
    outcomes += map(fits, range(3))
    assert (outcomes.count(True), outcomes.count("storage_quota_exceeded")) == (3, 12)
    assert files.used_bytes("ada") == 900


def test_the_sweep_takes_expired_files_and_abandoned_uploads_and_nothing_else(files, storage):
    kept, brief = write(files, b"kept", seconds=10**6), write(files, b"brief", "bob", seconds=60)
    FileWriter(files, "ada", files.new_id()).write(bytes(PART_BYTES))
    before = stored_names(storage, "files")
    files.sweep(time.time())
    assert stored_names(storage, "files") == before
    files.sweep(time.time() + WRITER_SECONDS + GRACE_SECONDS + 1)
    assert all(kept.id in name for name in stored_names(storage, "files"))
    assert (files.part("ada", kept.id, 0), files.find("bob", brief.id)) == (b"kept", None)
    assert (files.used_bytes("ada"), files.ids("ada")) == (4, [kept.id])


def test_a_writer_whose_hold_ran_out_cannot_commit(files, monkeypatch):
    writer, now = FileWriter(files, "ada", files.new_id()), time.time()
    writer.write(bytes(PART_BYTES))
    monkeypatch.setattr(time, "time", lambda: now + 2 * WRITER_SECONDS)
    with pytest.raises(RequestError, match="too long"):
        writer.commit("name", "batch", 3600)


def test_a_deleted_file_stays_and_counts_until_its_last_holder_lets_go(files, storage):
    record = write(files, b"data")
    files.add_hold("ada", Hold(record.id, "batch_1", 2**40, record.bytes))
    files.delete("ada", record.id)
    files.sweep(time.time() + 10**6)
    assert (files.find("ada", record.id), files.ids("ada"), files.used_bytes("ada")) == (None, [], 4)
    assert files.part("ada", record.id, 0) == b"data"
    files.release("ada", record.id, "batch_1")
    assert stored_names(storage, "files") == []


def test_tenants_whose_names_are_alike_or_like_paths_are_kept_apart(files):
    tenants = None, "anonymous", "ada", "Ada", "..", "."
    ids = [write(files, b"x", tenant).id for tenant in tenants]
    assert [files.ids(tenant) for tenant in tenants] == [[id] for id in ids]
