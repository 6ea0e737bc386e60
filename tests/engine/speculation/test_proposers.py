import json
import random
import shutil
from pathlib import Path

import pytest

from tailrace.wire.errors import TailraceError
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.checkpoint.files import resolve
from tailrace_engine.core.sequence import Sequence
from tailrace_engine.messages import CoreRequest, SamplingParams
from tailrace_engine.runner.extensions import lora_variants
from tailrace_engine.speculation.factory import start_proposer
from tailrace_engine.speculation.ngram import LONGEST_MATCH, NgramProposer
from tailrace_engine.step_plan import NewRow
from tests.engine.speculation.oracle import core_with
from tests.support.checkpoints import save_random_llama
from tests.support.engines import ask, content

PROMPT = list(range(40, 75))


def test_the_ngram_proposer_copies_from_the_longest_match_and_of_equals_the_latest():
    params, generator, proposer = SamplingParams(max_tokens=1), random.Random(0), NgramProposer()
    for alphabet in [0, 1], [7, 0xD800, 200_000], range(40):
        tokens = []
        sequence = Sequence(
            CoreRequest(key=0, prompt_token_ids=[], params=params, outputs={}), 0, tokens, row=0
        )
        proposer.set_row(NewRow(0, [], {}, 0, params))
        for _ in range(120):
            tokens.append(generator.choice(alphabet))
            matches = [
                (length, end)
                for end in range(len(tokens))
                for length in range(1, 1 + min(end, LONGEST_MATCH))
                if tokens[end - length : end] == tokens[-length:]
            ]
            draft = proposer.propose({sequence: 5}).get(sequence)
            length, end = max(matches, default=(0, 0))
            assert draft == (((tokens[end:] * 5)[:5], length) if matches else None)


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_model_that_drafts_for_itself_is_always_right_when_sampling(rig, tiny_model, run_ahead):
    options = {"temperature": 1.2, "top_k": 90, "repetition_penalty": 1.2, "ignore_eos": True}
    requests = [ask(PROMPT[:length], n=2, max_tokens=50, **options) for length in (1, 16, 35)]
    core = core_with(rig, None, draft_model=tiny_model, speculative_tokens=4, run_ahead=run_ahead)
    assert list(map(content, rig.run(requests, core))) == list(map(content, rig.run(requests)))
    assert core.load().accepted_tokens == core.load().drafted_tokens > 200


def test_a_small_draft_cache_and_step_budget_only_mean_fewer_drafts(rig, tiny_model):
    requests = [
        ask(PROMPT[start:], temperature=1, max_tokens=50, ignore_eos=True) for start in range(0, 30, 5)
    ]
    core = core_with(
        rig, None, draft_model=tiny_model, draft_kv_cache_tokens=64, max_step_tokens=12, max_seqs=3
    )
    assert list(map(content, rig.run(requests, core))) == list(map(content, rig.run(requests)))
    assert core.load().accepted_tokens == core.load().drafted_tokens > 0


@pytest.mark.parametrize("sizes", [(384, 512), (512, 384)])
def test_one_tokenizer_may_be_padded_to_two_sizes(tmp_path, sizes):
    target, draft = (str(save_random_llama(tmp_path / str(size), vocab_size=size)) for size in sizes)
    requests = [
        ask(PROMPT, temperature=2, seed=0, max_tokens=40, ignore_eos=True, logit_bias={sizes[0] - 1: 2})
    ]
    options = {"model": target, "device": "cpu", "kv_cache_tokens": 256, "speculation_backoff": False}
    [drafted] = Engine(EngineConfig(**options, draft_model=draft)).generate(requests)
    assert content(drafted) == content(Engine(EngineConfig(**options)).generate(requests)[0])


def test_a_draft_model_prepares_nothing_for_lora(tiny_model):
    config = EngineConfig(model=tiny_model, draft_model=tiny_model, device="cpu", draft_kv_cache_tokens=64)
    runner = start_proposer(resolve(tiny_model), config)._runner
    assert lora_variants(runner.extensions) == [None]


def test_a_draft_model_with_another_vocabulary_is_refused_with_the_reason(tiny_model, real_model, tmp_path):
    swapped = shutil.copytree(tiny_model, tmp_path / "swapped")
    settings = json.loads(Path(swapped, "tokenizer.json").read_text())
    vocabulary = settings["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    Path(swapped, "tokenizer.json").write_text(json.dumps(settings))
    for draft, reason in (
        (real_model, "it has 49152 tokens, not 384"),
        (swapped, r"token \d+ is 'b', not 'a'"),
    ):
        with pytest.raises(TailraceError, match=f"--draft-model .* has another vocabulary .*{reason}"):
            Engine(EngineConfig(model=tiny_model, draft_model=str(draft)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ngram_speculation": True, "draft_model": "x"}, "give only one"),
        ({"speculative_tokens": 0}, "--speculative-tokens must be at least 1"),
        ({"speculative_tokens": 64}, "--speculative-tokens must be at most 63"),
        ({"draft_model": "./no-such-folder"}, "--draft-model: .*no-such-folder' is not a folder"),
        ({"draft_model": ".", "draft_revision": "main"}, "--draft-revision applies to hub models"),
    ],
)
def test_bad_options_are_refused_by_name(tiny_model, options, message):
    with pytest.raises(TailraceError, match=message):
        Engine(EngineConfig(model=tiny_model, **options))


@pytest.mark.parametrize("model_type", ["whisper", "bert"])
def test_a_model_that_does_not_continue_text_is_refused_as_a_draft(tiny_model, tmp_path, model_type):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    Path(draft, "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(TailraceError, match="continue text, and --draft-model 'draft' does not"):
        Engine(EngineConfig(model=tiny_model, draft_model=str(draft)))


@pytest.mark.slow
def test_a_draft_model_serves_a_target_that_is_split_both_ways(rig, near_model):
    requests = [ask(PROMPT[:n], temperature=1, seed=n, max_tokens=30, ignore_eos=True) for n in (5, 35)]
    core = core_with(rig, None, draft_model=near_model, tensor_parallel=2, pipeline_parallel=2, max_seqs=4)
    try:
        assert list(map(content, rig.run(requests, core))) == list(map(content, rig.run(requests)))
    finally:
        core.runner.close()
    assert 0 < core.load().accepted_tokens < core.load().drafted_tokens
