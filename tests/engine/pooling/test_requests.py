import tracemalloc

import numpy as np
import pytest
from msgspec.structs import replace
from transformers import AutoTokenizer

from tailrace import Pooling, Request, RequestError, Sampling
from tailrace_engine import Engine, EngineConfig
from tailrace_engine.frontend.tokenizer import Tokenizer
from tailrace_engine.pooling import output_processor
from tailrace_engine.pooling.tokenization import InputTokenizer
from tests.support.engines import Rig, Stream, ask
from tests.support.pooling import EMBEDDER, assert_close, pool, random_inputs, states_of

TIGHT = {"max_step_tokens": 24, "kv_cache_tokens": 160, "max_seqs": 8}


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({"inputs": []}, "invalid_request", "at least one item"),
        ({"inputs": ["a", []]}, "invalid_request", r"inputs\[1\] is empty"),
        ({"inputs": ["a", 5]}, "invalid_request", r"inputs\[1\] must be text, or a list"),
        ({"inputs": [np.ones((2, 2))]}, "invalid_request", r"float64 of shape \[2, 2\]"),
        ({"inputs": [[384]]}, "invalid_request", "outside the vocabulary"),
        ({"inputs": ["\ud800"]}, "invalid_request", "lone surrogate"),
        ({"inputs": [[5] * 131]}, "too_large", "131 tokens, and the limit is 130"),
        ({"inputs": ["a"] * 16_385}, "too_large", "limit is 16384"),
        ({"inputs": [[5] * 130] * 2100, "pooling": Pooling(type="all")}, "too_large", "fewer inputs"),
        ({"inputs": ["a"], "prompt": "a"}, "invalid_request", "inputs and prompt"),
        ({"inputs": ["a"], "task": "classify"}, "unsupported", "sequence classification"),
        ({"inputs": ["a"], "task": "score"}, "invalid_request", "query and documents"),
        ({"inputs": ["a"], "sampling": Sampling(n=2)}, "unsupported", "sampling cannot be used"),
        ({"inputs": ["a"], "pooling": Pooling(type="median")}, "invalid_request", "one of mean"),
        ({"inputs": ["a"], "pooling": Pooling(dimensions=65)}, "invalid_request", "from 1 to 64"),
        ({"inputs": ["a"], "pooling": Pooling(prompt_name="q")}, "invalid_request", "prompt_name"),
        ({"inputs": ["a"], "token_type_ids": [[0]]}, "invalid_request", "is text"),
        ({"inputs": [[5]], "token_type_ids": [[0], [0]]}, "invalid_request", "2 lists"),
        ({"inputs": [[5]], "token_type_ids": [[0, 0]]}, "invalid_request", "token_type_ids has 2"),
        ({"inputs": [[5]], "token_type_ids": [[2]]}, "invalid_request", "from 0 to 1"),
        ({"query": "a"}, "invalid_request", "query and documents"),
        ({"messages": [{"role": "user", "content": "a"}]}, "unsupported", "does not generate"),
    ],
)
def test_a_bad_request_says_what_was_expected(bert, fields, code, message):
    with pytest.raises(RequestError, match=message) as refusal:
        bert[0].one(Request(**fields))
    assert refusal.value.code == code


def test_of_a_long_text_that_starts_with_few_tokens_little_is_tokenized(monkeypatch):
    rig, lengths, encodings = Rig(EMBEDDER), [], InputTokenizer._encodings

    def counting(tokenizer, texts, characters):
        lengths.extend(min(len(text), characters) for text in texts)
        return encodings(tokenizer, texts, characters)

    monkeypatch.setattr(InputTokenizer, "_encodings", counting)
    text = " " * 20_000 + "word " * 100_000
    with pytest.raises(RequestError, match="too long"):
        rig.one(Request(inputs=[text]))
    assert sum(lengths) < len(text) / 5
    cut = pool(rig, inputs=[text, "word " * 300], pooling={"truncate": True}).pooled
    assert np.array_equal(*cut)


@pytest.mark.parametrize("truncate", [False, True])
def test_of_texts_of_megabytes_no_more_is_tokenized_than_the_model_can_read(llama, monkeypatch, truncate):
    rig, lengths, encodings = llama[0], [], InputTokenizer._encodings

    def counting(tokenizer, texts, characters):
        lengths.extend(min(len(text), characters) for text in texts)
        return encodings(tokenizer, texts, characters)

    monkeypatch.setattr(InputTokenizer, "_encodings", counting)
    # One long token in the vocabulary, such as a rule of dashes, must not make every text costly.
    monkeypatch.setattr(Tokenizer, "longest_token", property(lambda _: 512), raising=False)
    texts = ["Water flows. " * 100_000] * 6
    if truncate:
        cut = pool(rig, inputs=[*texts, texts[0][:5000]], pooling={"truncate": True}).pooled
        assert np.array_equal(cut[0], cut[-1])
    else:
        with pytest.raises(RequestError, match=r"inputs\[0\] is too long"):
            rig.one(Request(inputs=texts))
    assert sum(lengths) < sum(map(len, texts)) / 100


def test_token_ids_to_verify_pass_only_with_the_models_own_special_tokens():
    rig, verify = Rig(EMBEDDER), {"verify_token_ids": True}
    own = AutoTokenizer.from_pretrained(EMBEDDER)("hello world").input_ids
    assert np.array_equal(*pool(rig, inputs=["hello world", own], pooling=verify).pooled)
    for ids in [15339, 1917], [100_000], own[:-1], own[1:]:
        with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
            pool(rig, inputs=[ids], pooling=verify)


