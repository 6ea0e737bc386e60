"""Picks random combinations of features until every pair of their values has been tried.

TAILRACE_TEST_SEED picks other combinations.
"""

import os
import random
from itertools import combinations, cycle, product

SEED = int(os.environ.get("TAILRACE_TEST_SEED", "0"))

# A setting is an engine's options and the faults that it meets. Each runs all its cases in one batch.
PER_SETTING = {
    "speculation": ["none", "ngram", "draft", "head"],
    "preemption": ["none", "swap", "recompute"],
    "run_ahead": [False, True],
    "failover": [False, True],
}
PER_REQUEST = {
    "input": ["prompt", "prompt_token_ids", "messages", "prompt_embeds"],
    "outputs": ["one", "n", "best_of", "beam_width"],
    "sampling": ["greedy", "temperature"],
    "grammar": ["none", "regex", "json", "lark"],
    "stop": ["none", "stop", "stop_token_ids"],
    "penalties": [False, True],
    "logprobs": [False, True],
    "prompt_logprobs": [False, True],
    "adapter": [False, True],
    "hidden_states": [False, True],
    "output": ["delta", "cumulative", "final"],
}
FEATURES = PER_SETTING | PER_REQUEST

BEAMS, HIDDEN_STATES = ("outputs", "beam_width"), ("hidden_states", True)
# The pairs that the documentation rules out, and the fields that the error must name.
REFUSED = {
    frozenset([BEAMS, ("sampling", "temperature")]): ("beam_width", "temperature"),
    frozenset([BEAMS, ("stop", "stop")]): ("beam_width", "stop"),
    frozenset([BEAMS, ("penalties", True)]): ("beam_width", "penalty"),
    frozenset([BEAMS, HIDDEN_STATES]): ("beam_width", "return_hidden_states"),
    frozenset([("input", "prompt_embeds"), ("prompt_logprobs", True)]): ("prompt_embeds", "prompt_logprobs"),
}
DISABLE_SPECULATION = {BEAMS, HIDDEN_STATES}

CASES_PER_SETTING = 8  # at least
_CANDIDATES = 40


def all_pairs(features):
    values = ([(name, value) for value in values] for name, values in features.items())
    return {frozenset(pair) for first, second in combinations(values, 2) for pair in product(first, second)}


def pairs_of(case):
    return set(map(frozenset, combinations(case.items(), 2)))


def refusals(case):
    return pairs_of(case) & REFUSED.keys()


def pairs_tried_by(case):
    """A refused case tries only its refused pair, and a feature that disables speculation does not try it."""
    if refused := refusals(case):
        return refused if len(refused) == 1 else set()
    pairs, speculation = pairs_of(case), {("speculation", kind) for kind in ("ngram", "draft", "head")}
    if DISABLE_SPECULATION & case.items():
        return {pair for pair in pairs if not pair & speculation or pair & DISABLE_SPECULATION}
    return pairs


def covering_cases(seed):
    """A list of settings, each with its cases. A case has a value for every feature."""
    generator = random.Random(seed)

    def any_request():
        return {name: generator.choice(values) for name, values in PER_REQUEST.items()}

    def add_best(choices):
        candidates = [generator.choice(choices) for _ in range(_CANDIDATES)]
        candidates = [(setting | any_request(), cases) for setting, cases in candidates]
        case, cases = max(candidates, key=lambda c: (len(pairs_tried_by(c[0]) & untried), not refusals(c[0])))
        untried.difference_update(pairs_tried_by(case))
        cases.append(case)

    settings, untried = [(setting, []) for setting in _settings(generator)], all_pairs(FEATURES)
    for group in settings * CASES_PER_SETTING:
        add_best([group])
    while untried:
        add_best(settings)
    return settings


def _settings(generator):
    """Pair every kind of speculation with every kind of preemption. Each fails over once, to save time."""
    speculation, preemption = (
        generator.sample(PER_SETTING[name], len(PER_SETTING[name])) for name in ("speculation", "preemption")
    )
    ways = [(*way, False) for way in product(speculation, preemption)]
    ways += [(*way, True) for way in zip(speculation, cycle(preemption))]
    while True:
        settings = [
            {"speculation": s, "preemption": p, "run_ahead": generator.random() < 0.5, "failover": failover}
            for s, p, failover in ways
        ]
        if set().union(*map(pairs_of, settings)) == all_pairs(PER_SETTING):
            return settings
