"""Targets that read uploads, the gateway's own files, and a batch's tables and templates."""

import asyncio
import atexit
import gzip
import io
import json
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from starlette.requests import Request

from tailrace.api.errors import error_response
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.files import file_rows
from tailrace.batch.inputs.rows import InputOptions
from tailrace.batch.inputs.template import Template
from tailrace.batch.plan import Plan
from tailrace.batch.tables.input_columns import InputColumns
from tailrace.gateway.batches.records import Batches
from tailrace.gateway.batches.routes import BatchRoutes
from tailrace.gateway.batches.validation import first_model, valid_rows
from tailrace.gateway.bodies import decode_body
from tailrace.gateway.config import GatewayOptions
from tailrace.gateway.files.upload import receive_file
from tailrace.gateway.queues import Queues
from tailrace.gateway.tenants.api_keys import KeyRing
from tailrace.gateway.webhooks import read_endpoints
from tailrace.storage.files import Files
from tailrace.storage.objects import storage_at
from tailrace.wire.errors import RequestError, TailraceError
from tests.fuzz.front_targets import ENCODINGS, JSONL_ROWS, TABLES, multipart
from tests.fuzz.mutations import NUMBERS, TEXTS, as_json, spoil, spoil_bytes

UPLOAD = {"purpose": "batch", "expires_after[anchor]": "created_at", "expires_after[seconds]": 3600}
BATCH = {"input_file_id": "file-a", "endpoint": "/v1/chat/completions", "completion_window": "24h"}
BATCH_OPTIONS = {"metadata": {"a": "b"}, "output_expires_after": {"anchor": "created_at", "seconds": 3600}}
SECRET = "c2VjcmV0IG9mIHRoZSBmdXp6ZXI="
KEYS = f"# keys\nada:{SECRET} waiting=5 models=a,b\r\nbob: sk-bob tokens_per_minute=100 metrics=all\n"
WEBHOOKS = f"# hooks\nada https://u:p@a.example:8443/a?b whsec_{SECRET}\r\n* http://[::1]/ {SECRET}\n"
CELLS = {"prompt": "Say it", "n": 3, "tags": ["a", None, "b"], "order": {"items": [1.5], "by": "Ada"}}
TEMPLATES = [
    "{{ prompt | upper | truncate(9) }} {{ row['n'] * 2 ** 3 }} {{ order.by ~ '!' }} {{ order | tojson(2) }}",
    "{% for tag in tags if tag %}{{ loop.index }}. {{ tag.center(9) }}{% endfor %}{{ range(n) | list }}",
    "{% set s = namespace(t=prompt) %}{% for i in range(3) %}{% set s.t = s.t + s.t %}{% endfor %}{{ s.t }}",
    "{{ '%5s' % prompt }} {{ '{:5}'.format(n) }} {{ '%.2f' | format(n) }} {{ n | round(2) }} {{ tags[1:] }}",
    "{% macro m(x) %}{{ x | indent(2) }}{% endmacro %}{{ m(prompt) | replace('a', 'bb') | wordwrap(4) }}",
    "{% if n > 2 and prompt is string %}{{ tags | select | join(', ' * 2) }}{% endif %}",
    "{{ tags | batch(2, 0) | list }} {{ tags | slice(2) | first }} {{ n.to_bytes(2) }}",
]


def _inserted(generator, text, pieces):
    for _ in range(generator.randint(1, 2)):
        at = generator.randrange(len(text))
        text = text[:at] + str(generator.choice(pieces)) + text[at + generator.randrange(3) :]
    return text


def _sometimes_spoiled(generator, data, chance):
    return spoil_bytes(generator, data) if generator.random() < chance else data


