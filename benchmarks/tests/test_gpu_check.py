import json
import os
import platform
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from redis import Redis

from benchmarks import step_preparation
from benchmarks.gpu_check import bundle, kernel_checks, option_checks, pack
from benchmarks.gpu_check.__main__ import build_parser
from benchmarks.gpu_check.accuracy import against_transformers, assert_same
from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.catalogue import PARTS
from benchmarks.gpu_check.family_checks import Family
from benchmarks.gpu_check.isolation import Isolated
from benchmarks.gpu_check.run import Report, run_checks
from benchmarks.gpu_check.subjects import Subject, generate, request
from tailrace.redis_io.private_redis import PrivateRedis
from tests.support.redis import wait_until
from tests.support.workers import is_running

SCRIPT = Path(__file__).parents[2] / "scripts/gpu-check"
FAULTY = "benchmarks.tests.faulty_checks"
FAMILY_PARTS = ["families", "family-bits"]
PYTHON = "{}.{}".format(*sys.version_info)


def run_script(folder, *arguments):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    command = [SCRIPT, "--work", "work", *arguments]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    report = folder / "gpu-check.json"
    return run, json.loads(report.read_text() or '{"checks": null}')["checks"] if report.exists() else None


def assert_passes(folder, parts, *arguments, but=()):
    run, checks = run_script(folder, "--tiny", "--jobs", "1", *parts, *arguments)
    assert run.returncode == 0, run.stdout + run.stderr
    names = ["machine", *(name for part in parts for name in PARTS[part].checks if name not in but)]
    assert {name: check["status"] for name, check in checks.items()} == dict.fromkeys(names, "passed")
    return {name: check["figures"] for name, check in checks.items()}


@pytest.mark.slow
def test_the_main_job_passes_on_the_interpreted_kernels(tmp_path):
    """The 8B model's throughput is left out, since it differs from the other's only in its sizes."""
    figures = assert_passes(tmp_path, ["main"], "--only", "(?<!8b)$", but=["main/throughput/8b"])
    assert all(0 < count < 6 for count in figures["main/resume"]["tokens_before_the_kill"])
    assert len(figures["main/throughput/0.6b"]["times_as_fast"]) == 2


@pytest.mark.slow
def test_the_other_parts_pass_in_the_tiny_mode_and_measure_every_target(tmp_path):
    figures = assert_passes(tmp_path, [part for part in PARTS if part not in ("main", *FAMILY_PARTS)])
    targets = [target for each in figures.values() for target in each.get("targets", {}).values()]
    wanted = ["< 0.1", ">= 0.75", "< 0.03", ">= 0.65", "< 0.03", ">= 0.8", ">= 0.8"]
    assert [(target["wanted"], target["met"]) for target in targets] == [(bound, None) for bound in wanted]


@pytest.mark.slow
def test_every_family_passes_in_the_tiny_mode(tmp_path):
    figures = assert_passes(tmp_path, FAMILY_PARTS)
    assert list(figures["families/deepseek-v3"]) == ["with no choice", "choosing experts"]
    assert not list(tmp_path.glob("work/*/*.safetensors"))


def test_the_median_forgives_one_token_gone_astray_but_not_a_router_that_takes_too_few_experts(tmp_path):
    with torch.no_grad():
        subject = Family(Bench(True, str(tmp_path)), "qwen3-30b-a3b")
        asked = [request([5, 6, 7], max_tokens=8, logprobs=1)]
        results, model = generate(subject.engine(), asked), subject.reference()
        results[0].outputs[0].logprobs.logprobs[-1] += 0.5
        against_transformers(model, asked, results, median=True)
        with pytest.raises(AssertionError, match="largest_error"):
            against_transformers(model, asked, results)
        model.model.layers[-1].mlp.gate.top_k -= 1
        with pytest.raises(AssertionError, match="median_error"):
            against_transformers(model, asked, results, median=True)


def test_attention_that_loses_one_tile_of_a_long_context_is_caught_in_bfloat16():
    values = torch.randn(4000, 128, generator=torch.Generator().manual_seed(0))
    whole, cut = (part.mean(dim=0, keepdim=True).bfloat16() for part in (values, values[:-32]))
    with pytest.raises(AssertionError, match="off by"):
        kernel_checks.attention_error(cut, whole)


