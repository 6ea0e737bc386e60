import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailrace.storage.objects import StorageError, Versioned, storage_at
from tailrace.wire.errors import TailraceError
from tests.support.storage import stored_names


def test_of_writers_that_race_to_create_an_object_exactly_one_wins(storage):
    with ThreadPoolExecutor(8) as threads:
        for name in range(10):
            won = list(threads.map(storage.create, [f"a/{name}"] * 8, [b"%d" % n for n in range(8)]))
            assert won.count(True) == 1
            assert storage.get(f"a/{name}") == b"%d" % won.index(True)


def test_a_writer_that_meets_its_own_object_has_won(storage):
    assert [storage.create("a", value) for value in (b"x", b"x", b"y")] == [True, True, False]


def test_a_folder_is_listed_and_deleted_without_its_neighbours(storage):
    for path in "a/b/1", "a/b/c/2", "a/bc/3":
        storage.put(path, b"")
    assert stored_names(storage, "a/b") == ["1", "c/2"]
    for _ in range(2):
        storage.delete_folder("a/b")
        storage.delete("a/b/1")
    assert (stored_names(storage, "a"), storage.get("a/b/1"), storage.get("a/bc/3")) == (["bc/3"], None, b"")


@pytest.mark.parametrize(("data", "problem"), [(b'{"v":2}', "needs a newer Tailrace"), (b"\0\0", "damaged")])
def test_a_record_that_cannot_be_read_is_named(storage, data, problem):
    storage.put("a/b", data)
    with pytest.raises(StorageError, match=f"a/b .*{problem}"):
        storage.load("a/b", Versioned)


@pytest.mark.parametrize("method", ["put", "create"])
def test_a_folder_syncs_the_data_before_it_has_its_name_and_the_name_before_returning(
    tmp_path, monkeypatch, method
):
    storage, path, synced = storage_at(str(tmp_path), "n"), tmp_path / "n/a/b/c", []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, path.exists())))
    getattr(storage, method)("a/b/c", b"data")
    assert (path.stat().st_ino, False) in synced
    assert {(folder.stat().st_ino, True) for folder in path.parents[:3]} <= set(synced)
    assert stat.S_IMODE((tmp_path / "n").stat().st_mode) == 0o700


def test_a_folder_syncs_what_a_killed_writer_left_before_it_says_that_it_exists(tmp_path, monkeypatch):
    path, synced = tmp_path / "new/n/a/b", set()
    path.parent.mkdir(parents=True)
    path.write_bytes(b"first")
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino))
    assert not storage_at(str(tmp_path / "new"), "n").create("a/b", b"second")
    assert {folder.stat().st_ino for folder in path.parents[:4]} <= synced


def test_what_a_killed_writer_left_in_a_folder_is_swept_once_it_is_old(tmp_path):
    storage = storage_at(f"file://{tmp_path}", "n")
    storage.check_writable()
    (left := tmp_path / "n/scratch/abc#1").write_bytes(b"half")
    storage.sweep_scratch(time.time())
    assert left.exists()
    storage.sweep_scratch(time.time() + 7200)
    assert not left.exists()


@pytest.mark.parametrize(
    "location", ["memory:///", "ftp://a/b", "s3://", "s3://a:secret@b", "az://a?sig=secret"]
)
def test_a_location_that_is_no_storage_is_refused_without_its_secret(location):
    with pytest.raises(TailraceError, match="--storage") as refusal:
        storage_at(location, "n")
    assert "secret" not in str(refusal.value)
