"""The limit on adapters in use, and which requests wait for a LoRA slot."""

import random
import shutil
import weakref

import pytest
from msgspec.structs import replace

from tailrace_engine import Engine, EngineConfig
from tailrace_engine.lora.batch import LoraBatch
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import ask, content

NAMES = "abcde"


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("slots")
    for seed, name in enumerate(NAMES):
        save_random_adapter(tiny_model, root / name, seed)
    return root


@pytest.fixture
def start(tiny_model, folders):
    def start(max_loras, root=folders):
        lora = tuple(f"{name}={root / name}" for name in NAMES)
        options = {"device": "cpu", "kv_cache_tokens": 4096, "run_ahead": True, "ngram_speculation": False}
        return Engine(EngineConfig(model=tiny_model, lora=lora, max_loras=max_loras, **options))

    return start


def under(name, tokens):
    return replace(ask([40, 41, 42], "final", max_tokens=tokens, ignore_eos=True, logprobs=0), lora=name)


def run(engine, steps):
    return dict(result for _ in range(steps) for result in engine.step())


def test_weights_in_memory_are_bounded_and_waiting_changes_no_result(start, monkeypatch):
    chance = random.Random(0)
    requests = [under(chance.choice([*NAMES, None]), chance.randint(1, 12)) for _ in range(40)]
    expected = list(map(content, start(len(NAMES)).generate(requests)))
    seen, counts, prepare = weakref.WeakSet(), [], LoraBatch.prepare

    def counting(self, spans, context):
        prepare(self, spans, context)
        in_step = {self._by_row[span.row] for span in spans if span.row in self._by_row}
        seen.update(in_step)
        counts.append((len(in_step), len(self._on_device), len(seen)))

    monkeypatch.setattr(LoraBatch, "prepare", counting)
    assert list(map(content, start(2).generate(requests))) == expected
    in_a_step, on_the_device, on_the_host = map(max, zip(*counts, strict=True))
    assert (in_a_step, on_the_device) == (2, 2)
    assert on_the_host <= 4


def test_a_waiting_request_holds_up_only_the_adapter_whose_slot_it_will_take(start):
    engine = start(2)
    for name, tokens in ("a", 20), ("b", 60), ("c", 1):
        engine.add(name, under(name, tokens))
    for name in "a", "b", None:
        engine.add(f"later {name}", under(name, 1))
    engine.add("urgent a", under("a", 1), priority=-1)
    assert set(run(engine, 10)) == {"later b", "later None", "urgent a"}
    assert list(run(engine, 30)) == ["a", "c", "later a"]


def test_the_most_urgent_gets_a_slot_first_and_a_cancel_needs_no_slot(start):
    engine = start(1)
    for name, priority in ("a", 0), ("b", 0), ("c", -1), ("d", -2):
        engine.add(name, under(name, 500 if name == "a" else 1), priority=priority)
    engine.abort("d")
    assert {name: result.error.code for name, result in run(engine, 5).items()} == {"d": "cancelled"}
    engine.abort("a")
    assert list(run(engine, 15)) == ["a", "c", "b"]
    assert not engine.has_work


def test_files_that_go_while_a_request_waits_fail_only_that_request(start, folders, tmp_path):
    engine = start(1, root := shutil.copytree(folders, tmp_path / "copy"))
    for name in "abc":
        engine.add(name, under(name, 2))
    shutil.rmtree(root / "b")
    results = run(engine, 20)
    assert [result.error and result.error.code for result in results.values()] == [None, "failed", None]
    assert "cannot load adapter 'b'" in results["b"].error.message
