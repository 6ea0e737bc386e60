"""Groups of ranks behind the queue: how they start, where they listen, and how they end."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import msgspec
import psutil
import pytest

from tailrace.wire.errors import TailraceError
from tailrace_engine import EngineConfig
from tailrace_engine.parallel.network import Network
from tailrace_engine.parallel.rendezvous import Rendezvous, torchrun_rendezvous
from tests.support.engines import ask
from tests.support.raw_queue import KEYS, joined, token_request
from tests.support.redis import eventually, wait_until
from tests.support.step_gate import StepGate
from tests.support.workers import WorkerProcess, descendants, is_running

SAMPLING = {"temperature": 1.0, "seed": 5, "ignore_eos": True, "max_tokens": 80}
PROMPTS = {"long": list(range(3, 60)), "short": [9, 8, 7]}


async def submit(queue, name):
    body = msgspec.msgpack.encode(token_request(PROMPTS[name], **SAMPLING))
    await queue.redis.xadd(KEYS.requests, {"id": name, "body": body})


async def assert_undisturbed(queue, rig, name):
    entries = await queue.finished(name)
    assert joined(entries, "token_ids") == rig.one(ask(PROMPTS[name], **SAMPLING)).outputs[0].token_ids
    return entries[-1]["metrics"]


def assert_loopback_only(pids):
    for pid in pids:
        sockets = psutil.Process(pid).net_connections()
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


async def assert_all_end(pids):
    await eventually(lambda: not any(map(is_running, pids)), seconds=60)


async def test_when_a_rank_is_killed_the_group_exits_and_another_gives_the_same_tokens(
    queue, redis_url, model, rig
):
    with (
        StepGate() as gate,
        WorkerProcess(redis_url, model, pipeline_parallel=2, lease_seconds=600, gate=gate) as broken,
        WorkerProcess(redis_url, model, pipeline_parallel=2, name="survivor") as survivor,
    ):
        await broken.ready()
        await survivor.ready()
        ranks = descendants(broken.pid)
        assert len(ranks) == 2
        assert_loopback_only(ranks)
        peers = {s.raddr.port for s in psutil.Process(ranks[1]).net_connections() if s.raddr}
        assert peers
        assert urlsplit(redis_url).port not in peers

        survivor.send_signal(signal.SIGSTOP)
        for name in PROMPTS:
            await submit(queue, name)
            await gate.allow_until(partial(queue.redis.exists, KEYS.progress(name)))
        os.kill(ranks[1], signal.SIGKILL)
        gate.open()
        assert await broken.exited() == 1
        assert "rank 1 died: Killed" in broken.log_text
        await assert_all_end(ranks)

        survivor.send_signal(signal.SIGCONT)
        for name in PROMPTS:  # long before the leases would lapse
            metrics = await assert_undisturbed(queue, rig, name)
            assert (metrics["worker"], metrics["attempts"]) == ("survivor", 2)

        ranks = descendants(survivor.pid)
        os.kill(ranks[1], signal.SIGSTOP)  # so that it cannot end by noticing anything
        survivor.kill()
        await assert_all_end(ranks)


async def test_an_idle_group_exits_when_it_loses_a_rank(redis_url, model):
    with WorkerProcess(redis_url, model, tensor_parallel=2) as worker:
        await worker.ready()
        ranks = descendants(worker.pid)
        assert_loopback_only(ranks)
        os.kill(ranks[1], signal.SIGKILL)
        assert await worker.exited() == 1
        assert "rank 1 died" in worker.log_text


@contextmanager
def torchrun(folder, node, nodes, *flags):
    """The agents meet in a file and leave the store to rank 0, so nothing listens beyond loopback."""
    command = [
        *(
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nnodes={nodes}",
            f"--nproc-per-node={2 // nodes}",
        ),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint={folder / 'meeting'}", "--rdzv-conf=store_type=file"),
        *("--local-addr=127.0.0.1", "-m", "tailrace", "worker", *flags),
    ]
    log = folder / f"log-{node}"
    with log.open("wb") as output:
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        agent = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        yield agent, log
    finally:
        for pid in descendants(agent.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        agent.kill()
        agent.wait()
        print(log.read_text()[-4000:], file=sys.stderr)


@pytest.mark.slow
async def test_torchrun_joins_ranks_as_if_on_two_hosts_and_a_signal_drains_them(
    queue, redis_url, model, rig, tmp_path
):
    flags = f"--redis={redis_url}", f"--model={model}", "--device=cpu", "--pipeline-parallel=2", "--threads=1"
    with torchrun(tmp_path, 0, 2, *flags) as one, torchrun(tmp_path, 1, 2, *flags) as other:
        agents, logs = zip(one, other, strict=True)

        def logged(text):
            return any(text in log.read_text() for log in logs)

        await eventually(lambda: logged('"ready"') or any(a.poll() is not None for a in agents), seconds=180)
        ranks = [pid for agent in agents for pid in descendants(agent.pid)]
        assert len(ranks) == 3  # the worker, its core, and rank 1
        assert_loopback_only(ranks)
        await submit(queue, "long")
        await queue.started("long")
        for agent in agents:
            agent.terminate()
        assert (await assert_undisturbed(queue, rig, "long"))["attempts"] == 1
        await assert_all_end(ranks)
        assert logged('"stopped"')
        assert not logged('"level": "error"')


@pytest.mark.slow
def test_ranks_at_an_agents_store_all_exit_over_a_mistake_on_one_and_meet_again(redis_url, model):
    """The store outlives the first group, and an agent counts only the restarts that began on its host."""
    agent = Network(Rendezvous(world_size=2, local_world_size=2, serves_store=True))
    shared = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True", "WORLD_SIZE": "2"}
    shared |= {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(agent.store_port)}

    def start(rank, restarts=0, **options):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "TORCHELASTIC_RESTART_COUNT": str(restarts)}
        return WorkerProcess(redis_url, model, pipeline_parallel=2, env=shared | own, **options)

    mistakes = [
        ({"device": "abacus"}, "rank 1 failed: --device must be"),  # while rank 0 waits to link the stages
        ({"max_seqs": 5}, "the ranks differ in --max-seqs: rank 0 has 4, and rank 1 has 5"),
    ]
    for restarts, (mistake, reason) in enumerate(mistakes):
        with start(0, max_seqs=4) as first, start(1, restarts, **{"max_seqs": 4} | mistake) as second:
            wait_until(lambda: None not in (first.exit_status, second.exit_status), seconds=180)
            assert (first.exit_status, second.exit_status) == (1, 1)
            assert reason in first.log_text


def test_a_rank_that_dies_before_it_connects_is_named(rig, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(TailraceError, match="rank 1 exited with status 1"):
        rig.core(pipeline_parallel=2)


@pytest.mark.parametrize(
    ("local_ranks", "agent_serves", "host"),
    [(2, False, "127.0.0.1"), (2, True, "first.invalid"), (1, False, "first.invalid")],
)
def test_under_torchrun_on_one_host_rank_0_serves_on_loopback(monkeypatch, local_ranks, agent_serves, host):
    variables = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": agent_serves}
    variables |= {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": local_ranks}
    for name, value in (variables | {"MASTER_ADDR": "first.invalid", "MASTER_PORT": 1}).items():
        monkeypatch.setenv(name, str(value))
    assert torchrun_rendezvous(EngineConfig(pipeline_parallel=2)).store_host == host


def test_gloo_s_interface_may_be_a_list_as_in_torch_and_an_unknown_one_is_named(monkeypatch):
    network = Network(Rendezvous(world_size=2, local_world_size=1, serves_store=True))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,lo")
    assert network.group("listed", 0, 1).size() == 1
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "abacus0")
    with pytest.raises(TailraceError, match=r"abacus0.* set GLOO_SOCKET_IFNAME"):
        network.group("unknown", 0, 1)


def test_torchrun_must_start_as_many_ranks_as_the_split_needs(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "3"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TailraceError, match="need 4 ranks, but torchrun started 3"):
        torchrun_rendezvous(EngineConfig(pipeline_parallel=2, tensor_parallel=2))
