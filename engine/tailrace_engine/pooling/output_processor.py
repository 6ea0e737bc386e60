"""Gathers a pooling request's rows from the core into its one result."""

import msgspec
import numpy as np
from msgspec.structs import replace

from tailrace.wire.messages import Failure, Result, Usage
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.frontend.output_processor import Core, RequestTimer
from tailrace_engine.frontend.pacing import Interval
from tailrace_engine.frontend.progress import PROGRESS_VERSION, Progress, decode_progress
from tailrace_engine.messages import CoreRequest, RequestUpdate, StepOutput
from tailrace_engine.pooling.messages import PoolingWork

SAVE_INTERVAL_SECONDS = 1.0
"""A request that ends sooner stores no progress, and one whose worker dies repeats at most this much."""
_VALUE_BYTES = 4


class PoolingState:
    """A `RequestState`. With a `similarity`, the result compares the first row with each of the others.

    If long texts run as windows, each window is an input here, and the result has only the `kept_rows`.
    """

    n, longest_sample_tokens, completion_tokens = 1, 0, 0

    def __init__(
        self,
        request: CoreRequest,
        checkpoint: Checkpoint,
        progress: list[bytes],
        token_counts: list[int],
        labels: list[str],
        similarity: str | None,
        lora: str,
        token_offsets: np.ndarray | None,
        kept_rows: np.ndarray | None,
    ) -> None:
        work = request.attached(PoolingWork)
        assert work is not None
        self.key, self.prompt_tokens = request.key, len(request.prompt_token_ids)
        self._checkpoint, self._similarity = checkpoint, similarity
        self._token_counts, self._labels, self._token_offsets = token_counts, labels, token_offsets
        self._count, self._width = len(work.inputs), work.params.dimensions
        self._kept_rows = kept_rows
        self._rows: dict[int, bytes] = {}  # by input
        self._unsaved: list[tuple[int, bytes]] = []
        self._saving = Interval(SAVE_INTERVAL_SECONDS)
        self._timer, self._cached_tokens = RequestTimer(request.arrival_ms), 0
        self._failure: Failure | None = None
        self._last_taken = False
        self._lora, self._lora_digest = lora, request.lora_digest
        stored: list[tuple[int, bytes]] = []
        for data in progress:
            saved = decode_progress(data, Progress)
            stored += saved.rows
            self._timer.metrics = saved.first_metrics or self._timer.metrics
            self._cached_tokens = saved.cached_tokens or 0
        # A worker with another limit on length cuts texts elsewhere, and then none of its tokens' rows fit.
        sizes = ((end - start) * self._width * _VALUE_BYTES for _, start, end in work.inputs)
        expected = dict(enumerate(sizes)) if token_counts and stored else None
        if expected is None or all(len(rows) == expected.get(index) for index, rows in stored):
            self._rows.update(stored)
        left = replace(work, inputs=[entry for entry in work.inputs if entry[0] not in self._rows])
        request.attach(left)
        self.core_request = request if left.inputs else None

    @property
    def finished(self) -> bool:
        return self._failure is not None or len(self._rows) == self._count

    def process_output(self, update: RequestUpdate, step: StepOutput, core: Core) -> None:
        if update.failure is not None:
            self.fail(update.failure.code, update.failure.message)
        if self.finished:
            return
        self._timer.count(step)
        if update.pooled is not None:
            self._rows[update.index] = update.pooled.tobytes()
            self._unsaved.append((update.index, self._rows[update.index]))
            self._cached_tokens += update.cached_tokens

    def fail(self, code: str, message: str) -> None:
        if not self.finished:
            self._failure = Failure(code, message)

    def take_output(self, *, leaving: bool = False) -> tuple[Result | None, bytes | None]:
        if self._last_taken:
            return None, None
        if self.finished:
            self._last_taken = True
            return self._result(), None
        if not self._unsaved or not (leaving or self._saving.has_passed()):
            return None, None
        saved = Progress(
            PROGRESS_VERSION,
            rows=self._unsaved,
            cached_tokens=self._cached_tokens,
            first_metrics=self._timer.metrics,
            adapter=self._lora_digest,
        )
        self._unsaved = []
        return None, msgspec.msgpack.encode(saved)

    def _result(self) -> Result:
        result = Result(
            finished=True,
            error=self._failure,
            model=self._checkpoint.name,
            revision=self._checkpoint.revision,
            lora=self._lora,
            lora_digest=self._lora_digest,
            usage=Usage(prompt_tokens=self.prompt_tokens, cached_tokens=self._cached_tokens),
            metrics=self._timer.final(),
        )
        if self._failure is None:
            data = b"".join(self._rows[index] for index in range(self._count))
            rows = np.frombuffer(data, np.float32).reshape(-1, self._width)
            if self._kept_rows is not None:
                rows = rows[self._kept_rows]
            result.pooled = _compare(rows, self._similarity) if self._similarity else rows
            result.token_counts, result.labels = self._token_counts, self._labels
            result.token_offsets = self._token_offsets
        return result


def _compare(rows: np.ndarray, similarity: str) -> np.ndarray:
    """Returns `[documents, 1]` scores. A distance is negated, so that higher is always more alike."""
    if similarity == "cosine":
        rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    order = {"euclidean": 2, "manhattan": 1}.get(similarity)
    query, documents = rows[0], rows[1:]
    scores = -np.linalg.norm(documents - query, order, axis=1) if order else (documents * query).sum(1)
    return np.asarray(scores[:, None], np.float32)
