"""Embeddings, reranking, images and adapters, through OpenAI's client and real workers."""

from pathlib import Path

import numpy as np
import openai
import pytest
import torch
from transformers import AutoTokenizer

from tailrace import Client
from tests.support.gateway import CHAT, HELLO, checked, error_of
from tests.support.images import chat, data_url, noise, url_part
from tests.support.redis import wait_until

TEXTS = ["The fox is quick.", "Water flows.", "a"]
LONG = "The fox is quick. " * 40 + "Water flows. " * 40
GREEDY = {"temperature": 0, "max_tokens": 8}
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


def vectors(response):
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data], np.float32)


def test_every_form_of_input_and_encoding_gives_the_queues_embeddings(client, direct, ranker):
    expected = direct("bert", task="embed", inputs=TEXTS).pooled
    ids = AutoTokenizer.from_pretrained(ranker[0])(TEXTS).input_ids
    for given, rows in (TEXTS, 3), (TEXTS[0], 1), (ids, 3), (ids[0], 1):
        for encoding in {}, {"encoding_format": "float"}:  # By default the client asks for base64.
            own = {"own_token_ids": True}
            response = checked(
                client.embeddings.create(model="bert", input=given, extra_body=own, **encoding)
            )
            np.testing.assert_allclose(vectors(response), expected[:rows], atol=1e-5)
            assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, ids[:rows]))
    short = client.embeddings.create(model="bert", input=TEXTS, dimensions=8, extra_body={"normalize": True})
    cut = expected[:, :8]
    np.testing.assert_allclose(vectors(short), cut / np.linalg.norm(cut, axis=1, keepdims=True), atol=1e-5)


def test_long_input_is_refused_unless_it_may_be_cut(client):
    call = {"model": "bert", "input": ["a", "Water flows. " * 200]}
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] is too long.*set truncate") as refusal:
        client.embeddings.create(**call)
    assert refusal.value.param == "input"
    for option in {"truncate": True}, {"truncate_prompt_tokens": -1}:
        assert len(client.embeddings.create(**call, extra_body=option).data) == 2


