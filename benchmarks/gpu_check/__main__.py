"""Checks and times the GPU path on random weights, and writes one JSON report."""

import argparse
import os
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import bundle
from benchmarks.gpu_check.catalogue import PARTS

PART_SECONDS = 520  # with the time to stop its processes, a part stays under nine minutes
# The host must have the first four. numba serves only the CPU back end, and hf-xet only downloads.
_LEFT_OUT = ["torch", "triton", "numpy", "pillow", "numba", "hf-xet"]


def build_parser() -> argparse.ArgumentParser:
    # Not cyclopts, which the host may lack until the bundle is unpacked.
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add, usual = parser.add_argument, "(default: %(default)s)"
    add("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)} (default: all, in this order)")
    add("--only", default="", metavar="PATTERN", help="run only the checks whose names match")
    add("--list", action="store_true", help="print the checks' names, and run nothing")
    add("--bundle", type=Path, metavar="DIR", help="take packages and Redis from what --pack gathered")
    add("--report", type=Path, default=Path("gpu-check.json"), metavar="FILE", help=usual)
    work = bundle.ROOT / "build/gpu-check"
    add("--work", type=Path, default=work, metavar="DIR", help=f"keeps checkpoints and kernels {usual}")
    add("--tiny", action="store_true", help="tiny sizes on the CPU, to test this script")
    add("--seconds", type=float, default=PART_SECONDS, metavar="N", help=f"limit on each part {usual}")
    add("--check-seconds", type=float, default=240, metavar="N", help=f"limit on each check {usual}")
    jobs = min(6, max(1, len(os.sched_getaffinity(0)) // 2))
    add("--jobs", type=int, default=jobs, metavar="N", help=f"small, untimed checks to run at once {usual}")

    add = parser.add_argument_group("packing for an offline host").add_argument
    folder = bundle.ROOT / "gpu-bundle"
    add(
        "--pack", type=Path, nargs="?", const=folder, metavar="DIR", help=f"make a bundle (default: {folder})"
    )
    add("--python", default="3.12", metavar="X.Y", help=f"the host's version {usual}")
    besides = f"leave out these packages too, besides {', '.join(_LEFT_OUT)}"
    add("--host-has", nargs="+", default=[], metavar="NAME", help=besides)
    return parser


def choose_checks(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The checks' names, by part."""
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    try:
        pattern = re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    chosen = {part: list(filter(pattern.search, PARTS[part].checks)) for part in arguments.parts or PARTS}
    if not any(chosen.values()):
        parser.error(f"--only {arguments.only!r} matches none of the checks that --list prints")
    return {part: names for part, names in chosen.items() if names}


def pack(arguments: argparse.Namespace) -> int:
    from benchmarks.gpu_check.pack import pack

    size = pack(arguments.pack, arguments.python, [*_LEFT_OUT, *arguments.host_has])
    print(f"packed {size / 2**20:.1f} MiB for Python {arguments.python} in {arguments.pack}")
    return 0


def prepare_environment(arguments: argparse.Namespace) -> None:
    if arguments.bundle:
        bundle.activate(arguments.bundle, arguments.work)
    for name in [name for name in os.environ if name.startswith("TAILRACE_")]:  # a worker would obey it
        del os.environ[name]
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ["TRITON_CACHE_DIR"] = str(arguments.work / "triton")  # No other program's builds are counted.
    os.environ["TRITON_INTERPRET"] = "1" if arguments.tiny else "0"
    if arguments.tiny:
        bundle.prepend("PYTHONPATH", Path(__file__).with_name("interpreter"))


def main() -> int:
    started, parser = time.monotonic(), build_parser()
    arguments = parser.parse_intermixed_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not re.fullmatch(r"3\.\d+", arguments.python):
        parser.error(f"--python must be a version such as 3.12, not {arguments.python!r}")
    for name in "seconds", "check_seconds", "jobs":
        if not 0 < (value := getattr(arguments, name)) <= 86400:
            parser.error(f"--{name.replace('_', '-')} must be above 0 and at most 86400, not {value}")
    if arguments.pack:
        return pack(arguments)
    chosen = choose_checks(parser, arguments)
    if arguments.list:
        print(*(name for names in chosen.values() for name in names), sep="\n")
        return 0
    arguments.work = arguments.work.resolve()
    try:
        arguments.report.touch()
        arguments.work.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write {error.filename}: {error.strerror}")
    prepare_environment(arguments)

    from benchmarks.gpu_check.run import run_parts

    return 0 if run_parts(chosen, arguments, started) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (bundle.BundleError, ModuleNotFoundError) as error:
        sys.exit(f"scripts/gpu-check: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