class Uploads:
    """What is accepted is stored whole, and what is refused takes none of the quota."""

    def __init__(self, folder):
        self._files, self._loop = Files(storage_at(str(folder), "storage")), asyncio.new_event_loop()
        atexit.register(self._loop.close)

    def make(self, generator, number):
        kind, data = b"multipart/form-data; boundary=cut", multipart(generator, UPLOAD, is_spoiled=number % 2)
        kind, data = _sometimes_spoiled(generator, kind, 0.1), _sometimes_spoiled(generator, data, 0.6)
        return kind, data, max(generator.choice([1, 7, 10**6]), len(data) // 300)

    def feed(self, case):
        kind, data, size = case
        pieces = (data[start : start + size] for start in range(0, len(data), size))

        async def receive():
            piece = next(pieces, b"")
            return {"type": "http.request", "body": piece, "more_body": bool(piece)}

        request = Request({"type": "http", "headers": [(b"content-type", kind)]}, receive)
        try:
            record = self._loop.run_until_complete(receive_file(request, None, self._files, GatewayOptions()))
        except RequestError as error:
            status, _ = error_response(error)
            assert 400 <= status < 500
            assert not self._files.used_bytes(None)
            raise
        with self._files.open(None, record.id, record.bytes) as file:
            assert file.read() + b"\r\n--" in data
        self._files.delete(None, record.id)


class BatchCalls:
    """The body that creates a batch, and then the validation of its file."""

    def __init__(self, folder):
        options, batches = GatewayOptions(), Batches(storage_at(str(folder), "storage"))
        self._routes = BatchRoutes(batches, None, Queues(options), None, options)  # It connects to nothing.
        self._rows = [row for row in JSONL_ROWS if row.get("url") == BATCH["endpoint"]]

    def make(self, generator, number):
        body = spoil(generator, [BATCH, BATCH | BATCH_OPTIONS]) if number % 2 else BATCH
        rows = [spoil(generator, self._rows) for _ in range(generator.randint(1, 2))]
        data = b"\n".join(map(as_json, rows)).decode().encode(generator.choice(ENCODINGS))
        return _sometimes_spoiled(generator, as_json(body), 0.1), _sometimes_spoiled(generator, data, 0.2)

    def feed(self, case):
        job, errors = self._routes._parse(decode_body(case[0]), None), []
        first_model(io.BytesIO(case[1]))
        job.model, job.models = "m", ["m"]
        with closing(Plan()) as plan:
            plan.add_rows(valid_rows(io.BytesIO(case[1]), job, errors, lambda row: row.line))
        msgspec.json.encode([job, errors])
        if errors:
            raise TailraceError(errors[0].message)


class GatewayFiles:
    """The files of keys and of webhooks. No error may show a secret."""

    def __init__(self, folder):
        self._path = folder / "settings"

    def make(self, generator, number):
        text = _inserted(generator, WEBHOOKS if number % 2 else KEYS, [*" :=,#\n\t[]@", *TEXTS, *NUMBERS])
        data = text.encode(generator.choice(ENCODINGS), "replace")
        return number % 2, _sometimes_spoiled(generator, data, 0.3)

    def feed(self, case):
        self._path.write_bytes(case[1])
        try:
            if case[0]:
                assert all(len(endpoint.secret) >= 16 for endpoint in read_endpoints(self._path))
            else:
                assert KeyRing(GatewayOptions(api_keys_file=self._path)).find("") is None
        except TailraceError as error:
            message = str(error)
            assert SECRET[4:12] not in message
            raise


def _parquet_files():
    columns = {name: [cell, None] for name, cell in CELLS.items()}
    columns |= {"day": [date(2024, 1, 2), None], "price": [Decimal("1.50"), None], "id": [b"a", b"\xff"]}
    columns["at"] = pa.array([datetime(2024, 1, 2), None], pa.timestamp("ns", "UTC"))
    columns["system"] = pa.array(["a", "a"]).dictionary_encode()
    columns["ratios"] = pa.array([[("a", 0.1)], []], pa.map_(pa.string(), pa.float32()))
    for compression in "none", "snappy", "zstd":
        for store_schema in True, False:
            file = io.BytesIO()
            pq.write_table(pa.table(columns), file, compression=compression, store_schema=store_schema)
            yield file.getvalue()


class Tables:
    """Parquet and gzip, and the columns that any input passes on to an output that is a table."""

    def __init__(self, folder):
        pa.set_memory_pool(
            pa.system_memory_pool()
        )  # Arrow's own reserves more addresses than the cap allows.
        self._files = list(_parquet_files())
        for data in self._files:  # loads all that is lazy, and shows that these are valid
            self.feed(("in.parquet", data, {"template": "{{ row }}"}))

    def make(self, generator, number):
        options = generator.choice([{"column": "prompt"}, {"template": "{{ row }}"}])
        way = generator.randrange(4)
        if way == 0:
            rows = (spoil(generator, [CELLS]) for _ in range(3))
            return "in.jsonl", b"\n".join(map(as_json, rows)), options
        if way == 1:
            name, data = generator.choice([("in.csv", TABLES[0].encode()), ("in", self._files[0])])
            packed = gzip.compress(_sometimes_spoiled(generator, data, 0.3), mtime=0)
            return f"{name}.gz", _sometimes_spoiled(generator, packed, 0.7), options
        data = bytearray(generator.choice(self._files))
        for _ in range(generator.choice([1, 2, 5])):  # The length stays, so that the footer is still found.
            at, piece = (
                generator.randrange(len(data) - 8),
                generator.choice([b"\xff" * 4 + b"\7", b"\0", b"\x7f"]),
            )
            piece = generator.choice([piece, generator.randbytes(1)])
            data[at : at + len(piece)] = piece
        return "in.parquet", _sometimes_spoiled(generator, bytes(data), 0.1), options

    def feed(self, case):
        name, data, options = case
        with closing(InputColumns(infers_types=True)) as kept, closing(Plan()) as plan:
            reader = TableReader(InputOptions(**options), lambda note: None, kept.add)
            plan.add_rows(file_rows(io.BytesIO(data), Path(name), reader, {}))
            if plan.num_invalid == plan.num_rows:
                raise TailraceError("the table has no requests")
            schema = kept.schema()
            with pq.ParquetWriter(io.BytesIO(), schema) as writer:
                for _, columns in kept.batches(schema, plan.num_rows):
                    writer.write_batch(pa.record_batch(columns, schema=schema))


class Templates:
    def __init__(self, folder):
        pass

    def make(self, generator, number):
        source, cells = generator.choice(TEMPLATES), json.loads(as_json(spoil(generator, [CELLS])))
        pieces = [*"(){}%|.~*-'", "{{", "%}", "999999", "9999999999", " * 999999", "__class__", *TEXTS]
        if generator.random() < 0.3:  # A number is a count or a size, which is what a sandbox must bound.
            at = generator.choice([at for at, character in enumerate(source) if character.isdigit()])
            source = source[:at] + str(generator.choice(NUMBERS)) + source[at + 1 :]
        elif generator.random() < 0.6:
            source = _inserted(generator, source, pieces)
        return source, cells if isinstance(cells, dict) else CELLS

    def feed(self, case):
        try:
            Template(case[0], lambda note: None).render(case[1])
        except RequestError as error:
            if "MemoryError" in error.message:  # Only the cap has stopped it.
                raise MemoryError from error
            raise
