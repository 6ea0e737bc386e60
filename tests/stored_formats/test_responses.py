"""Opens stored responses of version 1, and finishes their work. Later releases must pass this unchanged.

The sample is one conversation: a response, a background one that has ended, and one that has yet to run.
"""

import json
from pathlib import Path

from tests.support.gateway import KEY_FLAGS, GatewayProcess, checked
from tests.support.redis import RedisServer
from tests.support.workers import WorkerProcess

SAMPLE = json.loads((Path(__file__).parent / "responses_1.json").read_text())


def test_stored_responses_open_replay_and_finish(tmp_path, tiny_model):
    for name, text in SAMPLE.items():
        (path := tmp_path / "tailrace" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    first, second, third = [Path(name).name for name in SAMPLE if "." not in name]
    with (
        RedisServer() as redis,
        WorkerProcess(redis.url, tiny_model, stand_in_step_seconds=0),
        GatewayProcess(redis.url, *KEY_FLAGS, f"--storage={tmp_path}", "--queue=default") as gateway,
        gateway.client() as client,
    ):
        assert checked(client.responses.retrieve(first)).output_text == "Stored  unquestionably."
        events = client.responses.retrieve(second, stream=True)
        deltas = {e.sequence_number: e.delta for e in events if e.type.endswith(".delta")}
        assert deltas == {5: "Hm.", 11: "Stored", 12: "  unquesti", 13: "onably."}
        *_, last = client.responses.retrieve(third, stream=True)
        assert last.response.usage.output_tokens == 3
        items = client.responses.input_items.list(third, order="asc").data
        assert [item.content[0].text for item in items[::3]] == ["First?", "Second?", "Third?"]
