"""Where a batch's output goes, in which format, and where its journal is.

The journal is the JSON Lines file that a batch appends to and resumes from. A plain JSONL output is its own
journal. Any other is written from the journal, whole, when the last row has finished.
"""

import gzip
import hashlib
import io
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Literal, cast

from tailrace.batch.output import START_OVER, manifest_path, replacing
from tailrace.batch.stored_file import StoredFile, is_url
from tailrace.wire.errors import TailraceError, require_tables_extra

OutputFormat = Literal["jsonl", "parquet", "csv", "tsv"]

_TABLE_FORMATS: dict[str, OutputFormat] = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
}
_OTHER_FORMATS = re.compile(
    r"\.(json|tab|arrow|feather|ipc|avro|orc|xls[xmb]?|ods|xml|html?|ya?ml|toml|md|pdf|docx?"
    r"|np[yz]|pt|pth|safetensors|pkl|pickle|h5|hdf5|msgpack|db|duckdb|sqlite3?|sql"
    r"|gz|gzip|bz2|xz|zstd?|lz4|br|zip|7z|tar|tgz)",
    re.IGNORECASE,
)


class Destination:
    def __init__(self, location: str) -> None:
        self.place = place = StoredFile(location) if is_url(location) else Path(location)
        name = Path(place.name)
        self.format: OutputFormat = "jsonl"
        self._is_gzip = False
        # An output that has been begun as JSON Lines is resumed under whatever name it has.
        if not (isinstance(place, Path) and place.exists() and manifest_path(place).exists()):
            self._is_gzip = name.suffix.lower() == ".gz"
            suffix = (name.with_suffix("") if self._is_gzip else name).suffix
            self.format = _TABLE_FORMATS.get(suffix.lower(), "jsonl")
            if _OTHER_FORMATS.fullmatch(suffix) or (self._is_gzip and self.format == "parquet"):
                stem = name.name.partition(".")[0]
                raise TailraceError(
                    f"{place} is named as a format that a batch does not write: name it {stem}.jsonl, "
                    f"{stem}.parquet or {stem}.csv"
                )
        if self.is_table:
            require_tables_extra("pyarrow", f"writing {place}")
        if isinstance(place, StoredFile):
            if place.is_http or not place.key or place.key.endswith("/"):
                raise TailraceError(
                    f"cannot write {place}: name one object, such as s3://bucket/answers.parquet"
                )
            digest = hashlib.sha256(location.encode()).hexdigest()[:16]
            self.journal = _state_folder() / digest / f"{name.name}.journal"
        else:
            self.journal = Path(f"{place}.journal") if self.is_table or self._is_gzip else place

    @property
    def is_table(self) -> bool:
        return self.format != "jsonl"

    @property
    def is_journal(self) -> bool:
        return self.journal == self.place

    @property
    def start_over(self) -> str:
        """Advice for a user whose input or options are not those that the journal was begun with."""
        return (
            START_OVER if self.is_journal else f"to start over, delete it and {self.place}, or name another"
        )

    def owns(self, file: Path | StoredFile) -> bool:
        """Whether this is the output, or one of the files that are kept with it."""
        if isinstance(file, StoredFile):
            return str(file) == str(self.place)
        own = [
            path for path in (self.place, self.journal, manifest_path(self.journal)) if isinstance(path, Path)
        ]
        return file.exists() and any(path.exists() and path.samefile(file) for path in own)

    def prepare(self) -> bool:
        """Whether the output exists. Raises if it does and is no batch's, so that it is never replaced."""
        exists = self.place.exists()
        if exists and not self.journal.exists():
            raise TailraceError(
                f"{self.place} exists, but without {self.journal}: delete it, or name another"
            )
        if isinstance(self.place, StoredFile):
            self.journal.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return exists

    @contextmanager
    def writing(self) -> Iterator[BinaryIO]:
        """What is written replaces the output at once, when the block ends without an error."""
        with ExitStack() as stack:
            if isinstance(self.place, Path):
                file = stack.enter_context(replacing(self.place))
            else:
                file = cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile(dir=self.journal.parent)))
            if self._is_gzip:
                with (
                    gzip.GzipFile("", "wb", 6, file, mtime=0) as packed,
                    io.BufferedWriter(packed) as buffered,
                ):
                    yield buffered
            else:
                yield file
            if isinstance(self.place, StoredFile):
                self.place.upload(file)


def _state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "tailrace/batches"
