"""The one pool of threads that runs every kernel.

A kernel is a compiled `function(job_address, task, thread)`, and a launch is a kernel, a number of tasks and
a job. The caller gives each thread a range of tasks. A thread takes from the front of its own range, and then
steals from the back of the others'. The caller runs tasks too, so a helper thread that is asleep or
descheduled delays only a task that it has already started.
"""

import ctypes
import os
import struct
import threading
import weakref

import torch
from numba import types

from tailrace_kernels.cpu.compiler import compile_function, inlined, numba_type
from tailrace_kernels.cpu.pointers import (
    Int64s,
    address_of,
    atomic_add,
    atomic_exchange,
    atomic_load,
    call,
    compare_and_swap,
    numba_types,
    spin_hint,
)

# Indices into the shared words. Words that different threads write are two cache lines apart.
SPACING = 16
THREADS, WAKE_READER, WAKE_WRITER, STOPPING, PIPE_BYTES = range(5)
KERNEL, JOB = SPACING, SPACING + 1
UNFINISHED, FAILURES = 2 * SPACING, 2 * SPACING + 1
SLEEPERS = 3 * SPACING
RANGES = 4 * SPACING  # one word a thread: end << 32 | start

REFUSED = -1  # A task returns this if an index in its input is out of bounds.
AS_PLANNED = -1  # As a task count, this means the result of the previous launch, which had one task.
NO_TASK = -1
SPINS_PER_YIELD = 128
HELPER_SPINS = 64 * SPINS_PER_YIELD  # A helper spins through the Python between two kernels, then sleeps.
CALLER_SPINS = 128 * SPINS_PER_YIELD
NAP_MICROSECONDS = 20

_transfer = types.intp(types.intc, numba_type(Int64s), types.intp)
_read = numba_types.ExternalFunction("read", _transfer)
_write = numba_types.ExternalFunction("write", _transfer)
_sched_yield = numba_types.ExternalFunction("sched_yield", types.intc())
_usleep = numba_types.ExternalFunction("usleep", types.intc(types.uintc))


@inlined
def _claim(task_range: Int64s, from_front: bool) -> int:
    while True:
        word: int = atomic_load(task_range)
        start, end = word & 0xFFFFFFFF, word >> 32
        if start >= end:
            return NO_TASK
        if compare_and_swap(task_range, word, word + 1 if from_front else word - (1 << 32)):
            return start if from_front else end - 1


@inlined
def _work(shared: Int64s, thread: int) -> int:
    """Run tasks until none is left to claim. The job is read after a claim, when it cannot change."""
    finished = 0
    for distance in range(shared[THREADS]):
        task_range = shared + (RANGES + (thread + distance) % shared[THREADS] * SPACING)
        while True:
            task = _claim(task_range, distance == 0)
            if task == NO_TASK:
                break
            if call(shared[KERNEL], (shared[JOB], task, thread)) == REFUSED:
                atomic_add(shared + FAILURES, 1)
            finished += 1
    if finished:
        atomic_add(shared + UNFINISHED, -finished)
    return finished


def _help(shared: Int64s, thread: int) -> int:
    spins = HELPER_SPINS
    while not atomic_load(shared + STOPPING):
        spins = 0 if _work(shared, thread) else spins + 1
        spin_hint()
        if spins >= HELPER_SPINS:
            # A job that starts just now misses this thread, and the next job wakes it.
            atomic_add(shared + SLEEPERS, 1)
            while _read(shared[WAKE_READER], shared + PIPE_BYTES, 1) < 0:
                _usleep(NAP_MICROSECONDS)  # A signal interrupted the read.
            spins = 0
        elif spins % SPINS_PER_YIELD == SPINS_PER_YIELD - 1:
            _sched_yield()
    return 0


@inlined
def _run_in_parallel(shared: Int64s, kernel: int, job: int, tasks: int) -> int:
    threads = shared[THREADS]
    shared[KERNEL], shared[JOB], shared[UNFINISHED], shared[FAILURES] = kernel, job, tasks, 0
    for thread in range(threads):
        start, end = tasks * thread // threads, tasks * (thread + 1) // threads
        atomic_exchange(shared + (RANGES + thread * SPACING), end << 32 | start)
    for _ in range(min(atomic_load(shared + SLEEPERS), tasks - 1)):
        atomic_add(shared + SLEEPERS, -1)
        _write(shared[WAKE_WRITER], shared + PIPE_BYTES, 1)
    _work(shared, 0)
    spins = 0
    while atomic_load(shared + UNFINISHED):
        spins += 1
        spin_hint()
        if spins > CALLER_SPINS:
            _usleep(NAP_MICROSECONDS)  # A helper was descheduled in a task, so free this core for it.
    return REFUSED if shared[FAILURES] else 0


def _run(shared: Int64s, launches: Int64s, words: int) -> int:
    at = result = 0
    while at < words and result != REFUSED:
        kernel, job = launches[at], address_of(launches + (at + 3))
        tasks = result if launches[at + 1] == AS_PLANNED else launches[at + 1]
        result = call(kernel, (job, 0, 0)) if tasks == 1 else _run_in_parallel(shared, kernel, job, tasks)
        at += 3 + launches[at + 2]
    return result


def encode_launch(kernel: int, tasks: int, job: bytes) -> bytes:
    return struct.pack("3q", kernel, tasks, len(job) // 8) + job


class ThreadPool:
    """`threads - 1` helper threads that work beside the caller. Only one thread may call at a time."""

    def __init__(self, threads: int) -> None:
        shared = torch.zeros(RANGES + threads * SPACING, dtype=torch.int64)
        reader, writer = os.pipe()
        shared[THREADS], shared[WAKE_READER], shared[WAKE_WRITER] = threads, reader, writer
        self._shared = shared.data_ptr()
        word = ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(word, word, ctypes.c_char_p, word)(compile_function(_run).address)
        serve = ctypes.CFUNCTYPE(word, word, word)(compile_function(_help).address)
        helpers = [
            threading.Thread(target=serve, args=(self._shared, thread), name="tailrace-kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _stop, shared, helpers, os.getpid())

    def run(self, launches: bytes) -> bool:
        """Run encoded launches in turn. If one is refused, skip the rest and return False."""
        return bool(self._run(self._shared, launches, len(launches) // 8) != REFUSED)


def _stop(shared: torch.Tensor, helpers: list[threading.Thread], owner: int) -> None:
    if os.getpid() != owner:  # A forked child has the pipe but not the threads.
        return
    shared[STOPPING] = 1
    os.write(int(shared[WAKE_WRITER]), bytes(len(helpers)))
    for helper in helpers:
        helper.join()
    os.close(int(shared[WAKE_READER]))
    os.close(int(shared[WAKE_WRITER]))
