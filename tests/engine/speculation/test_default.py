"""Where n-gram speculation is on without being asked for."""

import pytest

from tailrace_engine import Engine, EngineConfig
from tests.support.engines import ask, content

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
