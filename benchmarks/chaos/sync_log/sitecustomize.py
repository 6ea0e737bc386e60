"""Logs what each `os.fsync` below the folder `$CHAOS_DISK` has made durable. See `disk.py`.

Python imports this module at start when its folder is on `PYTHONPATH`, so a gateway's children log too.
"""

import json
import os
import stat
import time
from contextlib import suppress
from pathlib import Path

DISK = Path(os.environ["CHAOS_DISK"])
_fsync = os.fsync


def logged_fsync(descriptor: int) -> None:
    """A sync covers what was there when it began, and counts once it has returned."""
    link, status, began = f"/proc/self/fd/{descriptor}", os.fstat(descriptor), time.monotonic_ns()
    path = Path(os.readlink(link))
    if DISK not in path.parents or not status.st_nlink:
        return _fsync(descriptor)
    if stat.S_ISDIR(status.st_mode):
        inodes = {entry.name: None if entry.is_dir() else entry.inode() for entry in os.scandir(descriptor)}
        _fsync(descriptor)
        # The first part of the path differs while the storage is away.
        record = [began, "/".join(path.relative_to(DISK).parts[1:]), inodes]
        with open(DISK / "folders.log", "ab", buffering=0) as log:
            log.write(b"\n" + json.dumps(record).encode())
    else:
        _fsync(descriptor)
        # A link keeps the content, and keeps any other file from getting this inode's number.
        with suppress(FileExistsError):
            files = os.open(DISK / "files", os.O_RDONLY)
            try:
                os.link(link, f"{status.st_ino}.{status.st_size}", dst_dir_fd=files, follow_symlinks=True)
            finally:
                os.close(files)


os.fsync = logged_fsync  # type: ignore[assignment]
