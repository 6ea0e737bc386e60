"""Lark grammars that hold a call's arguments to its function's schema."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

Schemas = Mapping[str, dict[str, Any] | None]
"""Each function's parameters, by its name."""

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# With no free white space, a line break can only be the end of a call.
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def forced_calls(schemas: Schemas, parallel: bool, strict_names: Collection[str] = ()) -> str:
    """Nothing but lines of `{"name": "f", "arguments": {...}}`."""
    start = 'start: call ("\\n" call)*' if parallel else "start: call"
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in schemas]
    return "\n".join([start, *_call_rules(heads, schemas, strict_names)])


def text_with_calls(schemas: Schemas) -> str:
    """Any text, but what follows a `call_opening` is the rest of a valid call.

    What goes around a call, such as `<tool_call>`, differs between models, and is left to them.
    """
    rules = [
        "start: (TEXT? special_token | call)* TEXT?",
        "TEXT: /(?s:.+)/",
        "%import tailrace.special_token",
    ]
    heads = []
    for number, name in enumerate(schemas):
        rules.append(f"opening_{number}[lazy]: /(?s:.*){call_opening(name)}/")
        heads.append(f'opening_{number} /, "(arguments|parameters)": /')
    return "\n".join([*rules, *_call_rules(heads, schemas, schemas)])


def call_opening(name: str) -> str:
    """A regex that Python and the grammar read alike."""
    return rf'\{{\s*"name"\s*:\s*"{re.escape(name)}"'


def _call_rules(heads: list[str], schemas: Schemas, strict_names: Collection[str]) -> list[str]:
    """Each schema is a root, so its `$ref`s still hold."""
    rules = ["call: " + " | ".join(f"call_{number}" for number in range(len(heads)))]
    for number, (head, (name, parameters)) in enumerate(zip(heads, schemas.items(), strict=True)):
        options = _ON_ONE_LINE | {"lenient": name not in strict_names}
        schema = {"type": "object", **(parameters or _NO_PARAMETERS), "x-guidance": options}
        # An error in a schema names its rule, and so the function.
        rule = f"tool_{number}_{re.sub('[^a-z0-9]', '_', name.lower())}"
        rules.append(f'call_{number}: {head} {rule} "}}"')
        rules.append(f"{rule}: %json {json.dumps(schema, ensure_ascii=False)}")
    return rules
