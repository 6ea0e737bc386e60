"""Gathers what an offline GPU host lacks: wheels for its Python, and this machine's Redis server."""

import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from collections.abc import Collection
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from benchmarks.gpu_check.bundle import MANIFEST, REDIS, ROOT, BundleError

BUNDLE_LIMIT, TRAVEL_LIMIT = 55 * 2**20, 64 * 2**20  # the second is for the checkout and the bundle together
_CHECK_NEEDS = ("peft", "psutil")  # besides what a worker needs
_GLIBC_MINORS = range(31, 4, -1)  # wheels that run on glibc 2.31

# The check gives a worker no audio file and no SentencePiece model, and these would not fit the bundle.
_FILE_READERS = "av", "protobuf", "sentencepiece"

# The server runs under its own loader and C library, so the host's may be older or newer.
_REDIS_SCRIPT = """#!/bin/sh
lib=$(dirname "$0")/../lib
LC_ALL=C exec "$lib/{loader}" --library-path "$lib" "$lib/redis-server" "$@"
"""


def pack(folder: Path, python: str, host_has: Collection[str]) -> int:
    """Returns the bundle's size in bytes. An earlier bundle in `folder` is replaced only by a good one."""
    if folder.exists() and not (folder / MANIFEST).exists() and (folder.is_file() or any(folder.iterdir())):
        raise BundleError(f"{folder} holds something other than a bundle; give a new or empty folder")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as temporary:
        staging = Path(temporary)
        pack_redis(staging / REDIS)
        wheels = download_wheels(staging, _project_needs(), python, host_has)
        manifest = {"python": python, "machine": platform.machine(), "wheels": wheels}
        (staging / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        size = check_size(staging, _checkout_bytes(folder))
        for old in folder.glob("*.whl"):
            old.unlink()
        shutil.copytree(staging, folder, dirs_exist_ok=True)
    return size


def _project_needs() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["worker"], *_CHECK_NEEDS]
    return [need for need in needs if Requirement(need).name not in _FILE_READERS]


def download_wheels(folder: Path, needs: list[str], python: str, host_has: Collection[str]) -> list[str]:
    """Follows the wheels' metadata, since pip cannot leave out a package with all that it depends on."""
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    skipped = set(map(canonicalize_name, host_has))
    wanted: dict[str, Requirement] = {}  # by name, all that has been asked of a package
    wheels: dict[str, Path] = {}
    asked = [(Requirement(need), {""}) for need in needs]  # each with the extras of the package that asks
    while asked:
        changed: set[str] = set()
        for need, extras in asked:
            name, marker = canonicalize_name(need.name), need.marker
            applies = marker is None or any(marker.evaluate(environment | {"extra": e}) for e in extras)
            if name in skipped or not applies:
                continue
            known = wanted.setdefault(name, Requirement(name))
            if name in wheels and parse_wheel_filename(wheels[name].name)[1] not in need.specifier:
                wheels.pop(name).unlink()
            if name not in wheels or not need.extras <= known.extras:
                changed.add(name)
            known.specifier, known.extras = known.specifier & need.specifier, known.extras | need.extras
        if missing := sorted(changed - wheels.keys()):
            _download(folder, [f"{name}{wanted[name].specifier}" for name in missing], python)
            wheels = {parse_wheel_filename(path.name)[0]: path for path in folder.glob("*.whl")}
        asked = [(need, {"", *wanted[name].extras}) for name in changed for need in _needs_of(wheels[name])]
    return sorted(path.name for path in wheels.values())


def _download(folder: Path, needs: list[str], python: str) -> None:
    tags = [*(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS), "manylinux2014"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--python-version={python}", "--implementation=cp"]
    command += [f"--platform={tag}_{platform.machine()}" for tag in tags]
    run = subprocess.run([*command, *needs], capture_output=True, text=True)
    if run.returncode:
        reason = run.stderr.strip().rpartition("\n")[2]
        raise BundleError(f"pip could not download wheels for Python {python}: {reason}")


def _needs_of(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        [name] = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        return list(map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])))


def pack_redis(archive: Path) -> None:
    """The archive holds `bin/redis-server`, a script, and in `lib` the server and every library of its."""
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise BundleError("redis-server is not on PATH, so it cannot be packed; run scripts/setup")
    listing = subprocess.run(["ldd", server], capture_output=True, text=True).stdout
    libraries = [Path(path) for path in re.findall(r"(/\S+) \(0x", listing)]
    loaders = [library.name for library in libraries if library.name.startswith("ld-")]
    if not loaders or "not found" in listing:
        raise BundleError(f"ldd cannot list the libraries of {server}; put a packaged redis-server on PATH")
    with tempfile.NamedTemporaryFile("w") as script, tarfile.open(archive, "w:gz", dereference=True) as tar:
        script.write(_REDIS_SCRIPT.format(loader=loaders[0]))
        script.flush()
        Path(script.name).chmod(0o755)
        tar.add(script.name, "bin/redis-server")
        tar.add(server, "lib/redis-server")
        for library in libraries:
            tar.add(library, f"lib/{library.name}")


def check_size(folder: Path, checkout_bytes: int) -> int:
    sizes = sorted(((path.stat().st_size, path.name) for path in folder.iterdir()), reverse=True)
    total = sum(size for size, _ in sizes)
    if total >= BUNDLE_LIMIT or total + checkout_bytes >= TRAVEL_LIMIT:
        largest = ", ".join(f"{name} ({size / 2**20:.1f} MiB)" for size, name in sizes[:4])
        raise BundleError(
            f"the bundle takes {total / 2**20:.1f} MiB and the checkout {checkout_bytes / 2**20:.1f}, but "
            f"the bundle must be under {BUNDLE_LIMIT >> 20} MiB and both under {TRAVEL_LIMIT >> 20}; "
            f"name packages that the host has with --host-has. The largest are {largest}"
        )
    return total


def _checkout_bytes(bundle: Path) -> int:
    """The size of the files that git does not ignore, or of all files if there is no repository."""
    command = ["git", "-C", str(ROOT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if (ROOT / ".git").exists():
        paths = [ROOT / name for name in subprocess.check_output(command, text=True).split("\0")]
    else:
        paths = list(ROOT.rglob("*"))
    return sum(p.stat().st_size for p in paths if p.is_file() and not p.is_relative_to(bundle.resolve()))