@pytest.mark.parametrize(("side", "count"), [("right", 20), ("left", 20), ("right", 512)])
def test_truncate_prompt_tokens_keeps_what_transformers_keeps(client, direct, ranker, side, count):
    tokenizer = AutoTokenizer.from_pretrained(ranker[0], truncation_side=side)
    ids = tokenizer(LONG, truncation=True, max_length=min(count, 130)).input_ids
    options = {"truncate_prompt_tokens": count, "truncation_side": side}
    response = client.embeddings.create(model="bert", input=LONG, extra_body=options)
    assert response.usage.prompt_tokens == len(ids)
    np.testing.assert_allclose(
        vectors(response), direct("bert", task="embed", inputs=[ids]).pooled, atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({}, {"max_length": 130}),
        ({"truncate_prompt_tokens": 512}, {"max_length": 130}),
        ({"truncate_prompt_tokens": 30}, {"max_length": 30}),
        ({"max_tokens_per_doc": 4096}, {"max_length": 130}),
        ({"max_tokens_per_doc": 9}, {"document_tokens": 9}),
    ],
)
def test_a_long_document_is_cut_as_cohere_and_vllm_cut_it(http, ranker, options, reference):
    tokenizer = AutoTokenizer.from_pretrained(ranker[0])
    beside_document = len(tokenizer.tokenize("fox")) + tokenizer.num_special_tokens_to_add(pair=True)
    length = reference.get("max_length") or beside_document + reference["document_tokens"]
    pair = tokenizer("fox", LONG, truncation="only_second", max_length=length, return_tensors="pt")
    body = {"model": "bert", "query": "fox", "documents": [LONG], "normalize": False}
    reply = http.post(RERANK, json=body | options).json()
    assert reply["usage"]["total_tokens"] == length
    assert reply["results"][0]["relevance_score"] == pytest.approx(ranker[1](**pair).logits.item(), abs=1e-4)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_documents_are_ranked_as_transformers_scores_them(http, ranker, path):
    tokenizer = AutoTokenizer.from_pretrained(ranker[0])
    logits = [ranker[1](**tokenizer("fox", text, return_tensors="pt")).logits for text in TEXTS]
    scores = torch.cat(logits)[:, 0].sigmoid()
    order = scores.argsort(descending=True).tolist()
    documents = [{"text": text, "id": number} for number, text in enumerate(TEXTS)]
    body = {"model": "bert", "query": "fox", "documents": documents, "normalize": True}
    results = http.post(path, json=body).json()["results"]
    assert [(item["index"], item["document"]) for item in results] == [(n, documents[n]) for n in order]
    assert [item["relevance_score"] for item in results] == pytest.approx(scores[order].tolist(), abs=1e-4)
    best = http.post(path, json=body | {"documents": TEXTS, "top_n": 2, "return_documents": False}).json()
    assert [(item["index"], "document" in item) for item in best["results"]] == [
        (n, False) for n in order[:2]
    ]


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (EMBED, {"input": []}, "input has an empty list"),
        (EMBED, {"input": [1, "a"]}, "input is not valid"),
        (EMBED, {"input": [10**6], "own_token_ids": True}, "outside the vocabulary"),
        (EMBED, {"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),
        (EMBED, {"input": ["a", [0, 17]]}, "input[1] is token ids"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be at least 1"),
        (EMBED, {"input": "a", "truncate_prompt_tokens": 1}, "leaves no room"),
        (RERANK, {"query": "a", "documents": ["b " * 200], "truncate": False}, "too long"),
        (EMBED, {"input": "a", "dimensions": 65}, "dimensions must be from 1 to 64"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "stream": True}, "stream is not supported"),
        (EMBED, {"input": "a", "model": "speech"}, "speech model"),
        (RERANK, {"query": "a", "documents": []}, "documents is empty"),
        (RERANK, {"query": "a", "documents": [{"image": "x"}]}, "documents[0]"),
        (RERANK, {"query": "a", "documents": ["b"], "model": "speech"}, "speech model"),
        (CHAT, {"messages": HELLO}, "does not generate text"),
        (CHAT, {"messages": HELLO, "model": "speech"}, "transcribes speech"),
        (CHAT, {"messages": chat(url_part(data_url(noise(0)))), "model": "text"}, "reads no images"),
        (CHAT, {"messages": chat(url_part("data:image/png;base64,AAAA")), "model": "vision"}, "content[0]"),
        (CHAT, {"messages": chat(url_part("cat.png")), "model": "vision"}, "never opened"),
    ],
)
def test_what_cannot_be_served_is_a_400_that_says_why(http, path, fields, words):
    response = http.post(path, json={"model": "bert"} | fields)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize("path", [EMBED, RERANK, "/v1/audio/transcriptions", "/v1/audio/translations"])
def test_the_routes_need_a_key(gateway, path):
    with gateway.http(None) as http:
        assert error_of(http.post(path, json={})) == (401, "invalid_api_key")


def test_images_reach_the_model_whole_or_streamed(client, direct):
    texts = set()
    for seed in range(2):
        messages = chat(url_part(data_url(noise(seed))), "What is it?", url_part(data_url(noise(9))))
        expected = direct("vision", messages=messages, sampling=GREEDY)
        call = {"model": "vision", "messages": messages, **GREEDY}
        whole = checked(client.chat.completions.create(**call))
        chunks = client.chat.completions.create(**call, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert whole.choices[0].message.content == streamed == expected.text
        assert whole.usage.prompt_tokens == expected.usage.prompt_tokens
        texts.add(streamed)
    assert len(texts) == 2
    one_tile = {"mm_processor_kwargs": {"do_image_splitting": False}}
    smaller = client.chat.completions.create(**call, extra_body=one_tile)
    assert smaller.usage.prompt_tokens < whole.usage.prompt_tokens


def test_an_adapter_is_a_model_from_its_loading_to_its_unloading(site, client, direct, adapter, tiny_model):
    def said(model):
        return (
            client.chat.completions.create(model=model, messages=HELLO, **GREEDY).choices[0].message.content
        )

    expected = direct("text", messages=HELLO, sampling=GREEDY, lora="pirate").text
    assert said("pirate") == expected != said("text")
    with Client(site.url, queue="text") as operator:
        operator.call("load_adapter", {"name": "later", "source": str(adapter)}, timeout=60)
        assert said("later") == expected
        parents = {model.id: model.to_dict().get("parent") for model in client.models.list()}
        assert parents["pirate"] == parents["later"] == Path(tiny_model).name
        assert parents["text"] is None
        operator.call("unload_adapter", {"name": "later"}, timeout=60)
    wait_until(lambda: "later" not in [model.id for model in client.models.list()])
    with pytest.raises(openai.NotFoundError):
        said("later")
