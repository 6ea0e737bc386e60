"""The parts of control calls that run in the core process, between two steps."""

import cProfile
import gzip
import os
import tempfile
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tailrace.control.methods import FunctionTime, Profile
from tailrace.safe_text import excerpt
from tailrace.wire.errors import RequestError
from tailrace.wire.messages import Failure
from tailrace.wire.pickles import Pickled, summary
from tailrace_engine.messages import StepOutput
from tailrace_worker.core.messages import Answer, CoreCall

if TYPE_CHECKING:
    from tailrace_engine.core.engine_core import EngineCore

SLOWEST_FUNCTIONS = 30


class CoreMethods:
    """`CoreClient.call` names a method of this class. Msgpack values and tensors pass both ways."""

    def __init__(self, core: "EngineCore") -> None:
        self.profiler: Profiler | None = None
        self._core = core

    def answer(self, call: CoreCall) -> Answer:
        try:
            if time.monotonic() >= call.expires:
                raise RequestError("deadline_exceeded", "the call's deadline passed during a step")
            return Answer(call.number, getattr(self, call.method)(**call.arguments))
        except RequestError as error:
            return Answer(call.number, failure=Failure(error.code, error.message))
        except Exception as error:
            return Answer(call.number, failure=Failure("failed", summary(error)))

    def reset_prefix_cache(self, epoch: str) -> int:
        return self._core.reset_prefix_cache(epoch)

    def start_profile(self, trace: bool) -> None:
        if self.profiler:
            raise RequestError("failed", "another profile is being taken")
        self.profiler = Profiler(trace)

    def stop_profile(self) -> Profile:
        profiler, self.profiler = self.profiler, None
        assert profiler is not None
        return profiler.finish()

    def run(self, function: bytes, keywords: bytes) -> bytes:
        try:
            result = Pickled(function).load()(self._core, **Pickled(keywords).load())
        except BaseException as error:  # The function may call `sys.exit`.
            last = traceback.extract_tb(error.__traceback__)[-1]
            place = excerpt(f"{last.filename}:{last.lineno}", 200)
            raise RequestError("failed", f"{summary(error)} ({place})") from None
        return Pickled.of(result, "the function's result", portable_tensors=True).data


class Profiler:
    """Profiles from its creation to `finish`. With `trace`, torch also records operators and kernels."""

    def __init__(self, trace: bool) -> None:
        self._steps: list[tuple[float, float, float]] = []
        self._torch: Any = None
        if trace:
            import torch

            self._torch = torch.profiler.profile()
            self._torch.start()
        self._python = cProfile.Profile()
        self._python.enable()

    def record(self, step: StepOutput) -> None:
        if step.number:
            self._steps.append((step.scheduler_seconds, step.forward_seconds, step.execute_seconds))

    def finish(self) -> Profile:
        self._python.create_stats()
        functions = [
            FunctionTime(
                name=excerpt(f"{os.path.basename(file)}:{line} {name}" if line else name, 200),
                calls=calls,
                own_seconds=round(own, 6),
                total_seconds=round(total, 6),
            )
            for (file, line, name), (_, calls, own, total, _) in self._python.stats.items()
        ]
        return Profile(
            step_seconds=np.array(self._steps, np.float32).reshape(-1, 3),
            functions=sorted(functions, key=lambda function: -function.own_seconds)[:SLOWEST_FUNCTIONS],
            trace=self._trace() if self._torch else None,
        )

    def _trace(self) -> bytes:
        self._torch.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._torch.export_chrome_trace(str(path))
            return gzip.compress(path.read_bytes(), compresslevel=1)
