"""Checks a `StateBatch` before a recurrent kernel follows its indices, so a refused step writes nothing."""

from typing import NamedTuple

from tailrace_kernels.cpu.compiler import read_job
from tailrace_kernels.cpu.pointers import Int32s
from tailrace_kernels.cpu.thread_pool import REFUSED


class BatchJob(NamedTuple):
    starts: Int32s
    sources: Int32s
    targets: Int32s
    sequences: int
    tokens: int
    slots: int


def check_batch(address: int, task: int, thread: int) -> int:
    job = read_job(address, BatchJob)
    if job.starts[0] != 0 or job.starts[job.sequences] != job.tokens:
        return REFUSED
    for sequence in range(job.sequences):
        if job.starts[sequence] > job.starts[sequence + 1] or not 0 <= job.sources[sequence] < job.slots:
            return REFUSED
    for token in range(job.tokens):
        if not 0 <= job.targets[token] < job.slots:
            return REFUSED
    return 0
