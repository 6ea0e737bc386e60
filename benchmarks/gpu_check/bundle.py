"""Puts a bundle's packages and Redis server ahead of the host's own. It needs only the standard library."""

import hashlib
import json
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MANIFEST, REDIS = "bundle.json", "redis.tar.gz"


class BundleError(Exception):
    """A bundle cannot be made or used."""


def activate(bundle: Path, work: Path) -> None:
    """For this process and all that it starts. The bundle is unpacked once, into the folder `work`."""
    try:
        text = (bundle / MANIFEST).read_text()
        manifest = json.loads(text)
        made_for, host = (manifest["python"], manifest["machine"]), (_python(), platform.machine())
        if made_for != host:
            raise BundleError(
                f"{bundle} is for Python {made_for[0]} on {made_for[1]}, and this is Python {host[0]} on "
                f"{host[1]}; pack it again on {host[1]} with --python {host[0]}"
            )
        digest = hashlib.sha256(text.encode() + (bundle / REDIS).read_bytes()).hexdigest()
        unpacked = work / f"bundle-{digest[:12]}"
        if not unpacked.exists():
            _unpack(bundle, manifest["wheels"], unpacked)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise BundleError(f"{bundle} is not a whole bundle ({error}); make one with --pack") from error
    sys.path.insert(0, str(unpacked / "packages"))
    prepend("PYTHONPATH", unpacked / "packages")
    prepend("PATH", unpacked / "bin")


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _python() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def _unpack(bundle: Path, wheels: list[str], target: Path) -> None:
    """The target appears only when it is whole, so a run that was cut short leaves nothing to trust."""
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        staging = Path(temporary, "bundle")
        shutil.unpack_archive(bundle / REDIS, staging, filter="data")
        for wheel in wheels:
            with zipfile.ZipFile(bundle / wheel) as archive:
                archive.extractall(staging / "packages")
        staging.rename(target)
