"""scripts/setup in a folder of its own, with stand-ins for the programs that would change this machine."""

import shutil
import subprocess
import sys

import pytest

from tests.support.workers import REPOSITORY

_TOOLS = ("bash", "env", "dirname", "cmp", "touch")


def run_setup(folder, *, gpu, toolchain=False, apt=True):
    """The finished process, and what it asked apt-get to install."""
    programs, log, installed = folder / "bin", folder / "apt.log", folder / "installed"
    for made in programs, folder / "scripts", folder / ".venv/bin":
        made.mkdir(parents=True)
    shutil.copy(REPOSITORY / "scripts/setup", folder / "scripts")
    for path in folder / "pyproject.toml", folder / ".venv/installed-worker.toml", log:
        path.touch()
    if toolchain:
        installed.touch()
    for tool in _TOOLS:
        (programs / tool).symlink_to(shutil.which(tool))
    stand_ins = {
        ".venv/bin/python": f'exec {sys.executable} "$@"',
        "bin/redis-server": "echo v=8.0.0",
        "bin/nvidia-smi": f"exit {int(not gpu)}",
        "bin/gcc": f"test -e {installed}",
        "bin/sudo": '[ "$1" = -n ] || exec "$@"',
    }
    if apt:
        stand_ins["bin/apt-get"] = f'case "$*" in *" install "*) echo "$*" >>{log}; touch {installed};; esac'
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    command = [folder / "scripts/setup", "worker"]
    done = subprocess.run(command, env={"PATH": str(programs)}, capture_output=True, text=True)
    return done, log.read_text().split()


def test_a_machine_with_a_gpu_gets_what_triton_compiles_with(tmp_path):
    done, packages = run_setup(tmp_path, gpu=True)
    assert done.returncode == 0, done.stderr
    assert {"gcc", "libc6-dev"} <= set(packages)


@pytest.mark.parametrize("machine", [{"gpu": False}, {"gpu": True, "toolchain": True}])
def test_nothing_is_installed_where_triton_needs_nothing(tmp_path, machine):
    done, packages = run_setup(tmp_path, **machine)
    assert (done.returncode, packages) == (0, []), done.stderr


def test_where_it_cannot_install_them_it_says_what_to_install(tmp_path):
    done, _ = run_setup(tmp_path, gpu=True, apt=False)
    assert done.returncode == 1
    assert "install gcc libc6-dev" in done.stderr.splitlines()[-1]
