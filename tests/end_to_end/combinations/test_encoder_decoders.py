"""T5's and BART's features in pairs. A request gives what it gives alone, or is refused by name."""

import random
from itertools import product

import pytest

from tailrace import Request, RequestError, Sampling, StructuredOutputs
from tests.end_to_end.combinations import pairwise
from tests.support.checkpoints import TRAINING_TEXT
from tests.support.engines import Rig, Stream, content
from tests.support.seq2seq import SUMMARIZING, save_seq2seq, sources

TEXT = " ".join(TRAINING_TEXT)[:150]
INPUTS = {
    "prompt": {"prompt": TEXT},
    "tokens": {"prompt_token_ids": sources(70)[0]},
    "chat": {"messages": [{"role": "user", "content": TEXT}]},
}
OPTIONS = {
    "outputs": [{}, {"n": 2}, {"n": 2, "best_of": 3}, {"beam_width": 1}, {"beam_width": 3}],
    "sampling": [{}, {"temperature": 0.8}],
    "constraint": [
        {},
        {"structured_outputs": StructuredOutputs(regex="[a-z ]{12,30}")},
        {"allowed_token_ids": list(range(100, 200))},
    ],
    "stop": [{}, {"stop": "e"}, {"stop_token_ids": list(range(100, 110))}],
    "penalty": [{}, {"repetition_penalty": 1.3}, {"frequency_penalty": 0.3}],
    "ngrams": [{}, {"no_repeat_ngram_size": 2}],
    "logprobs": [{}, {"logprobs": 2}],
    "truncation": [{}, {"truncate_prompt_tokens": 17}],
}
FEATURES = {name: range(len(values)) for name, values in OPTIONS.items()}
FEATURES |= {"input": list(INPUTS), "output": ["delta", "cumulative", "final"]}
NOT_WITH_BEAMS = {"temperature", "frequency_penalty"}
SETTINGS = [
    {"preemption": "swap", "swap_tokens": 4096, "run_ahead": True},
    {"preemption": "recompute", "ngram_speculation": True, "speculation_backoff": False},
]


def sampling_of(case):
    return {field: value for name, values in OPTIONS.items() for field, value in values[case[name]].items()}


def refused_fields(case):
    sampling = sampling_of(case)
    return NOT_WITH_BEAMS & sampling.keys() if sampling.get("beam_width", 1) > 1 else set()


def covering_cases():
    """A refused case counts only for the pairs that no served case can have."""
    cases = [dict(zip(FEATURES, values, strict=True)) for values in product(*FEATURES.values())]
    generator, served = random.Random(pairwise.SEED), [case for case in cases if not refused_fields(case)]
    chosen, untried = [], pairwise.all_pairs(FEATURES)
    for pool in served, cases:
        while True:
            best = max(generator.sample(pool, 300), key=lambda case: len(pairwise.pairs_of(case) & untried))
            if untried.isdisjoint(pairwise.pairs_of(best)):
                break
            chosen.append(best)
            untried -= pairwise.pairs_of(best)
    assert not untried
    return chosen


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "generation"), [("bart", SUMMARIZING), ("flan", {"max_length": 24})])
def test_every_pair_in_a_crowd_that_is_preempted_and_resumed(tmp_path, kind, generation):
    rig, requests = Rig(save_seq2seq(tmp_path, kind, generation)), []
    for seed, case in enumerate(covering_cases()):
        sampling = Sampling(seed=seed, **sampling_of(case))
        request = Request(**INPUTS[case["input"]], output=case["output"], sampling=sampling)
        if refused := refused_fields(case):
            with pytest.raises(RequestError, match=f"({'|'.join(refused)}) cannot be used with beam_width"):
                rig.one(request)
        else:
            requests.append(request)
    alone = [rig.one(request) for request in requests]
    assert [result.error for result in alone] == [None] * len(alone)
    for setting in SETTINGS:
        core, streams = rig.core(kv_cache_tokens=256, **setting), [Stream(each) for each in requests]
        for steps in 9, 30, 100_000:
            rig.serve(streams, core, steps)
        assert [content(stream.merged()) for stream in streams] == list(map(content, alone))
        assert core.load().preemptions
