"""OpenAI's own client against a gateway, with the queue's client as the reference."""

from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from tailrace import Client
from tests.support.gateway import HELLO, USES_COMPLETIONS, checked, text_of
from tests.support.redis import wait_until

pytestmark = USES_COMPLETIONS

PROMPT = "Paris is the capital"


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    is_wet: bool


class Clock(pydantic.BaseModel):
    zone: Literal["UTC", "CET"]


TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Clock)]
CLOCK = {"type": "function", "function": {"name": "Clock"}}


@pytest.fixture
def direct(site):
    with Client(site.url, queue="tiny") as client:
        yield client


def test_models_are_the_queues_and_what_their_workers_serve(client, tiny_model):
    served = Path(tiny_model).name
    assert {checked(model).id for model in client.models.list()} >= {"stand-in", "tiny", served}
    assert checked(client.models.retrieve("tiny")).id == "tiny"
    assert client.completions.create(model=served, prompt=PROMPT, max_tokens=1).model == served
    with pytest.raises(openai.NotFoundError, match=r"'org/other' does not exist: use one of .*tiny"):
        client.models.retrieve("org/other")
    with pytest.raises(openai.NotFoundError, match="gpt-4o"):
        client.chat.completions.create(model="gpt-4o", messages=HELLO)


def test_chat_gives_the_queues_output_whole_and_streamed(client, direct):
    sampling = {"n": 3, "seed": 7, "max_tokens": 12, "temperature": 0.9}
    expected = direct.generate({"messages": HELLO, "sampling": sampling | {"logprobs": 2, "top_k": 50}})
    call = {"model": "tiny", "messages": HELLO, "logprobs": True, "top_logprobs": 2, **sampling}
    call["extra_body"] = {"top_k": 50}

    whole = checked(client.chat.completions.create(**call))
    with client.chat.completions.stream(**call, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                checked(event.chunk)
        streamed = stream.current_completion_snapshot

    for response in (whole, streamed):
        assert response.usage.prompt_tokens == expected.usage.prompt_tokens
        assert response.usage.completion_tokens == expected.usage.completion_tokens
        for choice, output in zip(response.choices, expected.outputs, strict=True):
            assert (choice.index, choice.finish_reason) == (output.index, output.finish_reason)
            assert (choice.message.role, choice.message.content) == ("assistant", output.text)
            logprobs = [
                at[token].logprob for at, token in zip(output.logprobs, output.token_ids, strict=True)
            ]
            assert [token.logprob for token in choice.logprobs.content] == logprobs
            assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}


def test_completions_number_the_choices_of_several_prompts(client, direct):
    prompts, sampling = [PROMPT, "The quick"], {"n": 2, "seed": 1, "max_tokens": 9}
    results = [direct.generate({"prompt": prompt, "sampling": sampling}) for prompt in prompts]
    expected = [output.text for result in results for output in result.outputs]
    call = {"model": "tiny", "prompt": prompts, **sampling}

    whole = checked(client.completions.create(**call))
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))
    assert whole.usage.prompt_tokens == sum(result.usage.prompt_tokens for result in results)

    *chunks, last = client.completions.create(**call, stream=True, stream_options={"include_usage": True})
    assert [text_of(c for c in chunks if c.choices[0].index == index) for index in range(4)] == expected
    ends = [checked(chunk).choices[0].index for chunk in chunks if chunk.choices[0].finish_reason]
    assert sorted(ends) == [0, 1, 2, 3]
    assert (checked(last).choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("as_token_ids", [False, True])
def test_echo_scores_the_prompt(client, direct, max_tokens, as_token_ids):
    scored = direct.generate({"prompt": PROMPT, "sampling": {"max_tokens": 0, "prompt_logprobs": 0}})
    rest = [next(iter(position.items())) for position in scored.prompt_logprobs if position]
    prompt = [0, *(token_id for token_id, _ in rest)] if as_token_ids else PROMPT
    call = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "echo": True, "logprobs": 1}

    (choice,) = client.completions.create(**call, temperature=0).choices
    logprobs = choice.logprobs
    assert choice.text.removeprefix("<s>").startswith(PROMPT)
    assert logprobs.token_logprobs[: 1 + len(rest)] == [None, *(token.logprob for _, token in rest)]
    assert len(logprobs.tokens) == len(logprobs.top_logprobs) == 1 + len(rest) + max_tokens
    for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[: 1 + len(rest)]:
        assert choice.text[offset:].startswith(token)

    chunks = list(client.completions.create(**call, temperature=0, stream=True))
    assert text_of(chunks) == choice.text
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == logprobs.text_offset


def test_top_p_of_zero_is_greedy(client, direct):
    greedy = direct.generate({"prompt": PROMPT, "sampling": {"temperature": 0, "max_tokens": 8}})
    response = client.completions.create(model="tiny", prompt=PROMPT, top_p=0, max_tokens=8)
    assert response.choices[0].text == greedy.text


