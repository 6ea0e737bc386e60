from collections import Counter

import pytest
import torch
import transformers
from scipy.stats import chisquare

from tests.support.checkpoints import END_OF_TURN, EOS, VOCABULARY
from tests.support.engines import Rig, ask, content

PROMPT = [0, 40, 41, 300, 42, 40, 290]


def tokens_of(result):
    return result.outputs[0].token_ids


def generate(reference, max_tokens, **options):
    options = {"do_sample": False, "eos_token_id": [EOS, END_OF_TURN], "pad_token_id": 3} | options
    return reference.generate(torch.tensor([PROMPT]), max_new_tokens=max_tokens, **options)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.8}, {"repetition_penalty": 0.8}),
        ({"logit_bias": {50: 2.5, 60: 2.0}}, {"sequence_bias": [[[50], 2.5], [[60], 2.0]]}),
        ({"allowed_token_ids": [9, 99, 199]}, {"prefix_allowed_tokens_fn": lambda *_: [9, 99, 199]}),
        (
            {"min_tokens": 9, "logit_bias": {EOS: 100}},
            {"min_new_tokens": 9, "sequence_bias": [[[EOS], 100.0]]},
        ),
    ],
)
def test_processors_agree_with_transformers(rig, reference, ours, theirs):
    expected = generate(reference, 60, **theirs)[0, len(PROMPT) :].tolist()
    assert tokens_of(rig.one(ask(PROMPT, max_tokens=60, **ours))) == expected
    assert not ours or expected != tokens_of(rig.one(ask(PROMPT, max_tokens=60)))


def test_bad_words_agree_with_transformers(rig, reference, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    allowed = tokenizer.convert_tokens_to_ids(list("XYZ"))
    request = {"max_tokens": 60, "allowed_token_ids": allowed}
    words = ["XX", "YY", "ZZ", "XYZ"]
    expected = generate(
        reference,
        60,
        prefix_allowed_tokens_fn=lambda *_: allowed,
        bad_words_ids=[tokenizer.encode(word, add_special_tokens=False) for word in words],
    )
    banned = rig.one(ask(PROMPT, bad_words=words, **request))
    assert tokens_of(banned) == expected[0, len(PROMPT) :].tolist()
    assert not any(word in banned.text for word in words)
    assert any(word in rig.one(ask(PROMPT, **request)).text for word in words)


def test_options_stay_with_their_requests_as_rows_and_lists_are_reused(rig):
    """Lists of many sizes pass through three rows, so the device's copy of them is rebuilt several times."""
    requests = []
    for number in range(24):
        allowed = list(range(10 + number, VOCABULARY, 7))
        biases = {
            token: 100.0 * (token == allowed[number]) for token in allowed[: number + 1 + number % 5 * 6]
        }
        options = [{"logit_bias": biases}, {"allowed_token_ids": allowed[number : number + 1]}, {}][
            number % 3
        ]
        requests.append(ask(PROMPT, max_tokens=1 + number % 4, n=1 + number % 2, **options))
    plain = tokens_of(rig.one(ask(PROMPT, max_tokens=4)))
    for number, result in enumerate(rig.run(requests, rig.core(max_seqs=3))):
        expected = plain if number % 3 == 2 else [10 + 8 * number] * 4
        assert [output.token_ids for output in result.outputs] == [expected[: 1 + number % 4]] * (
            1 + number % 2
        )


def test_a_bad_word_is_banned_after_a_space_too(rig, tiny_model):
    [spaced] = transformers.AutoTokenizer.from_pretrained(tiny_model).encode(" the", add_special_tokens=False)
    assert rig.one(ask(PROMPT, max_tokens=1, logit_bias={spaced: 100})).text == " the"
    assert rig.one(ask(PROMPT, max_tokens=1, logit_bias={spaced: 100}, bad_words=["the"])).text != " the"


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5), (-0.3, 0.9)])
def test_frequency_and_presence_penalties_count_only_the_output(rig, reference, frequency, presence):
    allowed = [40, 41, 42, 43, 44, 45]
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "allowed_token_ids": allowed}
    ours = tokens_of(rig.one(ask(PROMPT, max_tokens=40, **options)))
    logits = reference(torch.tensor([PROMPT + ours[:-1]])).logits[0, len(PROMPT) - 1 :]
    for step, row in enumerate(logits):
        counts = Counter(ours[:step])
        scores = {t: row[t].item() - frequency * counts[t] - presence * (counts[t] > 0) for t in allowed}
        assert ours[step] == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({}, None),
        ({"top_k": 7}, transformers.TopKLogitsWarper(7)),
        ({"top_p": 0.6}, transformers.TopPLogitsWarper(0.6)),
        ({"min_p": 0.2}, transformers.MinPLogitsWarper(0.2)),
    ],
)
def test_samples_follow_the_filtered_distribution(rig, reference, options, warper):
    scores = reference(torch.tensor([PROMPT])).logits[:, -1] / 0.6
    probabilities = (warper(None, scores) if warper else scores)[0].double().softmax(dim=0)
    requests = [ask(PROMPT, max_tokens=1, temperature=0.6, n=125, seed=125 * i, **options) for i in range(32)]
    sampled = [output.token_ids[0] for result in rig.run(requests) for output in result.outputs]
    counts, expected = (
        torch.bincount(torch.tensor(sampled), minlength=VOCABULARY),
        probabilities * len(sampled),
    )
    assert counts[expected == 0].sum() == 0
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, wanted = counts[common].tolist(), expected[common].tolist()
    if rare.any():
        observed, wanted = [*observed, counts[rare].sum().item()], [*wanted, expected[rare].sum().item()]
    assert chisquare(observed, wanted).pvalue > 0.001


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-4}, {"temperature": 1e-300}, {"top_p": 1e-30}, {"top_k": 1}]
)
def test_the_narrowest_settings_are_greedy(rig, options):
    narrow = rig.one(ask(PROMPT, max_tokens=20, **{"temperature": 1} | options))
    assert tokens_of(narrow) == tokens_of(rig.one(ask(PROMPT, max_tokens=20)))


