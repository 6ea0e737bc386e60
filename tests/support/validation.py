"""Passes requests through the engine's frontend alone, with no model behind it."""

import pytest

from tailrace.wire.errors import RequestError
from tailrace_engine.messages import CoreInfo
from tests.support.checkpoints import VOCABULARY

INFO = CoreInfo("cpu", "none", VOCABULARY, 1024, 1, 1, 16, 64, 0)
HELLO = [{"role": "user", "content": "hello"}]


def read(rig, request, progress=()):
    return rig.frontend.process_inputs(
        request, INFO, seed=7, priority=0, arrival_ms=0, progress=list(progress)
    ).core_request


def refusal(rig, request, progress=()):
    with pytest.raises(RequestError) as caught:
        read(rig, request, progress)
    assert len(caught.value.message) < 400
    return caught.value
