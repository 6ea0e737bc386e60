"""What the core orders of each rank's connector, and what comes back. They are attachments."""

import math
from typing import Literal

import msgspec

Kind = Literal["look_up", "load", "save"]


class Order(msgspec.Struct, array_like=True):
    """A load with no `blocks` is a trial: it is timed, and what it reads is dropped."""

    number: int
    kind: Kind
    hashes: list[bytes]
    blocks: dict[int, list[int]]  # by KV group, one for each hash; a load skips `NULL_BLOCK`
    seconds: float  # The order is given up after this long.


class TransferOrders(msgspec.Struct):
    new: list[Order] = []
    closed: list[int] = []  # These orders must no longer be reported, nor write any block.
    epoch: str = ""  # a part of every key
    may_wait: bool = False  # Nothing is being computed, so the step can pause for a transfer.


class Progress(msgspec.Struct, frozen=True, array_like=True):
    blocks: int  # the leading ones that were found or loaded, or those that a save added
    done: bool
    problem: str


class Timings(msgspec.Struct, frozen=True, array_like=True):
    """Measured seconds."""

    load: float = math.inf  # for a block
    recompute: float = 0.0  # for a block
    round_trip: float = 0.0
    step: float = 0.0  # for a step that mostly decodes


class TransferReport(msgspec.Struct):
    progress: dict[int, Progress]  # of every order that is not closed
    timings: Timings


class TransferCounts(msgspec.Struct):
    """Attached to `Load`: tokens and failures since the start, and the latest rates."""

    queried: int = 0
    hit: int = 0
    loaded: int = 0
    declined: int = 0
    lost: int = 0
    saved: int = 0
    failures: int = 0
    problem: str = ""  # the cause of the latest failure
    load_rate: float = 0.0  # tokens a second
    recompute_rate: float = 0.0  # tokens a second


def merge_reports(reports: list[TransferReport]) -> TransferReport:
    """Join the ranks' reports. A block counts if all have it, and a doubt favours recomputing."""
    progress = {}
    for number in reports[0].progress:
        parts = [report.progress[number] for report in reports]
        progress[number] = Progress(
            blocks=min(part.blocks for part in parts),
            done=all(part.done for part in parts),
            problem=max(part.problem for part in parts),
        )
    timings = Timings(
        load=max(report.timings.load for report in reports),
        recompute=min(report.timings.recompute for report in reports),
        round_trip=max(report.timings.round_trip for report in reports),
        step=max(report.timings.step for report in reports),
    )
    return TransferReport(progress, timings)
