"""Finds the files that a batch's input names: paths, folders, globs and storage URLs."""

import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote

from tailrace.batch.inputs.files import named_format
from tailrace.batch.inputs.rows import FileFormat
from tailrace.batch.stored_file import StoredFile, is_url
from tailrace.safe_text import excerpt
from tailrace.wire.errors import TailraceError

_WILDCARD = re.compile(r"[*?[]")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class Source(NamedTuple):
    """`folders` are those between the file and the folder or glob in which it was found."""

    place: Path | StoredFile
    folders: tuple[str, ...] = ()

    @property
    def name(self) -> Path:
        return Path(self.place.name)

    @property
    def partitions(self) -> dict[str, str | int | None]:
        """The columns that a partitioned table keeps in its folders' names, such as `year=2024`."""
        pairs = (folder.split("=", 1) for folder in self.folders if "=" in folder)
        return {unquote(name): _partition_value(unquote(value)) for name, value in pairs}

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """A file that can be read twice, so a pipe or an object is copied first. `-` is standard input."""
        with ExitStack() as stack:
            file: BinaryIO
            if isinstance(self.place, StoredFile):
                self.place.download(file := stack.enter_context(tempfile.TemporaryFile()))
            else:
                file = (
                    sys.stdin.buffer if str(self.place) == "-" else stack.enter_context(self.place.open("rb"))
                )
            if not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                file = copy
            file.seek(0)
            yield file


def find_sources(
    locations: Sequence[str],
    file_format: FileFormat | None,
    is_output: Callable[[Path | StoredFile], bool],
    note: Callable[[str], None],
) -> list[Source]:
    """In the order of `locations`, and within each by name. The batch's own output is no part of them."""
    sources: list[Source] = []
    for location in locations:
        found, is_folder = _in_storage(location) if is_url(location) else _on_disk(location)
        found.sort(key=lambda source: _natural_order(str(source.place)))
        others = [source for source in found if not is_output(source.place)]
        if is_folder:
            others = _tables_among(others, location, file_format, note)
        sources += others
    if not sources:
        raise TailraceError(f"{found[0].place} is the input: name another file for the output")
    return sources


def common_folder(sources: Sequence[Source]) -> Path:
    """The folder that has all the files, or the working directory if none is on disk."""
    folders = [
        source.place.absolute().parents[len(source.folders)].resolve()
        for source in sources
        if isinstance(source.place, Path)
    ]
    return Path(os.path.commonpath(folders)) if folders else Path.cwd()


def _on_disk(location: str) -> tuple[list[Source], bool]:
    """The files, and whether they are all that some folders hold. An existing name is never a glob."""
    path = Path(location)
    if not _WILDCARD.search(location) or path.exists():
        root, matches = path, [path]
        if location == "-" or not path.is_dir():
            return [Source(path)], False
    else:
        root = Path(_fixed_folder(str(path)))
        matches = [Path(name) for name in glob.glob(location, recursive=True)]
        if not matches:
            raise TailraceError(f"no file matches {location}")
    files = {match for match in matches if not match.is_dir()}
    is_folder = not files
    if is_folder:
        files = {file for match in matches for file in _files_below(match)}
    return [Source(file, file.relative_to(root).parts[:-1]) for file in files], is_folder


def _files_below(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        yield from (Path(parent, name) for name in names if not _is_hidden(name))


def _in_storage(url: str) -> tuple[list[Source], bool]:
    stored = StoredFile(url)
    key = stored.key
    is_glob = bool(_WILDCARD.search(key))
    if stored.is_http or (key and not key.endswith("/") and stored.exists()):
        return [Source(stored)], False
    root = _fixed_folder(key) if is_glob else key
    below = {name: PurePath(name).relative_to(root).parts for name in stored.keys_below(root)}
    if is_glob:
        pattern = PurePath(key).relative_to(root).parts
        names = [name for name, parts in below.items() if _matches(parts, pattern)]
    else:
        names = [name for name, parts in below.items() if parts and not any(map(_is_hidden, parts))]
    if not names:
        raise TailraceError(f"no file matches {stored}" if is_glob else f"there is no file at {stored}")
    return [Source(stored.at(name), below[name][:-1]) for name in names], not is_glob


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """As on disk, `*` stays within one name, `**` spans folders, and neither matches a leading dot."""
    if not parts or not pattern:
        return not parts and tuple(pattern) in ((), ("**",))
    is_visible = not parts[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or (is_visible and _matches(parts[1:], pattern))
    return is_visible and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _tables_among(
    sources: list[Source], folder: str, file_format: FileFormat | None, note: Callable[[str], None]
) -> list[Source]:
    """A folder's files of one format. With several, a README or a schema would be read as prompts."""
    formats = {named for source in sources if (named := named_format(source.name))}
    if file_format is None and len(formats) > 1:
        kinds = " and ".join(sorted(formats))
        raise TailraceError(f"{folder} has {kinds} files: choose some with --format, or with a glob")
    wanted = file_format or min(formats, default=None)
    chosen = [source for source in sources if wanted and named_format(source.name) == wanted]
    if not chosen:
        kind = file_format or "Parquet, CSV, JSONL or text"
        raise TailraceError(f"{folder} has no file that is named as {kind}: choose its files with a glob")
    if others := [source.name.name for source in sources if named_format(source.name) != wanted]:
        note(f"files in {folder} that are left out: {excerpt(', '.join(others), 200)}")
    return chosen


def _fixed_folder(pattern: str) -> str:
    head, slash, _ = _WILDCARD.split(pattern)[0].rpartition("/")
    return head or slash


def _is_hidden(name: str) -> bool:
    """Spark and Hive begin the names of their own files, such as `_SUCCESS`, with an underscore."""
    return name.startswith((".", "_")) and "=" not in name


def _natural_order(name: str) -> tuple[list[str | int], str]:
    """`part-2` comes before `part-10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _partition_value(text: str) -> str | int | None:
    if text == _NULL_PARTITION:
        return None
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
