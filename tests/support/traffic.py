"""Random requests that between them use every sampling feature."""

from tailrace.wire.messages import StructuredOutputs
from tests.support.checkpoints import VOCABULARY
from tests.support.engines import ask, content

FEATURES = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.01},
    {"temperature": 1.0, "n": 3},
    {"temperature": 1.0, "n": 2, "best_of": 4},
    {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"temperature": 1.0, "stop": ["e", "th", "zzz"], "min_tokens": 3},
    {"temperature": 1.0, "stop": "o", "n": 3, "include_stop_str_in_output": True},
    {"temperature": 1.0, "bad_words": ["the", "fox runs"], "logit_bias": {1: 3.0}},
    {"temperature": 1.0, "n": 2, "structured_outputs": StructuredOutputs(regex="[a-f]{2,9}(é|日)+ [0-9]{3}")},
    {"beam_width": 3},
    {"beam_width": 3, "n": 2, "structured_outputs": StructuredOutputs(regex="[a-z]{3,12}")},
]


def random_requests(generator, count, features, logprobs):
    stem = generator.choices(range(3, VOCABULARY), k=100)
    return [
        ask(
            stem[: generator.randint(0, 100)]
            + generator.choices(range(3, VOCABULARY), k=generator.randint(1, 40)),
            output=generator.choice(["delta", "delta", "final", "cumulative"]),
            max_tokens=generator.randint(3, 24),
            logprobs=generator.choice(logprobs),
            prompt_logprobs=generator.choice([None, None, *logprobs]),
            **features[number % len(features)],
        )
        for number in range(count)
    ]


def run_alone(rig, requests):
    core = rig.core(max_seqs=1, prefix_caching=False, threads=1)
    return list(map(content, rig.run(requests, core)))
