"""Loads the package's Lua scripts, and binds their keys and arguments by name.

A script declares what it takes, one to a line, and the loader turns each line into a `local`:

    -- @include requests.lua    the text of that file, from the same folder, unless it is included already
    -- @key WAITING             a key; by default the `QueueKeys` attribute of that name in lower case
    -- @arg token               a string
    -- @arg free_slots: number  or `boolean`, or `json` or `msgpack` for data that the script gets as a table
    -- @arg commits: list       all remaining arguments (or keys) as a table, wherever it is declared

Any text after a declaration is a comment. A script that declares nothing reads `KEYS` and `ARGV` itself, so
that programs in other languages can run it as it is. Its caller passes the lists `KEYS=` and `ARGV=`.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from redis.exceptions import NoScriptError

from tailrace.redis_io.connection import Command
from tailrace.redis_io.keys import QueueKeys

PACKAGE_FOLDER = Path(__file__).parent.parent

_INCLUDE = re.compile(r"^-- @include (\S+).*$", re.MULTILINE)
_DECLARATION = re.compile(r"^-- @(key|arg) (\w+)(?:: (\w+))?.*$", re.MULTILINE)
_READERS = {
    "": "{}",
    "number": "tonumber({})",
    "boolean": "{} == '1'",
    "json": "cjson.decode({})",
    "msgpack": "cmsgpack.unpack({})",
}


class Script:
    """One script, read when the object is made. `path` starts at the folder `tailrace`."""

    def __init__(self, path: str) -> None:
        text = _read_with_includes(PACKAGE_FOLDER / path, set())
        declared = _DECLARATION.findall(text)
        self._keys = [name.lower() for role, name, kind in declared if role == "key" and kind != "list"]
        self._arguments = [name.lower() for role, name, kind in declared if role == "arg" and kind != "list"]
        lists = {role: name.lower() for role, name, kind in declared if kind == "list"}
        self._key_list, self._argument_list = lists.get("key", "KEYS"), lists.get("arg", "ARGV")
        self._source = _DECLARATION.sub(self._to_local, text)
        self._hash = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()

    async def run(self, redis: Any, queue: QueueKeys | None = None, /, **values: Any) -> Any:
        """Run the script by its hash. `values` are its keys and arguments, named in lower case."""
        bound = self._bind(queue, values)
        try:
            return await redis.execute_command("EVALSHA", self._hash, *bound)
        except NoScriptError:  # EVAL also loads the script, on just the node that needs it.
            return await redis.execute_command("EVAL", self._source, *bound)

    def command(self, queue: QueueKeys | None = None, /, **values: Any) -> Command:
        """The same call as an `EVAL`: for pipelines, and for producers, whose ACL may lack `EVALSHA`."""
        return "EVAL", self._source, *self._bind(queue, values)

    def _bind(self, queue: QueueKeys | None, values: dict[str, Any]) -> list[Any]:
        keys = [values.pop(name, None) or getattr(queue, name) for name in self._keys]
        keys += values.pop(self._key_list, ())
        arguments = [int(v) if isinstance(v, bool) else v for v in map(values.pop, self._arguments)]
        arguments += values.pop(self._argument_list, ())
        if values:
            raise TypeError(f"the script declares no {', '.join(values)}")
        return [len(keys), *keys, *arguments]

    def _to_local(self, declaration: re.Match[str]) -> str:
        role, name, kind = declaration.groups("")
        table, names = ("KEYS", self._keys) if role == "key" else ("ARGV", self._arguments)
        if kind == "list":  # Lua's `unpack` fails past 8,000 values.
            skip = len(names)
            return f"local {name} = {{}} for i = 1, #{table} - {skip} do {name}[i] = {table}[i + {skip}] end"
        return f"local {name} = " + _READERS[kind].format(f"{table}[{names.index(name.lower()) + 1}]")


def _read_with_includes(path: Path, included: set[Path]) -> str:
    if path in included:
        return ""
    included.add(path)
    return _INCLUDE.sub(lambda line: _read_with_includes(path.parent / line[1], included), path.read_text())
