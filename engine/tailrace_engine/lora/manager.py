"""Resolves an adapter's name or source to its weights."""

import os
from pathlib import Path

from tailrace.redis_io.keys import is_valid_name
from tailrace.safe_text import excerpt
from tailrace.wire.adapters import AdapterRecord, unknown_adapter
from tailrace.wire.errors import TailraceError
from tailrace.wire.messages import NAME_RULE
from tailrace_engine.checkpoint.files import download
from tailrace_engine.config import EngineConfig
from tailrace_engine.lora.cache import AdapterCache
from tailrace_engine.lora.messages import Adapter, AdapterTargets
from tailrace_engine.lora.peft import CONFIG_FILE, WEIGHTS_FILE, read_adapter
from tailrace_engine.lora.slots import LoraSlots
from tailrace_engine.messages import CoreInfo


class LoraManager:
    """`read` and `weights` may be slow, are thread-safe, and raise `TailraceError` with the reason."""

    def __init__(self, config: EngineConfig, info: CoreInfo) -> None:
        self.cache, self.slots = AdapterCache(config.max_loras), LoraSlots(config.max_loras)
        self._targets = (info.attached(AdapterTargets) or AdapterTargets(())).targets
        self._max_rank, self._is_sharded = config.max_lora_rank, config.tensor_parallel > 1
        self.named = {name: self.read(name, source) for name, source in config.lora_sources.items()}

    def read(self, name: str, source: str) -> AdapterRecord:
        """Validate the files at `source`, and return a record that pins their exact contents."""
        if not is_valid_name(name):
            raise TailraceError(f"an adapter's name must be {NAME_RULE}, not '{excerpt(name)}'")
        adapter, exact_source = self._read(name, source)
        return AdapterRecord(name=name, source=exact_source, digest=self.cache.use(adapter).digest)

    def weights(self, record: AdapterRecord) -> Adapter:
        if adapter := self.cache.find(record.digest):
            return adapter
        adapter, _ = self._read(record.name, record.source)
        if adapter.digest != record.digest:
            raise TailraceError(
                f"the files of adapter '{record.name}' in {record.source} are not those that were loaded: "
                "restore them, or load it again"
            )
        return self.cache.use(adapter)

    def record(self, name: str) -> AdapterRecord:
        if not isinstance(name, str) or name not in self.named:
            raise unknown_adapter(name, self.named)
        return self.named[name]

    def _read(self, name: str, source: str) -> tuple[Adapter, str]:
        try:
            if self._is_sharded:
                raise TailraceError("adapters do not work with --tensor-parallel; use --pipeline-parallel")
            if not self._targets:
                raise TailraceError("this model takes no adapters")
            folder, exact_source = _locate(source)
            return read_adapter(folder, self._targets, self._max_rank), exact_source
        except (TailraceError, OSError) as error:
            raise TailraceError(
                f"cannot load adapter '{name}' from '{excerpt(source, 200)}': {excerpt(str(error), 600)}"
            ) from error


def _locate(source: str) -> tuple[Path, str]:
    path = Path(os.path.expanduser(source))
    if source and path.is_dir():
        return path, str(path.resolve())
    if source.startswith((".", "/", "~")) or path.exists():
        raise TailraceError(f"it is not a folder; give the one that has {CONFIG_FILE}, or a hub name")
    repository, _, revision = source.partition("@")
    folder = download(repository, revision or None, CONFIG_FILE, [WEIGHTS_FILE])
    return folder, f"{repository}@{folder.name}"
