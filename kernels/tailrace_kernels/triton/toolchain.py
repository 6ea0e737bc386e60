"""Triton builds its launchers as Python extensions, so it needs a C compiler and Python's headers."""

import os
import shutil
import subprocess
import sysconfig


def check_c_toolchain() -> None:
    """Raises ValueError if the compiler that Triton would choose is missing, or cannot read `Python.h`."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", f"-I{headers}", "-x", "c", "-"]
    try:
        trial = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True)
    except OSError as error:
        raise ValueError(
            f"Triton needs a C compiler, and {compiler} cannot be run ({error.strerror}); install one "
            "(apt-get install gcc libc6-dev), or name it in CC"
        ) from error
    if trial.returncode:
        lines = trial.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line), f"exit status {trial.returncode}")
        raise ValueError(
            f"Triton needs Python's headers, and {compiler} cannot read those in {headers} ({cause}); "
            f"install them (apt-get install python{sysconfig.get_python_version()}-dev libc6-dev)"
        )