def test_response_format_is_enforced(client):
    call = {"model": "tiny", "messages": HELLO, "seed": 0}
    (choice,) = client.chat.completions.parse(**call, response_format=Weather).choices
    assert isinstance(choice.message.parsed, Weather)
    start = client.chat.completions.create(**call, response_format={"type": "json_object"}, max_tokens=3)
    assert start.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    "choice",
    ["required", CLOCK, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [CLOCK]}}],
)
def test_a_forced_tool_call_fits_its_schema_and_can_be_sent_back(client, choice):
    call = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "seed": 3}
    call["max_tokens"] = 300
    (whole,) = checked(client.chat.completions.create(**call)).choices
    with client.chat.completions.stream(**call) as stream:
        (streamed,) = stream.get_final_completion().choices

    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    for one, other in zip(whole.message.tool_calls, streamed.message.tool_calls, strict=True):
        schema = {"Weather": Weather, "Clock": Clock}[one.function.name if choice == "required" else "Clock"]
        assert schema.model_validate_json(one.function.arguments) == other.function.parsed_arguments
    answer = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "noon"}
    client.chat.completions.create(model="tiny", messages=[*HELLO, whole.message, answer], max_tokens=1)


def test_strict_tools_leave_the_model_free_to_answer_in_text(client):
    call = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "stop": "e", "seed": 3}
    (choice,) = client.chat.completions.parse(**call).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert choice.message.content


def test_tools_with_a_response_format_give_a_call_or_content_that_meets_it(client):
    call = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "response_format": Clock, "max_tokens": 300}
    choices = client.chat.completions.parse(**call, n=16, seed=1, parallel_tool_calls=False).choices
    assert {choice.finish_reason for choice in choices} == {"stop", "tool_calls"}
    for message in (choice.message for choice in choices):
        assert message.parsed or message.tool_calls[0].function.parsed_arguments


def test_token_ids_are_those_that_a_producer_gets(client, direct):
    request = {"messages": HELLO, "return_prompt_token_ids": True, "sampling": {"max_tokens": 4, "seed": 1}}
    expected = direct.generate(request)
    call = {"model": "tiny", "messages": HELLO, "max_tokens": 4, "seed": 1, "reasoning_effort": "medium"}
    whole = client.chat.completions.create(**call, extra_body={"return_token_ids": True})
    first, *rest = client.chat.completions.create(**call, stream=True, extra_body={"return_token_ids": True})
    assert whole.prompt_token_ids == first.prompt_token_ids == expected.prompt_token_ids
    assert len(expected.prompt_token_ids) == expected.usage.prompt_tokens
    streamed = [token_id for chunk in rest for token_id in chunk.choices[0].token_ids]
    assert whole.choices[0].token_ids == streamed == expected.outputs[0].token_ids


def test_each_of_several_prompts_has_its_token_ids(client, direct):
    prompts, sampling = [PROMPT, "Once"], {"max_tokens": 4, "seed": 1}
    expected = [direct.generate({"prompt": prompt, "sampling": sampling}).outputs[0] for prompt in prompts]
    reply = client.completions.create(
        model="tiny", prompt=prompts, **sampling, extra_body={"return_token_ids": True}
    )
    assert [choice.token_ids for choice in reply.choices] == [output.token_ids for output in expected]


def test_a_beam_search_streams_as_it_ends(client, direct):
    expected = direct.generate({"prompt": PROMPT, "sampling": {"beam_width": 2, "max_tokens": 4}})
    call = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "n": 2, "stream": True}
    chunks = client.completions.create(**call, extra_body={"use_beam_search": True})
    assert [chunk.choices[0].text for chunk in chunks] == [output.text for output in expected.outputs]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"max_tokens": 5000}, "context_length_exceeded", "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "invalid_request", "logit_bias"),
        ({"temperature": -1}, "invalid_request", "temperature"),
        ({"reasoning_effort": "huge"}, "invalid_request", "reasoning_effort"),
    ],
)
def test_a_refusal_has_its_status_whoever_makes_it(client, stream, fields, code, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="tiny", messages=HELLO, stream=stream, **fields)
    assert (refusal.value.code, refusal.value.param) == (code, param)
    assert refusal.value.type == "invalid_request_error"


def test_a_failure_after_the_first_chunk_raises_in_the_client(client):
    stream = client.completions.create(model="tiny", prompt=[[5], [99999]], max_tokens=1, stream=True)
    assert next(stream).choices[0].index == 0
    with pytest.raises(openai.APIError, match="99999"):
        next(stream)


def test_tenants_share_no_cached_prefix(gateway, site):
    def cached_tokens(tenant):
        with gateway.client(tenant) as client:
            response = client.completions.create(model="tiny", prompt=list(range(9, 209)), max_tokens=1)
        assert site.state("tiny", response._request_id)["tenant"] == tenant
        return response.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(tenant) > 0 for tenant in ("ada", "ada", "bob")] == [False, True, False]


def test_the_log_has_no_prompt_and_no_key(client, gateway):
    response = client.completions.create(model="tiny", prompt="the fox keeps a secret", max_tokens=1)
    wait_until(lambda: response._request_id in [line["id"] for line in gateway.logged("call")])
    (line,) = [line for line in gateway.logged("call") if line["id"] == response._request_id]
    assert (line["tenant"], line["queue"], line["status"]) == ("ada", "tiny", 200)
    assert "secret" not in gateway.log_text
    assert client.api_key not in gateway.log_text
