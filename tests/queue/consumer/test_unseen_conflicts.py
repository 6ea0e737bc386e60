"""An id that is reused before any worker has seen its first request."""

import pytest

from tailrace import AsyncClient, RequestError
from tests.support.consumers import tokens


async def test_a_different_request_never_gets_the_first_ones_output(redis_url, one):
    async with (
        AsyncClient(redis_url) as first,
        AsyncClient(redis_url) as same,
        AsyncClient(redis_url) as other,
    ):
        await first.submit("Paris is", id="r")
        await same.submit("Paris is", id="r")
        stream = await other.stream("Rome is", id="r", timeout=60)
        [claim] = await one.take()
        await one.append(claim, tokens(0, 5))
        with pytest.raises(RequestError, match="conflict: the id 'r' belongs to an earlier request"):
            await anext(stream)
        await one.finish(claim)
        for client in (first, same):
            assert (await client.result("r", timeout=60)).outputs[0].token_ids == [5]
