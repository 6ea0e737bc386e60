"""The engine on real weights, with transformers in fp32 as the reference."""

import pytest
import torch

from tailrace.wire.messages import Request, Sampling
from tests.support.checkpoints import REAL_MODEL, reference_cache
from tests.support.engines import ask, content

QUESTIONS = [
    "Why is the sky blue?",
    "Write a haiku about a water mill.",
    "What is 17 times 23? Show your steps.",
    "Translate into French: the library opens at nine.",
    "List five fruits as a JSON array.",
    "Write a Python function that reverses a string.",
    "Summarize the plot of Hamlet in two sentences.",
    "¿Cuál es la capital de Perú?",
    "日本の首都はどこですか？",  # noqa: RUF001
    "Give me three tips for sleeping better 😴",
    "Explain the difference between TCP and UDP to a child.",
    "Write a SQL query that counts orders per customer.",
    "Is a tomato a fruit? Answer yes or no, then explain.",
    "Draft a short email that declines a meeting politely.",
    "What would happen if the Moon were twice as close?",
    "hi",
]
OPENINGS = [
    "The",
    "Once upon a time, in a village beside a slow river,",
    "def fibonacci(n):\n",
    "1, 1, 2, 3, 5, 8, 13,",
    "Ingredients:\n- 2 cups flour\n-",
    "In 1969, humans first",
    '{"name": "widget", "price":',
    "Der schnelle braune Fuchs",
    "#include <stdio.h>\n\nint main(",
    "Q: What do bees make?\nA: Honey.\nQ: What do cows drink?\nA:",
    "   \n\n\t",
    "Photosynthesis is the process by which",
    "<html>\n<head>\n<title>",
    "To be, or not to be, that is",
    "A mill takes water from a race, turns a wheel with it, and returns it to the river. " * 4 + "In short,",
    "Theorem. There are infinitely many primes.\nProof.",
]


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(REAL_MODEL, cache_dir=reference_cache())


@pytest.mark.slow
def test_greedy_tokens_agree_on_32_prompts_sent_together_and_under_preemption(
    real_rig, real_reference, tokenizer
):
    greedy = Sampling(temperature=0, max_tokens=64, ignore_eos=True, logprobs=0)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    requests = [Request(messages=chat, sampling=greedy) for chat in chats]
    requests += [Request(prompt=opening, sampling=greedy) for opening in OPENINGS]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    prompts += [tokenizer.encode(opening) for opening in OPENINGS]

    results = real_rig.run(requests)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        assert (result.usage.prompt_tokens, len(output.token_ids)) == (len(prompt), 64)
        # Given our tokens so far, the reference picks our next one, so its own greedy path is ours.
        logits = real_reference(torch.tensor([prompt + output.token_ids[:-1]]), logits_to_keep=64).logits[0]
        ours = logits[range(64), output.token_ids]
        assert (logits.max(dim=1).values - ours).max() <= 1e-3
        expected = logits.log_softmax(dim=1)[range(64), output.token_ids]
        assert output.logprobs.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
        assert output.text == tokenizer.decode(output.token_ids, skip_special_tokens=True)

    cramped = real_rig.core(kv_cache_tokens=1024, max_step_tokens=45, preemption="recompute", threads=1)
    again = real_rig.run(requests, cramped)
    assert cramped.load().preemptions > 10
    assert list(map(content, again)) == list(map(content, results))  # logprobs too, to the bit


def test_top_logprobs_and_ranks_agree_for_prompt_and_output(real_rig, real_reference, tokenizer):
    prompt = tokenizer.encode(OPENINGS[14])
    result = real_rig.one(ask(prompt, max_tokens=8, temperature=1.5, seed=3, logprobs=5, prompt_logprobs=5))
    tokens = prompt + result.outputs[0].token_ids
    expected = real_reference(torch.tensor([tokens[:-1]])).logits[0].log_softmax(dim=1)
    positions = [*result.prompt_logprobs, *result.outputs[0].logprobs]
    assert positions[0] == {}
    for token_id, position, row in zip(tokens[1:], positions[1:], expected, strict=True):
        assert next(iter(position)) == token_id
        assert position.keys() == {token_id, *row.topk(5).indices.tolist()}
        for listed, entry in position.items():
            assert entry.logprob == pytest.approx(row[listed].item(), abs=1e-3)
            assert (row > row[listed] + 1e-3).sum() < entry.rank <= (row >= row[listed] - 1e-3).sum()
            assert entry.decoded_token == tokenizer.decode([listed])


@pytest.mark.slow
def test_beams_agree(real_rig, real_reference, tokenizer):
    prompt = tokenizer.encode("The capital of France is")
    result = real_rig.one(ask(prompt, beam_width=3, max_tokens=10))
    expected = real_reference.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=10, do_sample=False
    )
    assert [output.token_ids for output in result.outputs] == expected[:, len(prompt) :].tolist()
