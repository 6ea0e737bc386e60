"""Whatever a parser is given, it accepts it or raises an error of ours, in bounded memory and time.

TAILRACE_TEST_SEED picks other inputs, and TAILRACE_TEST_FUZZ_SCALE multiplies their number.
"""

import json
import os
import subprocess
import sys

import pytest

from tailrace_engine.checkpoint.files import resolve
from tests.support.checkpoints import WHISPER
from tests.support.gemma3_vision import save_random_gemma3
from tests.support.images import save_random_smolvlm
from tests.support.pooling import save_random
from tests.support.qwen_vl import save_random_qwen_vl
from tests.support.seq2seq import SUMMARIZING, save_seq2seq
from tests.support.workers import REPOSITORY

SEED = os.environ.get("TAILRACE_TEST_SEED", "0")
SCALE = int(os.environ.get("TAILRACE_TEST_FUZZ_SCALE", "1"))
# A thread's heap and stack count against the cap, so their number must not follow the host's cores.
FEW_THREADS = {"MALLOC_ARENA_MAX": "1", "TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}

pytestmark = pytest.mark.timeout(600 * SCALE)


def fuzz(target, folder, count):
    """Returns the report."""
    command = [sys.executable, "-m", "tests.fuzz.run", f"tests.fuzz.{target}", folder, str(count)]
    run = subprocess.run(
        [*command, "--seed", SEED], cwd=REPOSITORY, env=os.environ | FEW_THREADS, capture_output=True
    )
    current = folder / "current"
    number = current.read_text().strip() if current.exists() else None
    errors = run.stderr[-6000:].decode(errors="replace")
    assert run.returncode == 0, f"{target} died at input {number} of seed {SEED}:\n{errors}"
    return json.loads(run.stdout.splitlines()[-1])


def assert_survives(target, folder, count):
    report = fuzz(target, folder, count * SCALE)
    print(target, report["accepted"], "accepted,", report["refused"], "refused")
    if report["faults"]:
        pytest.fail("\n".join([f"{target} with seed {SEED}:", *report["faults"]]), pytrace=False)
    assert min(report["accepted"], report["refused"]) > count * SCALE // 20, "the inputs get nowhere"


def test_the_fuzzer_finds_each_kind_of_fault(tmp_path):
    report = fuzz("faulty_targets:Raising", tmp_path, 4)
    kinds = [fault.splitlines()[-1].partition(":")[0] for fault in report["faults"]]
    assert (kinds, report["accepted"]) == (["MemoryError", "KeyError", "AssertionError"], 1)
    with pytest.raises(AssertionError, match=r"(?s)died at input 1 .* in feed"):
        fuzz("faulty_targets:Hanging", tmp_path, 3)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("target", "count"),
    [
        ("wire_targets:Codec", 4000),
        ("wire_targets:Results", 4000),
        ("wire_targets:Entries", 4000),
        ("front_targets:Gateway", 3000),
        ("front_targets:ImageUrls", 3000),
        ("front_targets:BatchInput", 1500),
        ("front_targets:BatchSchema", 500),
        ("front_targets:BatchOutput", 600),
        ("file_targets:Uploads", 300),
        ("file_targets:BatchCalls", 600),
        ("file_targets:GatewayFiles", 1500),
        ("file_targets:Tables", 400),
        ("file_targets:Templates", 400),
        ("reply_targets:Replies", 1000),
        ("config_targets:QuantizationConfigs", 1500),
        ("config_targets:EagleConfigs", 1000),
        ("config_targets:GenerationConfigs", 1000),
    ],
)
def test_a_parser(target, count, tmp_path):
    assert_survives(target, tmp_path, count)


@pytest.mark.slow
def test_requests_to_each_kind_of_model(tiny_model, tmp_path):
    save_random(tmp_path / "encoder", "BertModel")
    save_random(tmp_path / "tagger", "BertForTokenClassification")
    save_random_smolvlm(tmp_path / "vision")
    models = {name: str(tmp_path / name) for name in ("encoder", "tagger", "vision")}
    models |= {name: str(save_random_qwen_vl(tmp_path / name, name)) for name in ("qwen2_5_vl", "qwen3_vl")}
    models["gemma3"] = str(save_random_gemma3(tmp_path / "gemma3"))
    models["seq2seq"] = save_seq2seq(tmp_path / "seq2seq", "bart", SUMMARIZING)
    models |= {"decoder": tiny_model, "speech": resolve(WHISPER).folder}
    (tmp_path / "models.json").write_text(json.dumps(models))
    assert_survives("model_targets:Models", tmp_path, 2000)
