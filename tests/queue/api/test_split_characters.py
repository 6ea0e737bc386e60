"""Characters whose bytes lie in several tokens, through the endpoints' formats and a real tokenizer."""

import pytest

from tailrace.api.endpoints import parse_call
from tailrace.wire.results import decode_result, encode_result
from tests.support.engines import Rig
from tests.support.gateway import CHAT, HELLO, response_body

GREETING = [155, 249, 46879, 16464, 32547, 17097, 241, 115, 40993, 179, 120, 248]


@pytest.fixture(scope="module")
def answer(real_model):
    rig = Rig(real_model)
    core = rig.core(kv_cache_tokens=256)

    def answer(path, **body):
        call = parse_call(path, {"model": "m", "temperature": 0} | body)
        results = [decode_result(encode_result(each, as_json=True)) for each in rig.run(call.requests, core)]
        return response_body(call, results)["choices"][0]

    return answer


def test_echoed_token_ids_read_as_their_text(answer):
    by_ids, by_text = (
        answer("/v1/completions", prompt=prompt, echo=True, max_tokens=0, logprobs=1)
        for prompt in (GREETING, "Привет 日本語")
    )
    assert by_ids == by_text
    assert by_ids["text"] == "Привет 日本語"
    assert by_ids["logprobs"]["tokens"][:2] == ["bytes:\\xd0", "bytes:\\x9f"]
    assert by_ids["logprobs"]["text_offset"] == [0, 0, 1, 3, 4, 6, 7, 7, 8, 9, 9, 9]


def test_a_character_that_the_output_completes_is_echoed_once(answer):
    body = {"prompt": GREETING[:-1], "echo": True, "max_tokens": 1, "allowed_token_ids": GREETING[-1:]}
    choice = answer("/v1/completions", logprobs=0, **body)
    assert (choice["text"], choice["logprobs"]["text_offset"][-1]) == ("Привет 日本語", 9)


def test_the_bytes_of_a_chat_s_tokens_join_to_its_text(answer):
    choice = answer(CHAT, messages=HELLO, guided_choice=["🙂"], logprobs=True, top_logprobs=2)
    *tokens, _end = choice["logprobs"]["content"]
    assert [byte for token in tokens for byte in token["bytes"]] == [240, 159, 153, 130]