def test_a_tiny_temperature_samples_validly_in_float16(rig):
    core = rig.core(kernels="reference", dtype="float16")
    narrow, greedy = rig.run([ask(PROMPT, max_tokens=8, temperature=t) for t in (1e-4, 0)], core)
    assert tokens_of(narrow) == tokens_of(greedy)


@pytest.mark.parametrize("seed", [0, 2**63 - 2, -(2**63)])
def test_child_i_is_the_single_request_with_seed_plus_i(rig, seed):
    options = {"max_tokens": 30, "temperature": 1, "logit_bias": {EOS: 4}, "logprobs": 1}
    children = rig.one(ask(PROMPT, n=4, seed=seed, **options)).outputs
    singles = rig.run([ask(PROMPT, seed=seed + index, **options) for index in range(4)])
    assert [child.index for child in children] == [0, 1, 2, 3]
    assert len({len(child.token_ids) for child in children}) > 1
    for child, single in zip(children, singles, strict=True):
        child.index = 0
        assert [child] == single.outputs


def test_best_of_returns_the_likeliest_and_counts_the_rest(rig):
    options = {"max_tokens": 10, "temperature": 1, "seed": 5}
    everything = rig.one(ask(PROMPT, n=6, logprobs=0, **options))
    best = rig.one(ask(PROMPT, n=2, best_of=6, **options))
    ranked = sorted(everything.outputs, key=lambda output: -sum(output.logprobs.logprobs))
    assert [output.token_ids for output in best.outputs] == [output.token_ids for output in ranked[:2]]
    assert [(output.index, output.logprobs) for output in best.outputs] == [(0, None), (1, None)]
    assert best.usage.completion_tokens == sum(len(output.token_ids) for output in everything.outputs)


