"""The messages between the worker and its core process. Any field may hold a tensor."""

from typing import Any

import msgspec

from tailrace.wire.messages import Failure
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.messages import CoreInfo, CoreRequest, Load, StepOutput


class Start(msgspec.Struct, tag=True):
    checkpoint: Checkpoint
    config: EngineConfig


class CoreCall(msgspec.Struct):
    """A method of `CoreMethods`, to start before `expires` by `time.monotonic`, which processes share."""

    number: int
    method: str
    arguments: dict[str, Any]
    expires: float


class Commands(msgspec.Struct, tag=True):
    """The core applies these fields in order. An abort is a key and a sample's index, or None for all."""

    aborts: list[tuple[int, int | None]] = []
    adds: list[CoreRequest] = []
    calls: list[CoreCall] = []


class Ready(msgspec.Struct, tag=True):
    info: CoreInfo
    load: Load


class Report(msgspec.Struct, tag=True):
    step: StepOutput
    has_work: bool


class Answer(msgspec.Struct, tag=True):
    number: int
    result: Any = None
    failure: Failure | None = None


class Fault(msgspec.Struct, tag=True):
    """Why the core process is about to exit."""

    message: str


ToCore = Start | Commands
FromCore = Ready | Report | Answer | Fault
