"""A folder's revision ends in a digest, which is missing from what an earlier release stored."""

import json

import pytest

from tailrace import TailraceError
from tailrace.control.status import live_workers
from tests.support.consumers import tokens
from tests.support.raw_queue import KEYS

SAMPLED = "local-0123456789abcdef"
FIRST, SECOND = f"{SAMPLED}+{'a' * 32}", f"{SAMPLED}+{'b' * 32}"


@pytest.fixture
def holder_at(make_holder):
    def make(name, revision):
        holder = make_holder(name)
        holder.info.revision = revision
        return holder

    return make


async def test_workers_with_and_without_a_digest_share_a_queue_but_two_digests_do_not(queue, holder_at):
    old, new, other = holder_at("old", SAMPLED), holder_at("new", FIRST), holder_at("other", SECOND)
    for holder in old, new, old:
        await holder.announce(holder.info)
    assert await live_workers(queue.redis, KEYS) == [new.info, old.info]
    # A worker of release 0.1.0 compares this field with its own revision.
    records = await queue.redis.hvals(KEYS.workers)
    assert [json.loads(record.partition(b" ")[2])["revision"] for record in records] == [SAMPLED] * 2
    with pytest.raises(TailraceError, match=r"\+a{32} \(worker new\), not .*\+b{32}"):
        await other.check(other.info)


@pytest.mark.parametrize(
    ("began", "continues", "code"),
    [(SAMPLED, FIRST, None), (FIRST, FIRST, None), (FIRST, SECOND, "model_changed")],
)
async def test_progress_resumes_unless_it_has_another_digest(queue, holder_at, began, continues, code):
    first, second = holder_at("first", began), holder_at("second", continues)
    await queue.add("r")
    (claim,) = await first.take()
    await first.append(claim, tokens(0, 1))
    await first.lapse(claim)
    (claim,) = await second.take()
    assert (claim.terminal_error and claim.terminal_error.code) == code
