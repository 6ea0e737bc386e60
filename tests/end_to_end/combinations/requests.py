"""The request that a case stands for."""

import random

import numpy as np

from tailrace import Request, Sampling, StructuredOutputs
from tests.support.checkpoints import EOS, TRAINING_TEXT

ADAPTER = "tuned"
# Outputs are long enough for a kill, a preemption and speculation in turn. The alphabet is so small that
# tokens must repeat, so n-grams always give draft tokens. Its last two symbols are the two bytes of é.
LEAST_TOKENS, MOST_TOKENS, ALPHABET = 32, 56, 'abcd{}:"Ã©'
OUTPUTS = {
    "one": {},
    "n": {"n": 3},
    "best_of": {"n": 2, "best_of": 3},
    "beam_width": {"n": 2, "beam_width": 3},
}
TOP_LOGPROBS = 2
STOP_STRINGS, STOP_TOKEN = ["ab", "c", "d:"], "d"

_TEXT = "[abcdé{}:]"
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "^[abcd{}:]{30,40}$"}},
    "required": ["a"],
    "additionalProperties": False,
}
_LARK = 'start: item{12,16}\nitem: LETTER ":" LETTER | "{" LETTER "}"\nLETTER: /[abcd]/'
# Each grammar comes with a regular expression for all that it allows within the alphabet.
GRAMMARS = {
    "regex": (StructuredOutputs(regex=f'{_TEXT}{{20}}"{_TEXT}{{12,20}}'), f'{_TEXT}{{20}}"{_TEXT}{{12,20}}'),
    "json": (StructuredOutputs(json=_SCHEMA), r'\{"a":"[abcd{}:]{30,40}"\}'),
    "lark": (StructuredOutputs(grammar=_LARK), r"([abcd]:[abcd]|\{[abcd]\}){12,16}"),
}


def alphabet_of(tokenizer):
    return sorted(number for token, number in tokenizer.get_vocab().items() if set(token) <= set(ALPHABET))


def request_for(case, seed, tokenizer, hidden_size):
    sampling = Sampling(
        seed=seed,
        temperature=0,
        min_tokens=LEAST_TOKENS,
        max_tokens=MOST_TOKENS,
        allowed_token_ids=[EOS, *alphabet_of(tokenizer)],
        logprobs=TOP_LOGPROBS if case["logprobs"] else None,
        prompt_logprobs=TOP_LOGPROBS if case["prompt_logprobs"] else None,
        stop=STOP_STRINGS if case["stop"] == "stop" else None,
        stop_token_ids=[tokenizer.convert_tokens_to_ids(STOP_TOKEN)]
        if case["stop"] == "stop_token_ids"
        else None,
        structured_outputs=GRAMMARS[case["grammar"]][0] if case["grammar"] in GRAMMARS else None,
        **OUTPUTS[case["outputs"]],
    )
    if case["sampling"] == "temperature":
        sampling.temperature, sampling.top_p = 0.8, 0.95
    if case["penalties"]:
        sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty = 0.3, 0.1, 1.2

    # Prompts start alike, so that a block which is wrongly shared, as across adapters, shows.
    generator = random.Random(seed)
    words = " ".join(TRAINING_TEXT).split()
    text = " ".join(words[: generator.randrange(2, 24)] + generator.choices(words, k=2))
    token_ids = tokenizer.encode(text)
    inputs = {
        "prompt": text,
        "prompt_token_ids": token_ids,
        "messages": [{"role": "user", "content": text}],
        "prompt_embeds": np.array(
            [np.random.default_rng(token).normal(0, 0.15, hidden_size) for token in token_ids], np.float32
        ),
    }
    return Request(
        **{case["input"]: inputs[case["input"]]},
        sampling=sampling,
        output=case["output"],
        lora=ADAPTER if case["adapter"] else None,
        return_hidden_states=case["hidden_states"] or None,
    )
