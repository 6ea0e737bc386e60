"""Sampled streams through the gateway, and the containers that serve them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import redis

from tailrace.redis_io.keys import QueueKeys
from tests.compose.stack import MAX_SEQS, poll

KEYS = QueueKeys("tailrace", "default")
NUM_TOKENS = 96
# One stream more than two workers can hold keeps each of three busy.
SUBJECTS = ("a miller", "el niño y la montaña", "a lighthouse", "東京", "a fox")
assert len(SUBJECTS) == 2 * MAX_SEQS + 1


class Output(NamedTuple):
    text: str
    token_ids: list[int]
    logprobs: list[float]


class Answer(NamedTuple):
    id: str
    subject: str
    output: Output


def stream(client, subject, on_chunk=lambda id, num_tokens: None):
    text, token_ids, logprobs = "", [], []
    with client.chat.completions.create(
        model="default",
        messages=[{"role": "user", "content": f"Tell me a story about {subject}."}],
        temperature=0.8,
        seed=SUBJECTS.index(subject),
        max_tokens=NUM_TOKENS,
        logprobs=True,
        stream=True,
        extra_body={"min_tokens": NUM_TOKENS, "return_token_ids": True},
    ) as chunks:
        id = chunks.response.headers["X-Request-ID"]
        for chunk in chunks:
            [choice] = chunk.choices
            text += choice.delta.content or ""
            token_ids += getattr(choice, "token_ids", None) or []
            logprobs += [token.logprob for token in choice.logprobs.content] if choice.logprobs else []
            on_chunk(id, len(token_ids))
    assert len(token_ids) == len(logprobs) == NUM_TOKENS
    return Answer(id, subject, Output(text, token_ids, logprobs))


class Load(ExitStack):
    """Asks about every subject at once, again and again. At its exit the open streams run to their end."""

    def __init__(self, stack):
        super().__init__()
        self.answers = []
        self._num_tokens = {}  # of each open stream
        self._stopping = threading.Event()
        self._client = self.enter_context(stack.client())
        self._redis = self.enter_context(redis.Redis.from_url(stack.redis_url(), decode_responses=True))
        pool = self.enter_context(ThreadPoolExecutor(len(SUBJECTS)))
        self._readers = [pool.submit(self._read, subject) for subject in SUBJECTS]
        for reader in self._readers:
            self.callback(reader.result)
        self.callback(self._stopping.set)

    def container_of(self, id):
        """The one that holds the request, or that finished it."""
        return (self._redis.hget(KEYS.state(id), "worker") or "").partition("-")[0]

    def wait_for_stream(self, containers):
        """The id and the container of a stream that one of them has begun, and is far from finishing."""

        def find():
            for id, num_tokens in list(self._num_tokens.items()):
                if 0 < num_tokens < NUM_TOKENS // 3 and (container := self.container_of(id)) in containers:
                    return id, container

        return self._wait(find)

    def wait_for_answer(self, id):
        """Returns the container that finished it."""
        self._wait(lambda: any(answer.id == id for answer in self.answers))
        return self.container_of(id)

    def _wait(self, condition):
        def look():
            for reader in self._readers:
                if reader.done():
                    reader.result()
            return condition()

        return poll(look)

    def _read(self, subject):
        while not self._stopping.is_set():
            answer = stream(self._client, subject, self._num_tokens.__setitem__)
            del self._num_tokens[answer.id]
            self.answers.append(answer)