@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (4, 0.0), (4, 2.0), (5, 0.7), (3, -1.0)])
def test_beams_that_end_early_agree_with_transformers(rig, reference, width, length_penalty):
    stops = list(range(100, 130))  # With this many, beams finish at different lengths.
    options = {"length_penalty": length_penalty}
    expected = generate(
        reference,
        20,
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=[EOS, END_OF_TURN, *stops],
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    result = rig.one(
        ask(PROMPT, max_tokens=20, beam_width=width, stop_token_ids=stops, logprobs=2, **options)
    )
    assert any(output.finish_reason == "stop" for output in result.outputs)
    for output, row, indices, score in zip(
        result.outputs, expected.sequences, expected.beam_indices, expected.sequences_scores, strict=True
    ):
        length = int((indices >= 0).sum())
        assert output.token_ids == row[len(PROMPT) :][:length].tolist()
        assert output.cumulative_logprob / length**length_penalty == pytest.approx(score.item(), rel=1e-4)
        assert [next(iter(position)) for position in output.logprobs] == output.token_ids


@pytest.mark.parametrize("logprobs", [None, 1, 20])
def test_a_mask_that_allows_every_token_changes_no_beam(rig, logprobs):
    options = {"max_tokens": 4, "beam_width": 3, "logprobs": logprobs}
    plain, masked = rig.run(
        [ask(PROMPT, **options), ask(PROMPT, allowed_token_ids=list(range(VOCABULARY)), **options)]
    )
    assert content(plain) == content(masked)


def test_masked_beams_are_rated_and_ranked_by_the_raw_distribution(rig, reference):
    allowed, stops = list(range(20, 300, 9)), [29, 38]
    options = {"beam_width": 9, "allowed_token_ids": allowed, "stop_token_ids": stops, "logprobs": 2}
    outputs = rig.one(ask(PROMPT, max_tokens=3, **options)).outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 9
    for output in outputs:
        rows = reference(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 : -1]
        for token, position, row in zip(output.token_ids, output.logprobs, rows.log_softmax(1), strict=True):
            assert token in allowed
            assert position[token].logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert position[token].rank == (row > row[token]).sum() + 1


def test_logprobs_are_those_of_the_raw_distribution(rig, reference):
    options = {"temperature": 0.3, "top_k": 2, "logit_bias": {77: 100}, "repetition_penalty": 2}
    [position] = rig.one(ask(PROMPT, max_tokens=1, logprobs=3, **options)).outputs[0].logprobs
    expected = reference(torch.tensor([PROMPT])).logits[0, -1].log_softmax(dim=0)
    assert list(position) == [77, *expected.topk(3).indices.tolist()]
    assert [entry.logprob for entry in position.values()] == pytest.approx(expected[list(position)], abs=1e-4)
    assert [entry.rank for entry in position.values()] == [(expected > expected[77]).sum() + 1, 1, 2, 3]


def test_minus_one_gives_the_whole_vocabulary_where_allowed(tiny_model):
    result = Rig(tiny_model, max_logprobs=-1).one(ask(PROMPT, max_tokens=1, logprobs=-1))
    [position] = result.outputs[0].logprobs
    assert sorted(position) == list(range(VOCABULARY))
    assert torch.tensor([entry.logprob for entry in position.values()]).exp().sum() == pytest.approx(1)


@pytest.mark.parametrize("prompt", [[5], PROMPT])
def test_max_tokens_zero_scores_a_text(rig, prompt):
    result = rig.one(ask(prompt, max_tokens=0, prompt_logprobs=0, n=2))
    assert [(output.token_ids, output.finish_reason) for output in result.outputs] == [([], "length")] * 2
    assert [list(position) for position in result.prompt_logprobs] == [[], *([token] for token in prompt[1:])]


def test_a_long_prompt_is_scored_a_few_rows_of_logits_at_a_time(rig, monkeypatch):
    from tailrace_engine.sampling.sampler import Sampler

    sizes, score = [], Sampler.score_prompt
    monkeypatch.setattr(Sampler, "score_prompt", lambda *args: (sizes.append(len(args[3])), score(*args)))
    rig.one(ask([9] * 1000, max_tokens=0, prompt_logprobs=1))
    assert sum(sizes) == 999
    assert max(sizes) <= 64


@pytest.mark.parametrize(
    ("options", "length", "reason", "stop_reason", "text"),
    [
        ({"logit_bias": {EOS: 100}}, 1, "stop", None, ""),
        ({"logit_bias": {END_OF_TURN: 100}}, 1, "stop", None, ""),
        ({"logit_bias": {EOS: 100}, "ignore_eos": True}, 4, "length", None, ""),
        (
            {"logit_bias": {EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
            4,
            "length",
            None,
            "</s>" * 4,
        ),
        ({"logit_bias": {35: 100}, "stop_token_ids": [35]}, 1, "stop", 35, ""),
        (
            {"logit_bias": {35: 100}, "stop_token_ids": [35], "include_stop_str_in_output": True},
            1,
            "stop",
            35,
            "A",
        ),
        ({"logit_bias": {35: 100, 36: 50}, "stop_token_ids": [35], "min_tokens": 2}, 3, "stop", 35, "BB"),
        ({"logit_bias": {EOS: 100, 35: 50}, "ignore_eos": True, "min_tokens": 2}, 4, "length", None, "AA"),
        ({"logit_bias": {35: 100}, "stop": "AA"}, 2, "stop", "AA", ""),
        ({"logit_bias": {35: 100}, "stop": "AA", "min_tokens": 3}, 4, "stop", "AA", "AA"),
        ({"logit_bias": {35: 100}, "stop": "AAAAB"}, 4, "length", None, "AAAA"),
        ({"logit_bias": {35: 100}, "detokenize": False}, 4, "length", None, ""),
    ],
)
def test_how_an_output_ends(rig, options, length, reason, stop_reason, text):
    [output] = rig.one(ask(PROMPT, max_tokens=4, **options)).outputs
    assert (len(output.token_ids), output.text) == (length, text)
    assert (output.finish_reason, output.stop_reason) == (reason, stop_reason)


def test_unset_max_tokens_runs_to_the_context_limit(rig):
    [output] = rig.one(ask(PROMPT, ignore_eos=True), rig.core(max_model_len=50)).outputs
    assert (len(output.token_ids), output.finish_reason) == (50 - len(PROMPT), "length")


@pytest.mark.parametrize("beams", [{}, {"beam_width": 2}])
def test_a_request_with_every_token_ruled_out_fails_alone(rig, beams):
    neighbour = ask(PROMPT, max_tokens=9)
    impossible = ask(PROMPT, max_tokens=9, n=2, allowed_token_ids=[35], bad_words=["AAA"], **beams)
    failed, fine = rig.run([impossible, neighbour], rig.core(run_ahead=True))
    assert failed.error.code == "invalid_request"
    assert "rule out every token" in failed.error.message
    assert [output.finish_reason for output in failed.outputs] == ["abort", "abort"]
    assert content(fine) == content(rig.one(neighbour))
