"""The main loop of every rank but the first, which runs the plans that rank 0 sends."""

import gc
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from tailrace_engine.checkpoint.files import Checkpoint
from tailrace_engine.config import EngineConfig
from tailrace_engine.kv_transfer.messages import TransferOrders, TransferReport
from tailrace_engine.lora.cache import AdapterCache
from tailrace_engine.lora.messages import Adapter
from tailrace_engine.parallel.channel import Channel, Finish, Hello, Launch, Loaded, Transferred
from tailrace_engine.parallel.network import Network, RankLostError
from tailrace_engine.parallel.rank import Rank, shared_settings
from tailrace_engine.parallel.rendezvous import Rendezvous
from tailrace_engine.parallel.sharding import split_model
from tailrace_engine.step_plan import StepResult

_LEADER = range(1)
_GRACE_SECONDS = 2.0  # for the main thread to notice a loss by itself


def follow(
    checkpoint: Checkpoint, config: EngineConfig, rendezvous: Rendezvous, report: Callable[[str], object]
) -> NoReturn:
    """Ends this process when the group ends. If that was not asked for, `report` is first told why."""
    network, stopping = Network(rendezvous), threading.Event()
    try:
        network.join()
        channel = Channel(network)
        for number in signal.SIGTERM, signal.SIGINT:  # Rank 0 needs this rank until it has drained.
            signal.signal(number, lambda *_: stopping.set())
        threading.Thread(target=_answer_heartbeats, args=(channel,), daemon=True).start()
        channel.wait_sent(channel.send(Hello(shared_settings(checkpoint, config)), _LEADER))
        _serve(checkpoint, config, network, channel)
    except RankLostError as error:
        if stopping.is_set():
            os._exit(0)
        report(str(error))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:600] or type(error).__name__
        with suppress(RuntimeError):
            network.store.set(f"fault/{rendezvous.rank}", reason)
            network.store.get(f"fault/{rendezvous.rank}")  # This waits until the store has it.
        report(reason)
    os._exit(1)  # An orderly exit would wait for transfers that can no longer end.


def _serve(checkpoint: Checkpoint, config: EngineConfig, network: Network, channel: Channel) -> NoReturn:
    shard = split_model(Path(checkpoint.folder), config)[network.rendezvous.rank]
    rank, adapters = Rank(checkpoint, config, shard, network), AdapterCache(config.max_loras)
    gc.freeze()
    channel.wait_sent(channel.send(Loaded(rank.runner.info), _LEADER))
    unfinished: deque[Callable[[], StepResult]] = deque()
    sending: deque[list[Any]] = deque()
    kept: dict[int, Adapter] = {}  # by row, because a runner keeps no adapter alive
    while True:
        result = None
        match channel.receive(0):
            case Launch(plan):
                for new in plan.new_rows:
                    kept.pop(new.row, None)
                    if adapter := new.attached(Adapter):
                        kept[new.row] = adapters.use(adapter)
                        new.attach(kept[new.row])
                finish = rank.launch(plan)
                if shard.stage == 0 and shard.stages > 1:
                    unfinished.append(finish)
                elif plan.attached(TransferOrders):
                    result = finish()
            case Finish():
                result = unfinished.popleft()()
        if result and (report := result.attached(TransferReport)):
            sending.append(channel.send(Transferred(report), _LEADER))
            if len(sending) > shard.stages + 1:  # No more can be in flight, so rank 0 has the oldest.
                channel.wait_sent(sending.popleft())


def _answer_heartbeats(channel: Channel) -> None:
    """Ends a process that is loading, or waiting for a device, when rank 0 has gone."""
    with suppress(RankLostError):
        while True:
            channel.receive_heartbeat(0)
            channel.send_heartbeat(0)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
