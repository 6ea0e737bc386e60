"""Fuzzes one target in this process, under a cap on memory and on each input's CPU time.

    python -m tests.fuzz.run TARGET FOLDER COUNT [--seed SEED] [--first NUMBER]

An input depends only on the target, the seed and its number, so `1 --first NUMBER` gives it again.
The last line of output is a JSON report. If there is none, FOLDER/current has the fatal input's number.
"""

import argparse
import faulthandler
import json
import os
import pkgutil
import random
import resource
import signal
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tailrace.wire.errors import TailraceError

HEADROOM_BYTES = 2**30
CPU_SECONDS = 30  # not wall time, so a busy host does not pass for a hang. A target may have its own.
LONGEST_MESSAGE = 1000


def cap_memory():
    """What the target's imports and models have mapped already is not counted."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + HEADROOM_BYTES,) * 2)


def outcome_of(target, case):
    try:
        target.feed(case)
    except TailraceError as error:
        message = str(error)
        assert 10 < len(message.encode()) < LONGEST_MESSAGE, f"a message of {len(message)}: {message[:200]}"
        return "refused"
    return "accepted"


def fuzz(name, folder, numbers, seed):
    target = pkgutil.resolve_name(name)(folder)
    outcomes, faults = Counter(), {}
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # shows where it hangs, and then dies of the signal
    warnings.simplefilter("error")
    cap_memory()
    with open(folder / "current", "wb") as current:
        for number in numbers:
            os.pwrite(current.fileno(), b"%-20d" % number, 0)
            case = target.make(random.Random(f"{name} {seed} {number}"), number)
            signal.setitimer(signal.ITIMER_PROF, getattr(target, "CPU_SECONDS", CPU_SECONDS))
            try:
                outcomes[outcome_of(target, case)] += 1
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                frame = traceback.extract_tb(error.__traceback__)[-1]
                story = "".join(traceback.format_exception(error, limit=-6, chain=False))
                place = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
                faults.setdefault(place, f"input {number}: {case!a:.600}\n{story:.3000}")
            signal.setitimer(signal.ITIMER_PROF, 0)
    return {"accepted": outcomes["accepted"], "refused": outcomes["refused"], "faults": list(faults.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("target", help="module:class")
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0)
    given = parser.parse_args()
    numbers = range(given.first, given.first + given.count)
    print(json.dumps(fuzz(given.target, given.folder, numbers, given.seed)))