def test_a_long_tensor_of_token_ids_is_cut_before_it_is_read(bert):
    rig, ids, types = bert[0], np.full(2**21, 300), np.ones(2**21, int)
    expected = pool(rig, inputs=[[300] * 130], token_type_ids=[[1] * 130]).pooled
    tracemalloc.start()
    try:
        found = pool(rig, inputs=[ids], token_type_ids=[types], pooling={"truncate": True}).pooled
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("fixture", ["bert", "llama"])
@pytest.mark.parametrize("options", [{"preemption": "recompute", "run_ahead": True}, {"preemption": "swap"}])
def test_an_embedding_has_the_same_bits_however_it_is_scheduled(request, monkeypatch, fixture, options):
    monkeypatch.setattr(output_processor, "SAVE_INTERVAL_SECONDS", 0)
    rig, inputs = request.getfixturevalue(fixture)[0], random_inputs(12, 100)
    alone = [pool(rig, inputs=[ids], pooling={"type": "mean"}).pooled[0] for ids in inputs]
    streams = [Stream(Request(inputs=inputs, pooling=Pooling(type="mean")), priority=1)]
    if fixture == "llama":
        streams += [Stream(ask([9 + n] * 30, max_tokens=60, ignore_eos=True)) for n in range(2)]
    core = rig.core(**TIGHT | options)
    assert core.info.batch_invariant
    while not all(stream.finished for stream in streams):  # This loop ends only if progress is kept.
        rig.serve(streams, core, steps=15)
    assert streams[0].progress
    assert np.array_equal(streams[0].merged().pooled, alone)
    assert streams[0].merged().usage.prompt_tokens == sum(map(len, inputs))


def test_only_last_token_pooling_skips_a_cached_prefix(llama):
    (rig, model), token_ids = llama, list(range(100, 200))
    core, states = rig.core(), states_of(model, token_ids)
    pool(rig, core, inputs=[token_ids])
    last, mean = (pool(rig, core, inputs=[token_ids], pooling={"type": kind}) for kind in ("last", "mean"))
    assert (last.usage.cached_tokens, mean.usage.cached_tokens) == (96, 0)
    assert_close(np.concatenate([last.pooled, mean.pooled]), [states[-1], states.mean(0)])


@pytest.mark.parametrize("fixture", ["bert", "llama"])
def test_small_requests_pass_a_large_one_unless_it_is_more_urgent(request, fixture):
    folder = request.getfixturevalue(fixture)[0].checkpoint.folder
    engine = Engine(EngineConfig(model=folder, device="cpu", max_step_tokens=64, kv_cache_tokens=4096))
    engine.add("large", Request(inputs=random_inputs(100, 60)))
    engine.step()
    engine.add("equal", Request(inputs=["small"]))
    engine.add("lesser", Request(inputs=[[5] * 100]), priority=1)
    engine.add("urgent", Request(inputs=["small"]), priority=-1)
    ended = {}
    for step in range(1000):
        ended |= {name: step for name, _ in engine.step()}
    assert ended["urgent"] == 0
    assert ended["equal"] <= 3
    assert 40 < ended["large"] <= ended["lesser"]


def _with_states(request):
    return replace(request, return_hidden_states=True)


def _expected_states(model, prompt, result):
    own = [states_of(model, prompt + output.token_ids)[len(prompt) : -1] for output in result.outputs]
    return np.concatenate([states_of(model, prompt), *own])


@pytest.mark.parametrize(
    "options", [{"preemption": "recompute", "run_ahead": True, "cuda_graphs": True}, {"preemption": "swap"}]
)
def test_hidden_states_survive_chunks_cache_hits_preemption_and_resumes(llama, options):
    (rig, model), prompt = llama, list(range(50, 99))
    core, drawing = rig.core(**TIGHT | options), {"temperature": 1, "seed": 3}
    rig.one(ask(prompt, max_tokens=1), core)
    requests = [
        _with_states(ask(prompt, max_tokens=40, ignore_eos=True)),
        _with_states(ask(prompt, n=3, max_tokens=40, stop=["e"], **drawing)),
        _with_states(ask(prompt, n=1, best_of=3, max_tokens=30, **drawing)),
        _with_states(ask(prompt, max_tokens=1, prompt_logprobs=1)),
    ]
    undisturbed, streams = rig.run(requests), [Stream(request) for request in requests]
    while not all(stream.finished for stream in streams):
        rig.serve(streams, core, steps=35)
    assert core.load().preemptions
    for stream, whole in zip(streams, undisturbed, strict=True):
        assert_close(whole.hidden_states, _expected_states(model, prompt, whole))
        assert np.array_equal(stream.merged().hidden_states, whole.hidden_states)


def test_hidden_states_that_cannot_be_given_are_refused_before_any_work(tiny_model):
    rig = Rig(tiny_model, max_result_bytes=10 * 64 * 4)
    assert rig.one(_with_states(ask([5] * 6, max_tokens=5, ignore_eos=True))).hidden_states.shape == (10, 64)
    with pytest.raises(RequestError, match=r"11 rows of 64 .* limit is 2560"):
        rig.one(_with_states(ask([5] * 6, max_tokens=6)))
    with pytest.raises(RequestError, match="beam_width"):
        rig.one(_with_states(ask([5], max_tokens=2, beam_width=2)))
