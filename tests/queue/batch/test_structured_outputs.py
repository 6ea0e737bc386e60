import json

import pytest

from tailrace import TailraceError
from tailrace.batch.structured_outputs import read_schema

SCHEMA = {"type": "object", "properties": {"schema": {"enum": ["café"]}}}
NAMED = {"name": "place", "strict": True, "schema": SCHEMA}
FORMAT = {"type": "json_schema", "json_schema": NAMED}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("document", [SCHEMA, NAMED, FORMAT, {"response_format": FORMAT}])
def test_a_schema_is_read_bare_or_in_openais_wrapping(tmp_path, document, encoding):
    (path := tmp_path / "schema.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert read_schema(path) == SCHEMA


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"city": "string", "type": "capital"}', "not a JSON Schema"),
        (b"{}", "not a JSON Schema"),
        (b"[]", "not a JSON Schema"),
        (b'{"type": "object"\n"title": "a"}', "not valid JSON: .*line 2"),
        (b"[" * 100_000, "not valid JSON"),
        ('{"const": "café"}'.encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_schema_is_refused_with_the_cause(tmp_path, data, cause):
    (path := tmp_path / "schema.json").write_bytes(data)
    with pytest.raises(TailraceError, match=cause):
        read_schema(path)
