"""A folder for the gateways' storage, which can go away for a while, or lose what was never synced."""

import ctypes
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Disk:
    """A process that is started through `launcher` logs its syncs, and a power loss keeps only those.

    That is the least which POSIX allows: a file keeps its content only if the file was synced, and its name
    only if its folder was. Real file systems keep more. Files are taken to be written once, as objects are.
    """

    def __init__(self, root: Path) -> None:
        self._root = root = root.resolve()
        self.folder = root / "mounted"
        self.folder.mkdir(parents=True)
        (root / "files").mkdir()
        (root / "away").touch()
        (root / "folders.log").touch()
        paths = filter(None, [str(Path(__file__).with_name("sync_log")), os.environ.get("PYTHONPATH")])
        self.launcher = "env", f"CHAOS_DISK={root}", f"PYTHONPATH={os.pathsep.join(paths)}"

    @contextmanager
    def away(self) -> Iterator[None]:
        """A plain file takes the folder's place, so that every use of a path in the folder fails."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def lose_power(self) -> None:
        """Call this only once every process that uses the folder has died."""
        records = []
        for line in (self._root / "folders.log").read_bytes().splitlines():
            with suppress(ValueError):  # Its writer was killed, so the sync never returned.
                records.append(json.loads(line))
        listings = {path: inodes for _, path, inodes in sorted(records, key=lambda record: record[0])}
        synced = (path.name.split(".") for path in (self._root / "files").iterdir())
        sizes = dict(sorted((int(inode), int(size)) for inode, size in synced))

        def restore(path: str) -> None:
            (self.folder / path).mkdir()
            for name, inode in listings.get(path, {}).items():
                child = Path(path, name)
                if inode is None:
                    restore(str(child))
                elif inode in sizes:
                    (self.folder / child).hardlink_to(self._root / "files" / f"{inode}.{sizes[inode]}")
                    os.truncate(self.folder / child, sizes[inode])
                else:
                    (self.folder / child).touch()

        shutil.rmtree(self.folder)
        restore("")

    def _exchange(self) -> None:
        paths = _AT_FDCWD, bytes(self.folder), _AT_FDCWD, bytes(self._root / "away")
        if ctypes.CDLL(None, use_errno=True).renameat2(*paths, _RENAME_EXCHANGE):
            raise OSError(ctypes.get_errno(), f"cannot exchange {self.folder} with a file")
