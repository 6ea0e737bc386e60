import pytest

from benchmarks.targets.spec import TargetSpec, parse_targets
from tailrace import TailraceError
from tailrace_engine import EngineConfig

KINDS = ("redis", "script", "URL")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("redis", ("tailrace-redis", "redis", [])),
        ("redis --threads=1", ("tailrace-redis --threads=1", "redis", ["--threads=1"])),
        ("one thread=redis --threads=1", ("one thread", "redis", ["--threads=1"])),
        ("peer=script 'my python' A=b", ("peer", "script", ["my python", "A=b"])),
        ("peer=http://127.0.0.1:{port} serve", ("peer", "http://127.0.0.1:{port}", ["serve"])),
    ],
)
def test_a_target_has_a_name_a_kind_and_arguments(text, expected):
    assert parse_targets([text], KINDS, "") == [TargetSpec(*expected)]


def test_a_targets_own_options_replace_only_those_that_they_name():
    base = EngineConfig(model="m", threads=2, max_seqs=5, deterministic=True)
    spec = TargetSpec.parse("redis --quantization int8 --threads=1 --no-deterministic", KINDS, "")
    assert spec.engine_config(base) == EngineConfig(model="m", threads=1, max_seqs=5, quantization="int8")


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["engine"], "must be as shown"),
        (["script python"], "must be as shown"),
        (["peer=script"], "must be as shown"),
        (["peer="], "must be as shown"),
        (["peer=script 'open"], "No closing quotation"),
        (["redis", "redis"], "two targets are named 'tailrace-redis'"),
        (["redis --quantization int3"], "int3"),
        (["redis --thread-count 1"], "--thread-count"),
    ],
)
def test_a_bad_target_is_refused_with_the_reason(texts, message):
    with pytest.raises(TailraceError, match=message):
        [spec.engine_config(EngineConfig()) for spec in parse_targets(texts, KINDS, "as shown")]
