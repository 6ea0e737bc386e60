"""The routes and headers that vLLM's tools use."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import jsonschema
import numpy as np
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

import tailrace
from tailrace.api.endpoints import ENDPOINTS, PATH_ALIASES
from tailrace.gateway.openapi import OPERATIONS
from tests.support.gateway import CHAT, COMPLETIONS, HELLO, KEYS, GatewayProcess, error_of, events
from tests.support.pooling import TEXTS, assert_close, save_random
from tests.support.redis import RedisServer, wait_until
from tests.support.workers import WorkerProcess

GOOD = {"model": "stand-in", "messages": HELLO, "max_tokens": 1}
TINY = {"model": "tiny"}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def reference(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.mark.parametrize("text", ["", "The fox, 🦊 </s>", "Water flows. " * 9000], ids=len)
@pytest.mark.parametrize("special", [False, True])
def test_a_text_of_any_length_is_tokenized_as_by_transformers(http, reference, text, special):
    body = {"model": "tiny", "prompt": text, "add_special_tokens": special, "return_token_strs": True}
    ids, limit = reference.encode(text, add_special_tokens=special), http.get("/v1/models/tiny").json()
    assert http.post("/tokenize", json=body).json() == {
        "tokens": ids,
        "count": len(ids),
        "token_strs": reference.convert_ids_to_tokens(ids),
        "max_model_len": limit["max_model_len"],
    }
    assert http.post("/detokenize", json=TINY | {"tokens": ids[:99]}).json() == {
        "prompt": reference.decode(ids[:99])
    }


@pytest.mark.parametrize(
    "more", [{}, {"add_generation_prompt": False}, {"tools": TOOLS, "tool_choice": "required"}]
)
def test_a_chat_has_the_tokens_that_it_has_as_a_completion(http, more):
    body = {"model": "tiny", "messages": [{"role": "user", "content": "Say </s>."}]} | more
    ran = http.post(CHAT, json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert http.post("/tokenize", json=body).json()["tokens"] == ran["prompt_token_ids"]


def test_the_tokenizer_is_described_without_a_path(http, reference, tiny_model):
    reply = http.get("/tokenizer_info", params=TINY)
    assert (reply.json()["eos_token"], reply.json()["chat_template"]) == (
        reference.eos_token,
        reference.chat_template,
    )
    assert str(tiny_model) not in reply.text


def test_bad_tokenizer_calls_are_refused_with_their_cause(http):
    for path, body, words in [
        ("/tokenize", {}, "prompt or messages"),
        ("/tokenize", [], "JSON object"),
        ("/tokenize", {"messages": []}, "messages is empty"),
        ("/tokenize", {"messages": HELLO, "chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ("/detokenize", {"tokens": [10**6]}, "outside the vocabulary"),
    ]:
        reply = http.post(path, json=body and TINY | body)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True), reply.text


def test_more_calls_than_a_worker_takes_at_once_all_get_their_own_tokens(http, reference):
    texts = [f"fox {number}" for number in range(80)]
    with ThreadPoolExecutor(80) as pool:
        found = pool.map(
            lambda text: http.post("/tokenize", json=TINY | {"prompt": text}).json()["tokens"], texts
        )
    assert list(found) == list(map(reference.encode, texts))


def test_probes_need_no_key_and_models_state_their_context(gateway, http, stand_in_options):
    with gateway.http(None) as stranger:
        assert stranger.get("/health").status_code == 200
        assert stranger.get("/version").json() == {"version": tailrace.__version__}
        cards = stranger.get("/v1/models", headers={"x-api-key": KEYS["bob"], "Authorization": "Bearer none"})
        assert error_of(stranger.get("/v1/models", headers={"x-api-key": "wrong"})) == (
            401,
            "invalid_api_key",
        )
    lengths = {card["id"]: card["max_model_len"] for card in cards.json()["data"]}
    assert lengths["stand-in"] == stand_in_options["max_model_len"]


def test_a_callers_id_is_echoed_and_logged_but_names_nothing(site, gateway, http):
    own = {"X-Request-Id": 'job {7} "a"'}
    replies = [http.post(CHAT, json=GOOD | more, headers=own) for more in ({}, {"stream": True}, {"n": 0})]
    assert [reply.headers["x-request-id"] for reply in replies] == [own["X-Request-Id"]] * 3
    ids = [reply.headers["x-tailrace-id"] for reply in replies]

    def logged():
        lines = gateway.logged("call") + gateway.logged("refused")
        return {line["id"] for line in lines if line.get("caller_id") == own["X-Request-Id"]}

    wait_until(lambda: logged() == set(ids))
    assert [site.outcome("stand-in", id) for id in ids[:2]] == ["finished"] * 2
    assert site.call("KEYS", "*job*") == []
    long = http.get("/healthz", headers={"X-Request-Id": "x" * 257}).headers
    assert long["x-request-id"] == long["x-tailrace-id"]


@pytest.mark.parametrize("added", [{}, {"X-Request-Id": "from-a-proxy"}], ids=["direct", "behind a proxy"])
def test_a_durable_stream_always_replies_under_its_first_id(http, added):
    body = GOOD | {"stream": True, "durable": True}
    first = http.post(CHAT, json=body, headers=added)
    again = http.post(CHAT, json=body, headers=added | {"Last-Event-ID": next(events(first))[0]})
    assert again.headers["x-request-id"] == again.headers["x-tailrace-id"] == first.headers["x-request-id"]


def test_a_tenants_metrics_have_only_its_own_calls_and_none_of_its_text(gateway, http):
    def samples(http):
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {
            (one.name, *sorted(one.labels.values())): one.value
            for family in families
            for one in family.samples
        }

    tokens = "tailrace_gateway_tokens_total", "bob", "completion", "stand-in"
    with gateway.http("bob") as bob:
        before = samples(bob).get(tokens, 0)
        bob.post(CHAT, json=GOOD | {"max_tokens": 3})
        for path in "/v1/models/private-name", "/private-path":
            bob.get(path)
        wait_until(lambda: samples(bob).get(tokens) == before + 3)
        seen = samples(bob)
    assert seen["tailrace_gateway_calls_total", "/v1/models/{model}", "404", "bob"] >= 1
    assert "private" not in str(seen)
    assert all("bob" in name for name in seen)
    assert "bob" not in http.get("/metrics").text


def test_vllms_defaults_are_accepted_and_other_values_refused_by_name(http):
    neutral = {
        "add_special_tokens": False,
        "spaces_between_special_tokens": True,
        "vllm_xargs": {},
        "session_id": "a",
    }
    assert http.post(CHAT, json=GOOD | neutral).status_code == 200
    text = {"model": "stand-in", "max_tokens": 1, "add_special_tokens": False}
    assert http.post(COMPLETIONS, json=text | {"prompt": [5]}).status_code == 200
    assert (
        http.post(COMPLETIONS, json=text | {"prompt": "a"}).json()["error"]["param"] == "add_special_tokens"
    )


def test_scores_and_classes_are_those_of_transformers(tmp_path):
    ranker = save_random(tmp_path / "ranker", "BertForSequenceClassification", num_labels=1)
    sorter = save_random(tmp_path / "sorter", "BertForSequenceClassification", num_labels=3)
    tokenizer, texts = AutoTokenizer.from_pretrained(tmp_path / "ranker"), TEXTS[-3:-1]

    def logits(model, *text):
        return model(**tokenizer(*text, return_tensors="pt")).logits[0]

    with (
        RedisServer() as redis,
        GatewayProcess(redis.url, "--queue=ranker", "--queue=sorter", "--queue=idle") as gateway,
        WorkerProcess(redis.url, str(tmp_path / "ranker"), queue="ranker", device="cpu") as first,
        WorkerProcess(redis.url, str(tmp_path / "sorter"), queue="sorter", device="cpu") as second,
        gateway.http(None) as http,
    ):
        for worker in first, second:
            worker.wait_until_ready()
        for body, queries in [
            ({"text_1": "fox", "text_2": texts}, ["fox", "fox"]),
            ({"queries": ["fox", "water"], "items": texts}, ["fox", "water"]),
        ]:
            reply = http.post("/score", json={"model": "ranker", "use_activation": False} | body).json()
            expected = [logits(ranker, *pair).item() for pair in zip(queries, texts, strict=True)]
            assert_close(np.array([item["score"] for item in reply["data"]]), expected)
        classes = http.post("/classify", json={"model": "sorter", "input": texts}).json()["data"]
        expected = torch.stack([logits(sorter, text).softmax(0) for text in texts])
        assert_close(np.array([item["probs"] for item in classes]), expected.numpy())
        assert [item["label"] for item in classes] == [
            f"LABEL_{index}" for index in expected.argmax(1).tolist()
        ]

        uneven = http.post("/score", json={"model": "ranker", "text_1": ["a", "b"], "text_2": "c"})
        assert uneven.json()["error"]["param"] == "text_1"
        assert http.post("/tokenize", json={"prompt": "a"}).json()["error"]["param"] == "model"
        assert error_of(http.post("/tokenize", json={"model": "idle", "prompt": "a"})) == (503, "unavailable")


@pytest.fixture(scope="module")
def description(gateway):
    with gateway.http(None) as http:
        return http.get("/openapi.json").json()


def test_the_description_has_every_route_and_says_which_need_a_key(gateway, description):
    listed = {
        (method.upper(), path): one
        for path, item in description["paths"].items()
        for method, one in item.items()
    }
    assert {f"{method} {PATH_ALIASES.get(path, path)}" for method, path in listed} == OPERATIONS.keys()
    with gateway.http(None) as http:
        for (method, path), operation in listed.items():
            assert http.request(method, path).status_code == (401 if operation.get("security", True) else 200)


@pytest.mark.parametrize("path", [*ENDPOINTS, "/tokenize", "/v1/batches"])
def test_the_description_has_each_field_that_a_parser_names(description, path):
    """This catches a field that is taken only in a branch which no example reaches."""
    parser = ENDPOINTS.get(path) or OPERATIONS[f"POST {path}"].parse
    source = "".join(
        inspect.getsource(kind) for kind in parser.__mro__ if kind.__module__.startswith("tailrace")
    )
    if "parse_sampling(" in source:
        source += inspect.getsource(import_module("tailrace.api.sampling_params").parse_sampling)
    (content,) = description["paths"][path]["post"]["requestBody"]["content"].values()
    named = set(re.findall(r'fields\.(?:take|require)\("(\w+)"', source))
    assert named
    assert named <= content["schema"]["properties"].keys()


@pytest.mark.parametrize(
    "change",
    [{}, {"top_k": 3}, {"top_p": 2}, {"n": None}, {"messages": None}, {"user": "a"}, {"colour": 1},
     {"suffix": "a"}, {"suffix": ""},
     {"response_format": {"type": "text"}}, {"response_format": {"type": "xml"}}],
    ids=str,
)  # fmt: skip
def test_the_description_and_the_gateway_agree_on_a_body(http, description, change):
    schema = description["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": description["components"]})
    assert http.post(CHAT, json=GOOD | change).status_code == (
        200 if validator.is_valid(GOOD | change) else 400
    )


def test_the_tokenizers_replies_fit_their_description(http, description):
    for path, body in {"/tokenize": {"prompt": "Hi"}, "/detokenize": {"tokens": [100]}}.items():
        content = description["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]
        validator = jsonschema.Draft202012Validator(
            content["schema"] | {"components": description["components"]}
        )
        validator.validate(http.post(path, json=TINY | body).json())
        assert not validator.is_valid({})
