"""A row has the same answer in a planned batch as in a batch of its own."""

import json

import pytest

from tailrace.redis_io.keys import QueueKeys

DOCUMENTS = ["Water flows through the mill and leaves by the tailrace. " * 8, "The fox jumps the dog. " * 16]


def chat(content, **options):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 6, **options}
    return "/v1/chat/completions", body


REQUESTS = {
    "text": [
        *(chat(text + question, temperature=0) for question in ("Why?", "Where?") for text in DOCUMENTS),
        chat(DOCUMENTS[0], seed=3, n=2, logprobs=True, top_logprobs=2),
        chat(DOCUMENTS[0], temperature=0, model="pirate"),
        ("/v1/completions", {"prompt": [[5, 6, 7], [8]], "seed": 1, "echo": True, "logprobs": 1}),
    ],
    "bert": [
        ("/v1/embeddings", {"input": ["the mill", "the fox"]}),
        ("/v1/embeddings", {"input": ["the mill", "the fox"], "encoding_format": "base64"}),
        ("/v1/rerank", {"query": "mill", "documents": ["the mill", "the fox"]}),
    ],
}


def lines(requests):
    rows = ({"custom_id": str(n), "url": url, "body": body} for n, (url, body) in enumerate(requests))
    return "".join(json.dumps(row | {"method": "POST"}) + "\n" for row in rows)


def answer(row):
    """The body without what names or dates it, or says how much was cached."""
    body = row["response"]["body"]
    assert row["error"] is None
    assert body.get("id", row["id"]).endswith(row["id"])
    return body | {"id": 0, "created": 0, "usage": body["usage"] | {"prompt_tokens_details": 0}}


@pytest.mark.parametrize("queue", REQUESTS)
def test_every_copy_of_a_row_gets_the_answer_that_it_gets_alone(batch, site, queue):
    def num_added():
        return site.call("XINFO STREAM", QueueKeys(queue=queue).requests)["entries-added"]

    requests, before = REQUESTS[queue], num_added()
    alone = [
        answer(batch(lines([request]), "--queue", queue, output=f"{n}.jsonl").rows[0])
        for n, request in enumerate(requests)
    ]
    num_alone = num_added() - before
    rows = batch(lines(requests * 3), "--queue", queue).by_id
    assert [answer(rows[str(n)]) for n in range(len(rows))] == alone * 3
    assert num_added() - before == 2 * num_alone
