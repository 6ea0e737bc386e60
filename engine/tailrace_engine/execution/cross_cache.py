"""The keys and values of encoded windows of sound, in paged blocks apart from the decoder's own."""

from collections import OrderedDict

import numpy as np
import torch

from tailrace.errors import TailraceError
from tailrace_engine.config import EngineConfig
from tailrace_engine.core_messages import AudioWindow
from tailrace_engine.execution import host_memory
from tailrace_engine.models import Model
from tailrace_engine.models.conditions import Conditions, CrossAttention
from tailrace_engine.models.whisper import SoundEncoder
from tailrace_engine.scheduling.step_plan import NewRow, Span
from tailrace_kernels.interface import Kernels
from tailrace_kernels.staging import stage, upload


class CrossCache:
    """Holds `windows`, at least one for each row, and drops the least recently used.

    A window is found by its digest, so samples share it, and so do a sequence's times before and after a
    preemption. If it has gone meanwhile, it is encoded again to the same bits.
    """

    def __init__(self, model: Model, encoder: SoundEncoder, kernels: Kernels, windows: int) -> None:
        self._encoder, self._device, self._positions = encoder, kernels.device, encoder.window_positions
        blocks = -(-self._positions // kernels.block_size)
        self._kv = model.allocate_kv(windows * blocks)
        self._table = torch.arange(windows * blocks, dtype=torch.int32, device=self._device).view(windows, -1)
        self._slots_each = blocks * kernels.block_size
        self._held: OrderedDict[bytes, int] = OrderedDict()  # digest: its row of the table
        self._by_row: dict[int, AudioWindow] = {}
        rows = self._table.new_zeros(windows + 1)  # with the runner's spare row
        self._attention = CrossAttention(self._kv, self._table, rows, self._positions)

    def set_row(self, new: NewRow) -> None:
        assert new.extras.audio is not None
        self._by_row[new.row] = new.extras.audio

    def prepare(self, spans: list[Span], conditions: Conditions) -> None:
        windows = [self._by_row[span.row] for span in spans]
        for window in windows:  # first, so that making room drops none of this step's
            if window.digest in self._held:
                self._held.move_to_end(window.digest)
        if held := [self._hold(window) for window in windows]:
            rows = np.full(len(self._attention.rows), held[0])  # Padding then reads a written window.
            rows[[span.row for span in spans]] = held
            self._attention.rows.copy_(stage(rows, np.int32, self._device), non_blocking=True)
        conditions.cross_attention = self._attention

    def _hold(self, window: AudioWindow) -> int:
        if window.digest not in self._held:
            is_full = len(self._held) == len(self._table)
            row = self._held.popitem(last=False)[1] if is_full else len(self._held)
            self._held[window.digest] = row
            slots = row * self._slots_each + torch.arange(self._positions, device=self._device)
            self._encoder.encode(upload(window.samples, np.float32, self._device), self._kv, slots)
        return self._held[window.digest]


def sequences_that_fit(each: int, device: torch.device, config: EngineConfig, usual: int) -> int:
    """Settles `max_seqs`, when each sequence needs `each` bytes for a window's blocks and its own."""
    if device.type == "cpu":
        free = host_memory.available_bytes()
        share = free * config.cpu_memory_fraction
    else:
        (free, total), fraction = torch.cuda.mem_get_info(), config.gpu_memory_fraction
        share = min(free * fraction, total * fraction - torch.cuda.memory_reserved())
    max_seqs = config.max_seqs or max(1, min(usual, int(share) // each))
    if max_seqs * each > free:
        raise TailraceError(
            f"{max_seqs} sequences with their sound need {max_seqs * each >> 20} MiB, but {free >> 20} MiB "
            "are free: lower --max-seqs, or use a smaller model"
        )
    return max_seqs
