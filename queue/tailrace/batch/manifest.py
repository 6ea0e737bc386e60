"""The file beside a batch's output that says which run wrote it, from what input and with which options.

It is a stored format, and its version is the output's too: every later release must resume this one.
"""

import os
import secrets
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tailrace.errors import TailraceError
from tailrace.safe_text import excerpt

_VERSION = 1
_START_OVER = "to start over, delete the output or name another"


class _Versioned(msgspec.Struct):
    v: int


class _Manifest(_Versioned):
    """`run` is random, and part of every request's id. `options` has only those that were set."""

    run: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{24}\Z")]
    input_sha256: str
    options: dict[str, Any]


def new_run(output: Path, input_sha256: str, options: dict[str, Any]) -> str:
    """Only for an empty output, so that a manifest which a crash leaves damaged can be replaced."""
    manifest = _Manifest(_VERSION, secrets.token_hex(12), input_sha256, options)
    with _beside(output).open("wb") as file:
        file.write(msgspec.json.encode(manifest) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(output.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return manifest.run


def earlier_run(output: Path, input_sha256: str, options: dict[str, Any]) -> str:
    """Raises unless `output` was begun with this input and these options."""
    manifest = _read(output)
    if manifest.input_sha256 != input_sha256:
        raise TailraceError(f"the input has changed since {output} was begun: {_START_OVER}")
    for name in sorted(manifest.options.keys() | options.keys()):
        earlier, given = manifest.options.get(name), options.get(name)
        # These two may be added later, since they confirm what is read without them.
        confirms = earlier is None and (name == "header_line" or (name, given) == ("quoting", "csv"))
        if earlier != given and not confirms:
            began = _as_given(name, earlier)
            raise TailraceError(f"{output} was begun {began}: do the same, or {_START_OVER}")
    return manifest.run


def has_manifest(output: Path) -> bool:
    return _beside(output).exists()


def _read(output: Path) -> _Manifest:
    path = _beside(output)
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Versioned).v) > _VERSION:
            raise TailraceError(f"{path} has version {version}: resume it with a newer Tailrace")
        return msgspec.json.decode(data, type=_Manifest)
    except FileNotFoundError:
        raise TailraceError(f"{output} exists, but without {path.name}: {_START_OVER}") from None
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise TailraceError(f"{path} is damaged: {_START_OVER}") from None


def _beside(output: Path) -> Path:
    return Path(f"{output}.resume")


def _as_given(option: str, value: object) -> str:
    flag = "--" + excerpt(option).replace("_", "-")
    if value is None:
        return f"without {flag}"
    return f"with {flag}" if value is True else f"with {flag} {excerpt(repr(value), 200)}"
