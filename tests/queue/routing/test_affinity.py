import asyncio

import httpx2
import numpy as np
import pytest

from tailrace import Request
from tailrace.client.affinity import derive_affinity
from tests.support.gateway import COMPLETIONS, KEY_FLAGS, KEYS, GatewayProcess
from tests.support.redis import eventually
from tests.support.shards import CHAT

TEXT, TOKENS = "A long preamble. " * 20, list(range(3, 103))


def chat(system, question):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": question}]}


def look(image, question, system="Be brief"):
    part = {"type": "image_url", "image_url": {"url": image}} if isinstance(image, str) else {"image": image}
    return chat(system, [{"type": "image"} | part, {"type": "text", "text": question}])


async def affinities(redis):
    return [fields.get(b"affinity") for _, fields in await redis.xrange(CHAT.requests)]


def test_requests_that_start_alike_share_one_and_no_others_do():
    groups = [
        [{"prompt": TEXT + "a"}, Request(prompt=TEXT + "b")],
        [{"prompt": "x" + TEXT}],
        [{"prompt": "\ud800" + TEXT}],
        [{"prompt": TEXT, "cache_salt": "s"}, Request(prompt=TEXT + "b", cache_salt="s")],
        [{"prompt": TEXT, "lora": "s"}],
        [{"prompt_token_ids": TOKENS}, {"prompt_token_ids": np.array([*TOKENS[:64], 9])}],
        [{"prompt_token_ids": TOKENS[1:]}],
        [chat(TEXT, "a"), chat([{"type": "text", "text": TEXT}], "b"), look(b"cat", "c", system=TEXT)],
        [look(b"cat", "What?"), look(bytearray(b"cat"), TEXT)],
        [look(b"dog", TEXT)],
        [look(b"cat", "What?", system="Be kind")],
        *([look(f"data:,{pet * 9999}", question) for question in ("What?", TEXT)] for pet in ("cat", "dog")),
        *([look(np.full((99, 99, 3), level, "uint8"), "What?")] for level in (0, 1)),
        [chat("Be brief", TEXT), chat("Be brief", TEXT + "b")],
        [chat(TEXT, "a") | {"tools": [{"name": "t"}]}],
    ]
    derived = [set(map(derive_affinity, group)) for group in groups]
    assert all(len(values) == 1 for values in derived)
    assert len(set().union(*derived) - {None}) == len(groups)


@pytest.mark.parametrize(
    "body",
    [
        *({"prompt": TEXT[:255]}, {"prompt_token_ids": TOKENS[:63]}, chat("Be brief", "Hi"), {}),
        *({"prompt": 7}, {"prompt": [TEXT]}, {"messages": [TEXT]}, {"messages": [{}]}, chat([7], TEXT)),
        *({"prompt_token_ids": ids} for ids in (TEXT, 7, [float("inf")] * 99, np.zeros((99, 2)), {})),
        {"prompt_token_ids": [10**5000] * 99},
    ],
)
def test_a_short_or_malformed_prompt_gets_none(body):
    assert derive_affinity(body) is None


def test_a_start_that_sound_or_a_processors_output_sets_apart_gets_none():
    assert derive_affinity(Request(prompt=TEXT, audio=b"RIFF")) is None
    assert derive_affinity({"prompt_token_ids": TOKENS, "mm_inputs": {"pixel_values": np.ones(3)}}) is None


async def test_the_client_derives_it_unless_told(make_client, redis):
    client, plain = make_client(), make_client(derive_affinity=False)
    await client.submit_many([TEXT, "Hi"])
    await client.submit(TEXT, affinity="mine")
    await client.submit(TEXT, affinity="")
    await plain.submit(TEXT)
    assert await affinities(redis) == [derive_affinity({"prompt": TEXT}).encode(), None, b"mine", None, None]


async def test_the_gateway_keeps_tenants_apart_and_can_be_told(redis_url, redis, stack):
    deriving, plain = (
        stack.enter_context(GatewayProcess(redis_url, "--queue=chat", *KEY_FLAGS, *flags))
        for flags in ([], ["--no-derive-affinity"])
    )
    http = await stack.enter_async_context(httpx2.AsyncClient(timeout=60, trust_env=False))
    calls = [
        (deriving, "ada", {"prompt": TEXT + "a"}),
        (deriving, "ada", {"prompt": TEXT + "b"}),
        (deriving, "bob", {"prompt": TEXT + "a"}),
        (deriving, "ada", {"prompt": TEXT, "prompt_cache_key": "k"}),
        (plain, "ada", {"prompt": "Hi", "prompt_cache_key": "k"}),
        (plain, "ada", {"prompt": TEXT}),
    ]
    for number, (gateway, tenant, body) in enumerate(calls):
        headers = {"Authorization": f"Bearer {KEYS[tenant]}"}
        call = http.post(gateway.url + COMPLETIONS, json={"model": "chat"} | body, headers=headers)
        stack.callback(asyncio.create_task(call).cancel)

        async def is_queued(before=number):
            return await redis.xlen(CHAT.requests) > before

        await eventually(is_queued)
    first, second, bobs, keyed, keyed_too, none = await affinities(redis)
    assert (first, keyed, none) == (second, keyed_too, None)
    assert len({first, bobs, keyed, None}) == 4
