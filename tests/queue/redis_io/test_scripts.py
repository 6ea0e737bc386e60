import pytest

from tailrace.redis_io import scripts
from tailrace.redis_io.keys import QueueKeys
from tailrace.redis_io.scripts import Script

FILES = {
    "shared.lua": "-- @key WAITING  a comment\n-- @arg policy: json\n",
    "helper.lua": "-- @include shared.lua\nlocal function twice(number) return 2 * number end\n",
    "main.lua": """#!lua flags=no-writes
-- @include shared.lua
-- @arg rest: list
-- @include helper.lua
-- @key OWN
-- @arg count: number
-- @arg is_on: boolean
return { WAITING, OWN, policy.name, twice(count), tostring(is_on), #rest, rest[#rest] }
""",
    "plain.lua": "return { KEYS[1], ARGV[2] }",
}


@pytest.fixture(autouse=True)
def lua_folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(scripts, "PACKAGE_FOLDER", tmp_path)


async def test_keys_and_arguments_are_bound_by_name_across_includes(redis_client):
    script = Script("main.lua")
    values = {"is_on": False, "rest": range(9000), "count": 21, "own": "mine", "policy": '{"name": "fair"}'}
    expected = [b"ns:{q}:waiting", b"mine", b"fair", 42, b"false", 9000, b"8999"]
    await redis_client.script_flush()
    for _ in ("loaded by EVAL", "run by its hash"):
        assert await script.run(redis_client, QueueKeys("ns", "q"), **values) == expected
    assert await redis_client.execute_command(*script.command(QueueKeys("ns", "q"), **values)) == expected
    with pytest.raises(TypeError, match="declares no extra"):
        script.command(QueueKeys(), **values, extra=1)


async def test_a_script_that_declares_nothing_is_sent_as_it_is(redis_client):
    command = Script("plain.lua").command(KEYS=["key"], ARGV=[1, 2])
    assert command[1] == FILES["plain.lua"]
    assert await redis_client.execute_command(*command) == [b"key", b"2"]
