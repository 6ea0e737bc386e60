"""Counts a function's work without a clock, so that a test of growth gives one answer on a busy host too."""

import sys
import tracemalloc

_BYTES_PER_LINE = 100  # A line of Python counts as much as copying this many bytes.


def work_of(function, *arguments):
    """The lines that it runs, and the memory that they allocate, which shows copies within a line."""
    total = held = 0

    def count(frame, event, argument):
        nonlocal total, held
        now, peak = tracemalloc.get_traced_memory()
        total, held = total + _BYTES_PER_LINE + max(0, peak - held), now
        tracemalloc.reset_peak()
        return count

    tracer, interval = sys.gettrace(), sys.getswitchinterval()
    sys.setswitchinterval(60)  # Another thread's allocations would count too.
    tracemalloc.start()
    sys.settrace(count)
    try:
        function(*arguments)
    finally:
        sys.settrace(tracer)
        tracemalloc.stop()
        sys.setswitchinterval(interval)
    return total


def growth_of(function, make_input, size):
    """How many times more work ten times the size takes. A first call fills any caches."""
    function(make_input(size))
    return work_of(function, make_input(10 * size)) / work_of(function, make_input(size))
