"""The order of a batch's rows, with no Redis and no model."""

import asyncio
import heapq
import random
import string
from collections import Counter, defaultdict
from contextlib import closing
from itertools import groupby

import pytest

from tailrace.api.endpoints import CHAT_PATH, COMPLETIONS_PATH
from tailrace.batch.inputs.rows import Row
from tailrace.batch.plan import Plan


def text(seed, length):
    return "".join(random.Random(repr(seed)).choices(string.ascii_lowercase + "  é", k=length))


def chat(content, system="", max_tokens=8):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
    return CHAT_PATH, {"messages": messages, "max_tokens": max_tokens}


def plan_of(requests):
    plan = Plan()
    plan.add_rows(Row(line, f"r{line}", url, body) for line, (url, body) in enumerate(requests))
    return closing(plan)


async def placed(requests, num_workers=1):
    """Each row's index and affinity, in the order in which they are sent."""
    with plan_of(requests) as plan:
        placements = list((await plan.arrange("run", (), 256)).placements(1024, lambda: num_workers))
    assert sorted(line for line, _ in placements) == list(range(len(requests)))
    return placements


def shuffled_pairs(documents, questions):
    pairs = [(document, question) for document in range(documents) for question in range(questions)]
    random.Random(0).shuffle(pairs)
    return pairs


def with_image(document, question):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{document[:40]}"}}
    return chat([image, {"type": "text", "text": question}])


FORMS = {
    "chat": lambda document, question: chat(document + question),
    "system prompt": lambda document, question: chat(document + question, system=text("system", 2000)),
    "long system prompt": lambda document, question: chat(document + question, system=text("system", 40_000)),
    "document as system": lambda document, question: chat(question, system=document),
    "image": with_image,
    "completion": lambda document, question: (COMPLETIONS_PATH, {"prompt": document + question}),
    "response": lambda document, question: (
        "/v1/responses",
        {"input": question, "instructions": document, "max_output_tokens": 8},
    ),
    "message": lambda document, question: ("/v1/messages", chat(document + question)[1]),
    "token IDs": lambda document, question: (None, {"prompt_token_ids": list(map(ord, document + question))}),
}


@pytest.mark.parametrize("form", FORMS)
async def test_the_questions_on_a_document_run_together_and_the_documents_spread(form):
    pairs = shuffled_pairs(24, 5)
    placements = await placed([FORMS[form](text(d, 3000), text((d, q), 90)) for d, q in pairs])
    runs = [key for key, _ in groupby((pairs[line][0], affinity) for line, affinity in placements)]
    assert len(runs) == 24
    documents_by_affinity = Counter(affinity for _, affinity in runs)
    assert None not in documents_by_affinity
    assert max(documents_by_affinity.values()) <= 24 // 4


@pytest.mark.parametrize("count", [40, 2000])
async def test_a_system_prompt_alone_does_not_send_the_batch_to_one_worker(count):
    placements = await placed([chat(text(n, 100), system=text("system", 1000)) for n in range(count)])
    affinities = Counter(affinity for _, affinity in placements if affinity)
    assert max(affinities.values(), default=0) <= count // 4


async def test_each_worker_finds_a_large_group_of_its_own_near_the_front():
    pairs = shuffled_pairs(8, 100)
    placements = await placed([chat(text(d, 3000) + text((d, q), 90)) for d, q in pairs], num_workers=4)
    places = defaultdict(list)
    for place, (_, affinity) in enumerate(placements):
        places[affinity].append(place)
    assert sorted(map(len, places.values())) == [100] * 8
    assert len({affinity for _, affinity in placements[: 4 * 32]}) == 4
    assert all(found[-1] - found[0] < 4 * 128 for found in places.values())


def steps_to_finish(lengths, slots):
    ends = [0] * slots
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


@pytest.mark.parametrize("system", ["", text("system", 20_000)], ids=["no prefix", "one prefix"])
async def test_the_longest_rows_start_early_enough_to_leave_no_tail(system):
    lengths = [20] * 1000 + [200] * 100 + [1200] * 4
    placements = await placed([chat(text(n, 40), system, length) for n, length in enumerate(lengths)])
    shortest = sum(lengths) / 32
    assert steps_to_finish(lengths, 32) > 1.7 * shortest
    assert steps_to_finish([lengths[line] for line, _ in placements], 32) < 1.05 * shortest


async def test_long_and_short_rows_mix():
    lengths = [10] * 5000 + [300] * 5000
    placements = await placed([chat(str(n), max_tokens=length) for n, length in enumerate(lengths)])
    order = [lengths[line] for line, _ in placements]
    assert all(30 < order[start : start + 100].count(300) < 70 for start in range(0, 8000, 100))
    assert set(order[-500:]) == {10}


async def test_rows_with_nothing_to_gain_keep_the_files_order():
    assert await placed([chat(text(n, 100)) for n in range(50)]) == [(line, None) for line in range(50)]


async def test_a_malformed_body_still_gets_its_place():
    odd = [None, 7, -1, 2**70, 1e300, "x", [], [[]], [None], [-1], [[2**40]], {}, [{}], [{"role": 1}]]
    odd += [[{"role": "user", "content": content}] for content in (7, [7], [{"text": 7}], [{"image": 7}])]
    names = "prompt", "messages", "tools", "max_tokens", "sampling", "task", "model", "prompt_token_ids"
    await placed([(url, {name: value}) for url in (None, CHAT_PATH) for name in names for value in odd])


async def test_cancelling_the_planning_leaves_the_rows_readable():
    with plan_of([chat(str(n)) for n in range(10_000)]) as plan:
        task = asyncio.create_task(plan.arrange("run", (), 256))
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert all(plan.row(line).body for line in range(10_000))