def test_a_wrong_context_an_ignored_penalty_and_a_changed_bit_are_caught(tmp_path):
    with torch.no_grad():  # which also undoes the bench's switching gradients off
        subject = Subject(Bench(True, str(tmp_path)), "llama")
        options = {"max_tokens": 8, "logprobs": 1}
        asked = [request([5, 6, 7], **options)]
        results, again = generate(subject.engine(), 2 * asked)
        with pytest.raises(AssertionError, match="too far from transformers"):
            against_transformers(subject.reference(), [request([5, 9, 7], **options)], [results])
        biased = [request([5, 6, 7], logit_bias={8: 20.0}, **options)]
        with pytest.raises(AssertionError, match="short of the best"):
            against_transformers(subject.reference(), biased, [results], process=option_checks._penalized)
    again.outputs[0].logprobs.logprobs[-1] += 1e-7
    with pytest.raises(AssertionError, match="at 7"):
        assert_same([again], [results], "changed")


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    run, checks = run_script(tmp_path, "--only", "norm")
    assert run.returncode == 1
    assert "sees no GPU" in run.stdout
    assert [check["status"] for check in checks.values()] == ["failed", "not run"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--only", "nothing"], 2, "matches none of"),
        (["--only", "("], 2, "regular"),
        (["mian"], 2, "no part 'mian'"),
        (["--jobs", "0"], 2, "--jobs must be"),
        (["--report", "a/b"], 2, "cannot write"),
        (["--pack", "--python", "312"], 2, "such as 3.12"),
        (["--pack", str(SCRIPT.parent)], 1, "other than a bundle"),
        (["--bundle", "missing"], 1, "not a whole bundle"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(tmp_path, arguments, status, message):
    run, checks = run_script(tmp_path, *arguments)
    assert (run.returncode, checks) == (status, None)
    assert message in run.stderr


@pytest.mark.parametrize(
    ("fault", "error"), [("raises", "ZeroDivisionError"), ("crashes", "ended with status 200")]
)
def test_an_error_or_a_crash_fails_only_its_own_check_which_keeps_its_figures(fault, error):
    with Isolated("builtins:int", [200]) as isolated:
        failed = isolated.call(f"{FAULTY}:{fault}", [], 100, lambda _: None)
        after = isolated.call(f"{FAULTY}:passes", [], 100, lambda _: None)
    assert (failed["status"], failed["figures"]) == ("failed", {"early": 1})
    assert error in failed["error"]
    assert (after["status"], after["figures"]) == ("passed", {"given": 200})


def test_a_part_ends_at_its_deadline_with_all_that_its_checks_started_and_a_saved_report(tmp_path):
    assert build_parser().get_default("seconds") < 9 * 60
    checks = {name: (f"{FAULTY}:hangs", str(tmp_path / "report")) for name in ("a", "b", "late")}
    report = Report(tmp_path / "report", list(checks), True, time.monotonic())
    with Isolated("builtins:int", [1]) as first, Isolated("builtins:int", [1]) as second:
        for lane in first, second:  # so that the deadline does not include their start
            lane.call(f"{FAULTY}:passes", [], 100, lambda _: None)
        run_checks(checks, [first, second], report, time.monotonic() + 3, 100)
        *hung, late = json.loads((tmp_path / "report").read_text())["checks"].values()
        assert late == {"status": "not run"}
        for check in hung:
            assert (check["status"], check["figures"]["report_exists"]) == ("failed", True)
            assert "did not end" in check["error"]
            assert any(line.endswith("in hangs") for line in check["logs"]["stacks"])
            wait_until(lambda pid=check["figures"]["started"]: not is_running(pid))


def write_wheel(folder, name, version, *needs):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version}")
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        lines += [f"Requires-Dist: {need}" for need in needs]
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines) + "\n")


@pytest.mark.slow
def test_a_bundle_has_what_the_hosts_python_needs_and_a_redis_that_uses_no_library_of_the_host(
    tmp_path, monkeypatch
):
    (index := tmp_path / "index").mkdir()
    needs = ["Large", "fast; extra == 'quick'", "unasked; extra == 'docs'", "old; python_version < '3.10'"]
    write_wheel(index, "first", 1, *needs, "second<2")
    for name, version in ("second", 1), ("second", 2), ("fast", 1):
        write_wheel(index, name, version)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setattr(pack, "_project_needs", lambda: ["first[quick]", "second"])
    pack.pack(folder := tmp_path / "bundle", PYTHON, host_has=["large"])
    assert sorted(path.name[:-17] for path in folder.glob("*.whl")) == ["fast-1", "first-1", "second-1"]

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    monkeypatch.setenv("PATH", os.environ["PATH"])
    bundle.activate(folder, tmp_path)
    assert subprocess.check_output([sys.executable, "-c", "import second; print(second.VERSION)"]) == b"1\n"
    with PrivateRedis() as server, Redis.from_url(server.url) as redis:
        mapped = [each.path for each in psutil.Process(redis.info()["process_id"]).memory_maps()]
    libraries = [path for path in mapped if ".so" in path]
    assert libraries
    assert all(Path(path).is_relative_to(tmp_path) for path in libraries), libraries


def test_a_bundle_for_another_python_is_refused(tmp_path):
    (tmp_path / bundle.MANIFEST).write_text(json.dumps({"python": "3.9", "machine": platform.machine()}))
    with pytest.raises(bundle.BundleError, match=f"--python {PYTHON}"):
        bundle.activate(tmp_path, tmp_path)


@pytest.mark.parametrize(("bundle_mib", "checkout_mib"), [(55, 0), (50, 14)])
def test_a_bundle_that_is_too_large_alone_or_with_the_checkout_is_refused(tmp_path, bundle_mib, checkout_mib):
    (wheel := tmp_path / "huge.whl").touch()
    os.truncate(wheel, (bundle_mib << 20) - 1)
    assert pack.check_size(tmp_path, checkout_mib << 20) == (bundle_mib << 20) - 1
    os.truncate(wheel, bundle_mib << 20)
    with pytest.raises(bundle.BundleError, match=r"--host-has.*huge\.whl"):
        pack.check_size(tmp_path, checkout_mib << 20)


def test_the_step_benchmark_times_both_paths_and_labels_its_stand_in(capsys):
    step_preparation.benchmark(sequences=5, prompt_tokens=40, steps=20)
    title, *lines = capsys.readouterr().out.splitlines()
    assert "stand-in" in title
    assert [line.partition(",")[0] for line in lines] == ["graphs", "graphs", "eager", "eager"]
