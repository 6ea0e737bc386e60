import datetime
import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tailrace import TailraceError
from tests.support import batch_files


def rows_of(data, name, template):
    return batch_files.rows_of(data, name, template=template, raw=True)


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.csv", b'Report\n\nTitle;Body Text;n\nSky;"{{ 7 * 7 }} <b> & {% if";3\n;b;\n'),
        (
            "in.jsonl",
            jsonl({"title": "Sky", "Body Text": "{{ 7 * 7 }} <b> & {% if", "n": 3}, {"Body Text": "b"}),
        ),
        ("in", parquet(title=["Sky", None], n=[3, None], **{"Body Text": ["{{ 7 * 7 }} <b> & {% if", "b"]})),
    ],
    ids=["csv", "jsonl", "parquet"],
)
def test_every_format_gives_the_same_prompts_and_a_cell_is_never_rendered(name, data):
    rows = rows_of(data, name, "{{ title }}|{{ row['Body Text'] }}|{{ body_text | length }}|{{ row.n }}")
    assert [row.body["prompt"] for row in rows] == ["Sky|{{ 7 * 7 }} <b> & {% if|23|3", "|b|1|"]
    with pytest.raises(TailraceError, match=r"no column 'titel' or 'Body', which --template .*Body Text"):
        rows_of(data, name, "{% if false %}{{ titel }}{% endif %}{{ n }}{{ row['Body'] }}")
    with pytest.raises(TailraceError, match="no column 'titel'"):
        rows_of(data, name, "{{ titel }}")


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (pa.array([float("nan")]), ""),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([[0.1, None]], pa.list_(pa.float32(), 2)), "[0.1, null]"),
        ([2**62 + 1], "4611686018427387905"),
        ([Decimal("0.00000010")], "0.00000010"),
        ([True], "true"),
        ([datetime.date(2024, 1, 5)], "2024-01-05"),
        ([datetime.datetime(2024, 1, 5, 13, tzinfo=datetime.UTC)], "2024-01-05 13:00:00+00:00"),
        (pa.array([10**18 + 1], pa.timestamp("ns")), "2001-09-09 01:46:40.000000001"),
        (pa.array([3_000_000], pa.date32()), "10183-09-21"),
        (["é".encode()], "é"),
        (pa.array(["é"]).dictionary_encode(), "é"),
        ([{"a": ["é", None], "on": datetime.date(2024, 1, 5)}], '{"a": ["é", null], "on": "2024-01-05"}'),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), '{"a": 1}'),
    ],
)
def test_a_typed_cell_reads_as_a_person_would_write_it(cell, text):
    [row] = rows_of(parquet(x=cell), "in.parquet", "[{{ x }}]")
    assert row.body["prompt"] == f"[{text}]"


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ null | upper }}{{ null ~ '.' }}{{ null.strip() }}{{ null.a.b }}{{ nan }}", "."),
        ("{{ null | default('none') }} {{ null or 0 }} {{ null is none }}", "none 0 true"),
        ("{% for tag in null %}x{% else %}no{% endfor %} {{ tags | join('/') }}", "no a//<é>"),
        ("{{ order.items[0] + 1 }} {{ tags | tojson }}", '2 ["a", null, "<é>"]'),
        ("{{ namespace }} {% for n in range(2) %}{{ loop.length }}{% endfor %}", "ns 22"),
        ("{{ row.get('absent', 'x') }} {{ row | length }}", "x 5"),
    ],
)
def test_nulls_and_nested_values_work_in_expressions(template, prompt):
    record = {"null": None, "nan": float("nan"), "tags": ["a", None, "<é>"], "order": {"items": [1]}}
    [row] = rows_of(jsonl(record | {"namespace": "ns"}), "in.jsonl", template)
    assert row.body["prompt"] == prompt


def test_a_row_that_the_template_fails_on_is_one_error_row():
    bad, empty, good = rows_of(jsonl({"n": 0}, {"n": None}, {"n": 4}), "in.jsonl", "{{ 8 // n }}")
    assert ("zero" in bad.error.message, "default" in empty.error.message) == (True, True)
    assert good.body["prompt"] == "2"


@pytest.mark.parametrize(
    "template",
    [
        "{{ x * 10**12 }}",
        "{{ x }}{{ 9 ** (9 ** 9) }}",
        "{{ x }}{{ 'a' | center(1000000000000) }}",
        "{{ x.ljust(10**12) }}",
        "{{ x }}{{ (1).to_bytes(10**9) | length }}",
        "{{ x }}{{ 1 | round(-(10**12)) }}",
        "{{ '%999999999999s' % x }}",
        "{{ '{:>999999999999}'.format(x) }}",
        "{% set n = namespace(s=x) %}{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for _ in range(99999) %}{{ x * 999 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ x }}{{ again() }}",
    ],
)
def test_a_template_cannot_fill_the_memory(template):
    [row] = rows_of(jsonl({"x": "a"}), "in.jsonl", template)
    assert "the template" in row.error.message
    assert "MemoryError" not in row.error.message


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in x %}{% for b in x %}{% for c in x %}{% endfor %}{% endfor %}{% endfor %}", "steps"),
        ("{{ x.__class__ }}", "may not"),
        ("Summarize {x}", "names no column"),
        ("a\n{{ Body Text }}", r"line 2 of --template: .*row\['Body Text'\]"),
        ("{{ x | shout }}", "shout"),
    ],
)
def test_a_faulty_template_stops_the_batch_with_the_cause(template, cause):
    with pytest.raises(TailraceError, match=cause):
        rows_of(jsonl({"x": "a" * 10_000}), "in.jsonl", template)
