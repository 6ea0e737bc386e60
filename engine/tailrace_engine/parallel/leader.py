"""Rank 0: the `Runner` that stands for a whole group, and its watch over the other ranks."""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from tailrace.wire.errors import TailraceError
from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_transfer.messages import TransferReport, merge_reports
from tailrace_engine.lora.cache import AdapterCache
from tailrace_engine.lora.messages import Adapter, AdapterTargets
from tailrace_engine.messages import CoreInfo
from tailrace_engine.parallel.channel import Channel, Finish, Hello, Launch, Loaded, Transferred
from tailrace_engine.parallel.network import POLL_SECONDS, Network, RankLostError
from tailrace_engine.parallel.processes import LocalRanks
from tailrace_engine.parallel.rank import GREEDY, Rank, first_gpu, shared_settings
from tailrace_engine.parallel.rendezvous import Rendezvous, torchrun_rendezvous
from tailrace_engine.parallel.sharding import split_model
from tailrace_engine.step_plan import NewRow, StepPlan, StepResult

_HEARTBEAT_SECONDS = 0.5
_DIAGNOSIS_SECONDS = 10.0


class Followers:
    """Starts the other ranks, unless torchrun has, and watches them. `lost` says why the group broke up."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        self.ranks, self.local = range(1, rendezvous.world_size), LocalRanks()
        self.lost: Future[str] = Future()
        self.network = Network(rendezvous, lambda: self.lost.done() or bool(self.local.deaths()))
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="rank-watcher", daemon=True)

    def start_here(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        rendezvous = replace(self.network.rendezvous, store_port=self.network.store_port, serves_store=False)
        for rank in self.ranks:
            self.local.start(checkpoint, config, replace(rendezvous, rank=rank, local_rank=rank))

    def connect(self) -> Channel:
        try:
            self.network.wait_for_ranks()
            self._channel = self.network.unless_lost(lambda: Channel(self.network))
        except RankLostError as error:
            raise TailraceError(self._explain(str(error))) from error
        self._watcher.start()
        return self._channel

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Raises `TailraceError` if a rank is lost by the end of the block, whose results are then void."""
        if self.lost.done():
            raise TailraceError(self.lost.result())
        try:
            yield
        except RankLostError:
            if not wait([self.lost], _DIAGNOSIS_SECONDS).done:
                raise
        if self.lost.done():
            raise TailraceError(self.lost.result())

    def close(self) -> None:
        self._closed.set()
        self.local.kill()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(_DIAGNOSIS_SECONDS)

    def _watch(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            for rank in self.ranks:
                try:
                    self._channel.send_heartbeat(rank)
                    self._channel.receive_heartbeat(rank)
                except RankLostError:
                    if not self._closed.wait(POLL_SECONDS):  # A process closes its sockets before it dies.
                        self.lost.set_result(self._explain(f"rank {rank} has gone, or stopped answering"))
                        self.local.kill()
                        self.network.abort()
                    return

    def _explain(self, symptom: str) -> str:
        store = self.network.store
        with suppress(RuntimeError):
            for rank in self.ranks:
                if store.check([f"fault/{rank}"]):
                    return f"rank {rank} failed: {store.get(f'fault/{rank}').decode()}"
        return [*self.local.deaths(), symptom][0]


class GroupRunner:
    """The ranks that it started end when it is closed or collected, or when this process ends."""

    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        shard = split_model(Path(checkpoint.folder), config)[0]
        given = torchrun_rendezvous(config)
        rendezvous = given or Rendezvous(
            world_size=config.ranks, local_world_size=config.ranks, serves_store=True
        )
        _check_rendezvous(rendezvous, config)
        self.followers = followers = Followers(rendezvous)
        self.close = weakref.finalize(self, followers.close)
        self._adapters = AdapterCache(config.max_loras)
        # The other ranks that run the LM head.
        self._head_ranks = range(1, shard.tp_size if shard.stages > 1 else 1)
        try:
            if not given:
                followers.start_here(checkpoint, config)
            self._channel = followers.connect()
            with followers.guard():
                self._compare(Hello(shared_settings(checkpoint, config)))
                self._rank = Rank(checkpoint, config, shard, followers.network)
                self.info = self._agree_on_sizes(shard.stages)
        except BaseException:
            self.close()
            raise
        self.kv, self.caches = self._rank.runner.kv, self._rank.runner.caches

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        started, channel = time.perf_counter(), self._channel
        with self.followers.guard():
            rows = [self._row_for_followers(new) for new in plan.new_rows]
            sending = channel.send(Launch(replace(plan, new_rows=rows, token_masks={})), self.followers.ranks)
            finish = self._rank.launch(plan)

        def wait() -> StepResult:
            with self.followers.guard():
                if self._head_ranks:
                    sending.extend(channel.send(Finish(), self._head_ranks))
                result = finish()
                channel.wait_sent(sending)
                if own := result.attached(TransferReport):
                    reports = [channel.expect(Transferred, rank).report for rank in self.followers.ranks]
                    result.attach(merge_reports([own, *reports]))
            if self.info.stages > 1:
                sampling_seconds = result.execute_seconds - result.forward_seconds
                result.execute_seconds = time.perf_counter() - started
                result.forward_seconds = result.execute_seconds - sampling_seconds
            return result

        return wait

    def _row_for_followers(self, new: NewRow) -> NewRow:
        """A request's options, code and media stay on rank 0, and an adapter's weights are sent only once.

        Every rank puts the same adapters, in the same order, in a cache of the same size.
        """
        zeros = [
            replace(each, digest=b"", content=np.zeros((each.length, 1), np.float32), kind="embeddings")
            for each in new.placeholders
        ]
        row = replace(new, params=GREEDY, seed=0, placeholders=tuple(zeros), attachments={})
        if adapter := new.attached(Adapter):
            row.attach(
                Adapter(adapter.digest, None, None) if self._adapters.keeps(adapter.digest) else adapter
            )
            self._adapters.use(adapter)
        return row

    def _compare(self, own: Hello) -> None:
        for rank in self.followers.ranks:
            theirs = self._channel.expect(Hello, rank)
            for name, value in own.settings.items():
                if theirs.settings.get(name) != value:
                    raise TailraceError(
                        f"the ranks differ in {name}: rank 0 has {value}, and rank {rank} has "
                        f"{theirs.settings.get(name)}; start them with the same model and options"
                    )

    def _agree_on_sizes(self, stages: int) -> CoreInfo:
        """A block's number means the same on every rank, so the smallest cache decides."""
        infos = [self._rank.runner.info]
        infos += [self._channel.expect(Loaded, rank).info for rank in self.followers.ranks]
        agreed = replace(
            infos[0],
            stages=stages,
            context_limit=min(info.context_limit for info in infos),
            kv_blocks=min(info.kv_blocks for info in infos),
            max_seqs=min(info.max_seqs for info in infos),
            blocks_per_state=max(info.blocks_per_state for info in infos),
            swap_blocks=min(info.swap_blocks for info in infos),
            transfer_blocks=min(info.transfer_blocks for info in infos),
        )
        by_rank = [own.targets for info in infos if (own := info.attached(AdapterTargets))]
        agreed.attach(AdapterTargets(sum(by_rank, ())))
        return agreed


def _check_rendezvous(rendezvous: Rendezvous, config: EngineConfig) -> None:
    if rendezvous.rank:
        raise TailraceError(f"this is torchrun's rank {rendezvous.rank}, which must run `tailrace worker`")
    first = first_gpu(config)
    if first is not None and first + rendezvous.local_world_size > torch.cuda.device_count():
        raise TailraceError(
            f"the {rendezvous.local_world_size} ranks on this host need a GPU each, from cuda:{first}, "
            f"but torch sees {torch.cuda.device_count()}"
        )
