"""Where n-gram speculation is on without being asked for."""

import pytest

from tailrace_engine import Engine, EngineConfig
from tests.support.engines import Rig, ask, content
from tests.support.families import save_family

REPEATING = ask([7, 8, 9] * 5, allowed_token_ids=[7], max_tokens=40, logprobs=1)


@pytest.mark.parametrize(
    ("options", "drafts"),
    [({}, True), ({"ngram_speculation": False}, False), ({"kernels": "reference"}, False)],
    ids=["by default", "turned off", "where the batch would change the bits"],
)
def test_a_cpu_drafts_from_ngrams(tiny_model, options, drafts):
    settings = {"device": "cpu", "kv_cache_tokens": 256, "speculation_backoff": False}
    engine = Engine(EngineConfig(model=tiny_model, **settings | options))
    engine.generate([REPEATING])
    assert (engine._core.load().accepted_tokens > 0) == drafts


def test_the_default_changes_no_bit(rig):
    requests = [REPEATING, ask([7, 8, 9] * 5, temperature=1, max_tokens=40, logprobs=1, n=2)]
    core = rig.core(ngram_speculation=None)
    assert core.plugins
    assert list(map(content, rig.run(requests, core))) == list(map(content, rig.run(requests)))


@pytest.mark.parametrize("limit", ["max_model_len", "max_step_tokens", "max_seqs"])
def test_steps_can_be_timed_under_the_lowest_limits(rig, limit):
    assert rig.core(ngram_speculation=None, **{limit: 1}).plugins


def test_drafts_do_not_evict_the_snapshot_of_a_prompts_recurrent_state(tmp_path):
    rig = Rig(str(save_family(tmp_path, "qwen3_5_text")))
    core = rig.core(ngram_speculation=None, speculation_backoff=False, max_seqs=2, kv_cache_tokens=256)
    request = ask(list(range(40, 90)), max_tokens=30, allowed_token_ids=[7])
    assert [rig.one(request, core).usage.cached_tokens for _ in range(2)] == [0, 48]
    assert core.load().accepted_tokens
