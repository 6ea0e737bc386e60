import os

import pytest

from tailrace_kernels.cpu import compiler, machine

VERSION_2, VERSION_1 = "0::/pod/worker\n", "5:memory:/other\n4:cpu,cpuacct:/worker\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 8),
        (VERSION_2, {"pod/worker/cpu.max": "max 100000"}, 8),
        (VERSION_2, {"pod/worker/cpu.max": "350000 100000"}, 3),
        (VERSION_2, {"pod/worker/cpu.max": "50000 100000"}, 1),
        (VERSION_2, {"pod/worker/cpu.max": "1600000 100000"}, 8),
        (VERSION_2, {"pod/worker/cpu.max": "600000 100000", "pod/cpu.max": "200000 100000"}, 2),
        (VERSION_1, {"cpu/worker/cpu.cfs_quota_us": "-1", "cpu/worker/cpu.cfs_period_us": "100000"}, 8),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_threads_follow_the_affinity_and_the_tightest_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8, 16)), raising=False)
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.usable_cores(tmp_path) == expected


def test_compiled_code_is_kept_in_the_first_folder_that_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "a file"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = compiler.cache_folder.__wrapped__()
    assert folder.parent == tmp_path / "cache/tailrace/kernels"

    monkeypatch.setattr(compiler, "target_description", lambda: ["another processor"])
    assert compiler.cache_folder.__wrapped__() != folder
