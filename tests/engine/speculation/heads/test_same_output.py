"""A head changes no bit of the output, and drafts the same however the target came by its KV."""

import random

import pytest
import torch
from msgspec.structs import replace

from tailrace_engine import Engine, EngineConfig
from tailrace_engine.kv_transfer import planner, policy, transfers
from tailrace_engine.kv_transfer.messages import TransferCounts
from tailrace_engine.speculation.heads.head import DraftHead
from tailrace_kernels.cpu.replay import ReplayedStack
from tests.engine.speculation.heads.watching import FEW_TOKENS, OPTIONS, head_core, watch
from tests.support import images
from tests.support.checkpoints import save_random_adapter
from tests.support.engines import Rig, ask, content
from tests.support.heads import add_mtp, save_eagle3, save_tiny_eagle3
from tests.support.kv_stores import PATIENCE_SECONDS
from tests.support.qwen_vl import save_random_qwen_vl
from tests.support.traffic import FEATURES, random_requests, run_alone

PROMPT = list(range(40, 90))


@pytest.fixture(scope="module")
def eagle3(deep, tmp_path_factory):
    tokens = list(range(0, 384, 3))
    return save_eagle3(deep.checkpoint.folder, tmp_path_factory.mktemp("eagle3"), draft_tokens=tokens)


@pytest.fixture(params=["mtp", "eagle3"])
def subject(request, hybrid, deep, eagle3):
    """A rig, and what starts a core with its head."""
    rig, head = (hybrid, None) if request.param == "mtp" else (deep, eagle3)
    return rig, lambda **options: head_core(rig.checkpoint.folder, head, **options)


def assert_same_drafts(proposals, expected):
    """Wherever both drafted after the same tokens, which must be in many places."""
    by_tokens = {tuple(each.token_ids): each for each in expected}
    pairs = [(each, by_tokens[key]) for each in proposals if (key := tuple(each.token_ids)) in by_tokens]
    assert len(pairs) > 5
    for own, other in pairs:
        count = min(len(own.drafts), len(other.drafts))
        assert own.drafts[:count] == other.drafts[:count]
        assert torch.equal(own.logits[:count], other.logits[:count])


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    "options",
    [
        {"preemption": "swap", "swap_tokens": 4096, "run_ahead": True, "max_step_tokens": 33},
        {"preemption": "recompute", "cuda_graphs": True, "draft_kv_cache_tokens": 256},
    ],
    ids=["swap", "recompute"],
)
def test_a_crowd_in_a_small_cache_has_the_bits_of_each_request_alone(subject, options):
    rig, start = subject
    requests = random_requests(
        random.Random(0), 14, [*FEATURES, FEW_TOKENS, FEW_TOKENS | {"n": 3}], [None, 2]
    )
    requests += [ask([token] * 40, max_tokens=80, **FEW_TOKENS) for token in range(5, 9)]
    core = start(kv_cache_tokens=320, max_seqs=16, **options)
    assert list(map(content, rig.run(requests, core))) == run_alone(rig, requests)
    load = core.load()
    assert load.preemptions
    assert 0 < load.accepted_tokens < load.drafted_tokens


def test_a_prefix_hit_drafts_the_same_bits_though_another_token_followed_the_prefix(subject):
    rig, start = subject
    core = start(max_step_tokens=32)
    proposals, request = watch(core), ask(PROMPT, seed=1, max_tokens=24, logprobs=1, **FEW_TOKENS)
    cold = rig.one(request, core)
    expected = proposals.copy()
    core.reset_prefix_cache()
    rig.one(ask([*PROMPT[:48], 7, 8], max_tokens=2), core)
    proposals.clear()
    warm = rig.one(request, core)
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens) == (0, 48)
    assert content(warm) == content(cold) == content(rig.one(request))
    assert [each.token_ids for each in proposals[-5:]] == [each.token_ids for each in expected[-5:]]
    assert_same_drafts(proposals, expected)


@pytest.mark.slow
@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_forks_and_preempted_sequences_draft_the_same_bits(subject, preemption):
    rig, start = subject
    options = FEW_TOKENS | {"max_tokens": 50}
    alone = start(prefix_caching=False)
    expected = watch(alone)
    for seed in range(3):  # A sample's seed is the request's plus its index.
        rig.one(ask(PROMPT, seed=seed, **options), alone)
    core = start(kv_cache_tokens=160, preemption=preemption, swap_tokens=1024, max_seqs=16)
    proposals = watch(core)
    rig.one(ask(PROMPT, seed=0, n=3, **options), core)
    assert core.load().preemptions
    late = [
        each for each in proposals if len(each.token_ids) > len(PROMPT) + 10
    ]  # The samples differ by now.
    assert_same_drafts(late, expected)


