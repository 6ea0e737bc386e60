"""The causal convolution. A slot holds the last inputs as `[taps - 1, channels]`, oldest first."""

from typing import NamedTuple

from tailrace_kernels.cpu.compiler import inlined, read_job
from tailrace_kernels.cpu.pointers import Floats, Int32s, is_null, prefetch
from tailrace_kernels.cpu.subnormals import flush_subnormals, restore_mode
from tailrace_kernels.cpu.vectors import LANES, fma, load_some, silu, splat, store_some
from tailrace_kernels.interface.recurrent import NO_STATE

WIDEST_SPAN = 512  # A window of this many channels stays in the L1 cache beside its weights.


class ConvolutionJob(NamedTuple):
    starts: Int32s
    sources: Int32s
    targets: Int32s
    states: Floats
    slot_stride: int
    x: Floats
    x_stride: int
    weight: Floats
    bias: Floats  # or null
    out: Floats
    taps: int
    channels: int
    silu: int
    span: int  # the channels of one task
    scratch: Floats  # [threads, 2 * taps, span]


@inlined
def _copy(source: Floats, count: int, target: Floats) -> None:
    for at in range(0, count, LANES):
        store_some(target + at, count - at, load_some(source + at, count - at, 0.0))


@inlined
def _convolve_window(
    job: ConvolutionJob, window: Floats, stride: int, first: int, count: int, token: int
) -> None:
    """`window` has one row for each tap, with `count` channels from `first` on."""
    weight, out = job.weight + first, job.out + (token * job.channels + first)
    upcoming = job.x + ((token + 2) * job.x_stride + first)
    for at in range(0, count, LANES):
        left = count - at
        prefetch(upcoming + at)
        prefetch(out + (2 * job.channels + at))
        total = splat(0.0) if is_null(job.bias) else load_some(job.bias + (first + at), left, 0.0)
        for tap in range(job.taps):
            inputs = load_some(window + (tap * stride + at), left, 0.0)
            total = fma(inputs, load_some(weight + (tap * job.channels + at), left, 0.0), total)
        store_some(out + at, left, silu(total) if job.silu else total)


def convolve(address: int, task: int, thread: int) -> int:
    """Convolve one span of one sequence's channels."""
    job = read_job(address, ConvolutionJob)
    sequence, index = divmod(task, (job.channels + job.span - 1) // job.span)
    start, end, source = job.starts[sequence], job.starts[sequence + 1], job.sources[sequence]
    if start == end:
        return 0
    first, kept = index * job.span, job.taps - 1
    count = min(job.span, job.channels - first)

    # The windows of the first tokens reach back into the source, which the sequence may overwrite. So they
    # are read from a copy of it, which the first tokens' inputs follow.
    opening = job.scratch + thread * 2 * job.taps * job.span
    for row in range(kept + min(kept, end - start)):
        copy = opening + row * job.span
        if row >= kept:
            _copy(job.x + ((start + row - kept) * job.x_stride + first), count, copy)
        elif source != NO_STATE:
            _copy(job.states + (source * job.slot_stride + row * job.channels + first), count, copy)
        else:
            for at in range(0, count, LANES):
                store_some(copy + at, LANES, splat(0.0))

    mode = flush_subnormals()
    for token in range(start, end):
        if token - start < kept:
            window, stride = opening + (token - start) * job.span, job.span
        else:
            window, stride = job.x + ((token - kept) * job.x_stride + first), job.x_stride
        _convolve_window(job, window, stride, first, count, token)
        if job.targets[token] != NO_STATE:
            state = job.states + (job.targets[token] * job.slot_stride + first)
            for row in range(kept):
                _copy(window + (row + 1) * stride, count, state + row * job.channels)
    restore_mode(mode)
    return 0
