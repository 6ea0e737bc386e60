import shlex
import sys

import msgspec
import psutil
import pytest

from benchmarks.report import Report
from benchmarks.serving import benchmark
from benchmarks.targets.openai_server import openai_server
from benchmarks.tests import scripted_peer, scripted_server
from benchmarks.workloads import Job
from tailrace import TailraceError
from tailrace_engine import EngineConfig
from tests.support.workers import assert_all_end

URL = "http://127.0.0.1:{port}"


def peer_command(behaviour, pid_file):
    return shlex.join([sys.executable, scripted_server.__file__, "{port}", behaviour, str(pid_file)])


@pytest.mark.slow
async def test_every_kind_of_target_counts_the_same_work_on_a_cold_cache(tiny_model, tmp_path):
    workload, output, pid_file = tmp_path / "w.jsonl", tmp_path / "out.json", tmp_path / "pids"
    jobs = [Job(list(range(50, 150)), 5), Job([200, 201], 6)]
    workload.write_bytes(msgspec.json.Encoder().encode_lines(jobs))
    earlier = set(psutil.Process().children(recursive=True))
    await benchmark(
        target=("redis", "engine", f"peer={URL} {peer_command('answers', pid_file)}"),
        workload=(str(workload),),
        repeats=2,
        output=output,
        engine=EngineConfig(model=tiny_model, device="cpu", kv_cache_tokens=2048, run_ahead=False),
    )
    rows = msgspec.json.decode(output.read_bytes(), type=Report).rows
    assert [row.target for row in rows] == ["tailrace-redis", "tailrace-engine", "peer"]
    for row in rows:
        counts = [(each.prompt_tokens, each.output_tokens, each.cached_tokens) for each in row.rounds]
        assert counts == [(102, 11, 0)] * 2
        assert row.startup_seconds is not None
    assert rows[-1].peak_memory_bytes > scripted_server.HELPER_BYTES
    assert set(psutil.Process().children(recursive=True)) <= earlier
    assert_all_end(map(int, pid_file.read_text().split()))


async def test_a_token_without_text_is_a_delivery_and_an_end_marker_is_not(tmp_path):
    async with openai_server(URL, peer_command("answers", tmp_path / "pids")) as send:
        (trace,) = await send([Job([1, 2, 3], 5)], {})
    assert (len(trace.deliveries), trace.output_tokens, trace.prompt_tokens) == (5, 5, 3)


async def test_a_failing_target_is_reported_and_the_others_still_run(tiny_model, workload_file, tmp_path):
    output = tmp_path / "out.json"
    commands = {name: peer_command(name, tmp_path / name) for name in ("stops-early", "refuses", "answers")}
    commands["dies"] = f"{shlex.quote(sys.executable)} -c 'exit(\"no weights\")'"
    with pytest.raises(TailraceError, match="failed: stops-early, refuses, dies"):
        await benchmark(
            target=tuple(f"{name}={URL} {command}" for name, command in commands.items()),
            workload=(workload_file,),
            output=output,
            engine=EngineConfig(model=tiny_model),
        )
    report = msgspec.json.decode(output.read_bytes(), type=Report)
    assert [row.target for row in report.rows] == ["answers"]
    assert "asks for 5, but the target read 3 and gave 4" in report.failures["stops-early"]
    assert "HTTP 400" in report.failures["refuses"]
    assert "no weights" in report.failures["dies"]


async def test_a_script_gets_the_jobs_with_telemetry_off(tiny_model, workload_file, tmp_path):
    output = tmp_path / "out.json"
    with pytest.raises(TailraceError, match="failed: dies"):
        await benchmark(
            target=tuple(f"{name}={scripted_peer.COMMAND} {name}" for name in ("dies", "generates")),
            workload=(workload_file,),
            output=output,
            engine=EngineConfig(model=tiny_model),
        )
    report = msgspec.json.decode(output.read_bytes(), type=Report)
    assert [(row.target, row.median.tokens_per_second) for row in report.rows] == [("generates", 11 / 0.5)]
    assert "telemetry is off" in report.failures["dies"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": ("vllm",)}, "--target must be"),
        ({"workload": ("mixd",)}, "'mixd' is not one of single, mixed"),
        ({"sampling": "top_p=1"}, "--sampling must be a JSON object"),
    ],
)
async def test_a_bad_option_is_refused_by_name(tiny_model, options, message):
    with pytest.raises(TailraceError, match=message):
        await benchmark(engine=EngineConfig(model=tiny_model), **options)