@pytest.mark.slow
def test_kv_from_a_store_drafts_the_same_bits(deep, eagle3, monkeypatch):
    monkeypatch.setattr(planner, "LINGER_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(policy, "_LONGEST_WAIT_SECONDS", PATIENCE_SECONDS)
    monkeypatch.setattr(transfers, "_PROBE_SECONDS", PATIENCE_SECONDS)
    core = head_core(
        deep.checkpoint.folder, eagle3, kv_cache_tokens=96, kv_host_bytes=2**22, kv_load="always"
    )
    proposals, request = watch(core), ask(PROMPT, seed=1, max_tokens=24, **FEW_TOKENS)
    first = deep.one(request, core)
    expected = proposals.copy()
    deep.one(ask([9] * 90, max_tokens=2), core)  # This takes every block of the cache.
    proposals.clear()
    assert content(deep.one(request, core)) == content(first)
    assert core.load().attached(TransferCounts).loaded
    assert_same_drafts(proposals, expected)


def test_drafts_meet_the_targets_noise_and_filters_also_in_a_reduced_vocabulary(subject):
    """At this temperature the noise alone decides, and by chance one draft in 60 would be right."""
    rig, start = subject
    core, allowed = start(), list(range(3, 183, 3))
    options = {"temperature": 100.0, "allowed_token_ids": allowed, "logit_bias": {9: 100.0}}
    rig.run(
        [ask(PROMPT[:length], n=2, max_tokens=30, ignore_eos=True, **options) for length in (1, 20)], core
    )
    assert core.load().accepted_tokens > 0.8 * core.load().drafted_tokens > 40


def test_the_steps_of_a_model_and_its_head_are_replayed(subject, monkeypatch):
    rig, start = subject
    core, request = start(), ask(PROMPT, seed=1, max_tokens=24, **FEW_TOKENS)
    rig.one(request, core)  # This records a step of each size.
    core.reset_prefix_cache()
    head, eager = core.plugins[0].proposer._runner.model, []
    assert isinstance(head._decode, ReplayedStack)
    for model in head, head.target:
        run = model._run
        monkeypatch.setattr(
            model, "_run", lambda *given, model=model, run=run: eager.append(model) or run(*given)
        )
    rig.one(request, core)
    assert [isinstance(model, DraftHead) for model in eager] == [False, True]  # Each has one prefill.


@pytest.mark.slow
def test_a_head_that_is_not_asked_to_draft_does_not_run(subject, monkeypatch):
    rig, start = subject
    core = start()
    monkeypatch.setattr(core.plugins[0], "_depth", lambda *_: 0)
    monkeypatch.setattr(core.plugins[0].proposer._runner, "launch", None)
    request = ask(PROMPT, max_tokens=8)
    assert content(rig.one(request, core)) == content(rig.one(request))


@pytest.mark.slow
def test_an_adapter_shapes_the_states_that_a_head_reads(tiny_model, tmp_path):
    save_random_adapter(tiny_model, tmp_path / "adapter", r=4)
    options = OPTIONS | {"model": tiny_model, "lora": (f"tuned={tmp_path / 'adapter'}",)}
    plain = ask(PROMPT, seed=1, max_tokens=20, logprobs=1, **FEW_TOKENS | {"allowed_token_ids": [12]})
    requests = [plain, replace(plain, lora="tuned")]
    engine = Engine(EngineConfig(**options, draft_model=save_tiny_eagle3(tiny_model, tmp_path / "head")))
    proposals = watch(engine._core)
    expected = Engine(EngineConfig(**options, ngram_speculation=False)).generate(requests)
    assert list(map(content, engine.generate(requests))) == list(map(content, expected))
    assert proposals[0].token_ids == proposals[1].token_ids
    assert not torch.allclose(proposals[0].logits, proposals[1].logits, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl"])
def test_images(tmp_path, family):
    model = tmp_path / "model"
    save_random_qwen_vl(model, family)
    head = save_tiny_eagle3(model, tmp_path / "head") if family == "qwen3_vl" else None
    rig = Rig(str(model if head else add_mtp(model)))
    requests = [images.look("What?", images.noise(seed, 70 * seed)) for seed in (1, 2)]
    requests = [replace(r, sampling=replace(r.sampling, max_tokens=24, **FEW_TOKENS)) for r in requests]
    core, expected = head_core(model, head, max_step_tokens=16), list(map(content, rig.run(requests)))
    proposals = watch(core)
    assert list(map(content, rig.run(requests, core))) == expected
    cold = proposals.copy()
    proposals.clear()
    again = rig.run(requests, core)
    assert list(map(content, again)) == expected
    assert all(result.usage.cached_tokens for result in again)
    assert_same_drafts(proposals, cold)
    assert core.load().accepted_tokens
