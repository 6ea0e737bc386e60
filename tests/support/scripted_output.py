"""A stand-in for a worker: it writes chosen result entries to a real Redis, so tests choose every chunk."""

from tailrace.redis_io.keys import QueueKeys
from tailrace.wire.messages import Output, Result
from tailrace.wire.results import encode_result

KEYS = QueueKeys()


def text_of(token_ids):
    return "".join(f"é{token} " for token in token_ids)


def stretch(token_ids, start, end, *, index=0, finish=None):
    """The output that carries `token_ids[start:end]`."""
    return Output(
        index=index,
        offset=start,
        text_offset=len(text_of(token_ids[:start]).encode()),
        token_ids=list(token_ids[start:end]),
        text=text_of(token_ids[start:end]),
        finish_reason=finish,
    )


def entries_of(token_ids, *cuts):
    """A whole result stream for one output, cut at the given token counts."""
    bounds = [0, *cuts]
    entries = [Result(outputs=[stretch(token_ids, a, b)]) for a, b in zip(bounds, cuts, strict=False)]
    last = stretch(token_ids, bounds[-1], len(token_ids), finish="length")
    return [*entries, Result(outputs=[last], finished=True, model="scripted")]


async def write(redis, request_id, *entries, as_json=False, entry_id="*"):
    for entry in entries:
        await redis.xadd(KEYS.results(request_id), encode_result(entry, as_json=as_json), id=entry_id)
        await redis.hset(KEYS.state(request_id), "status", "finished" if entry.finished else "running")


def tokens_in(deltas, index=0):
    return [
        token for delta in deltas for part in delta.outputs if part.index == index for token in part.token_ids
    ]
