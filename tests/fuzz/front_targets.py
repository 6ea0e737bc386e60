"""Targets that read what a gateway is sent, and the files of a batch."""

import asyncio
import atexit
import json
from contextlib import closing
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import msgspec
from starlette.requests import Request

from tailrace.api.endpoints import ENDPOINTS, parse_call
from tailrace.api.errors import error_response
from tailrace.batch.inputs.columns import TableReader
from tailrace.batch.inputs.rows import InputOptions, Row
from tailrace.batch.inputs.sources import Source
from tailrace.batch.jobs import Job, Translator
from tailrace.batch.load import load_sources
from tailrace.batch.output import OutputFile
from tailrace.batch.plan import Plan
from tailrace.batch.progress import note
from tailrace.batch.structured_outputs import read_schema
from tailrace.client.affinity import derive_affinity
from tailrace.gateway.bodies import decode_body, read_form, read_json
from tailrace.media.hosts import AllowedHosts
from tailrace.wire.errors import RequestError, TailraceError
from tailrace.wire.requests import encode_request
from tests.fuzz import samples
from tests.fuzz.mutations import LARGE_JSON_BODIES, TEXTS, as_json, large_body, spoil, spoil_bytes

RUN = "0123456789abcdef01234567"
FORM_PATH = "/v1/audio/transcriptions"
FORM = {"model": "m", "language": "de", "temperature": 0.5, "seed": 1, "response_format": "verbose_json"}
FORM |= {"timestamp_granularities[]": "segment", "priority": 1, "stream": False, "prompt": "a"}
JSONL_ROWS = [
    *({"custom_id": "a", "method": "POST", "url": u, "body": b[0]} for u, b in samples.OPENAI_CALLS.items()),
    *({"id": 7, "body": body} for bodies in samples.OPENAI_CALLS.values() for body in bodies[1:]),
    *(body for body in samples.TEXT_REQUESTS if "prompt_embeds" not in body),
]
TABLES = [
    'id,prompt,system,image\n1,"Say ""a"",\nplease",Be brief,a.png\n2,b,,"data:,"\n2,c,d,missing.png\n',
    'A title\r\n\r\nCustom ID;Prompt;"two\r\nlines";image\r\na; "b" ;c;x\\a.png\r\n;;\r\n',
    "prompt\timage\nb\t../a.png\nprompt\timage\nc\t.\n",
    "prompt\na, b\nc; d\n",
]
ENCODINGS = ["utf-8"] * 6 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "utf-7", "shift_jis"]


class Gateway:
    def __init__(self, folder):
        self._loop = asyncio.new_event_loop()
        atexit.register(self._loop.close)

    def make(self, generator, number):
        if number < LARGE_JSON_BODIES:
            return "/v1/completions", b"application/json", large_body(-1 - number)
        path = generator.choice([*samples.OPENAI_CALLS, "/v1/chat/completions", FORM_PATH])
        if ENDPOINTS[path].takes_form:
            kind, data = b"multipart/form-data; boundary=cut; charset=utf-8", multipart(generator, FORM)
        else:
            kind, data = b"application/json", as_json(spoil(generator, samples.OPENAI_CALLS[path]))
        kind = spoil_bytes(generator, kind) if generator.random() < 0.1 else kind
        return path, kind, spoil_bytes(generator, data) if generator.random() < 0.25 else data

    def feed(self, case):
        path, kind, data = case

        async def receive():
            return {"type": "http.request", "body": data}

        request = Request({"type": "http", "headers": [(b"content-type", kind)]}, receive)
        try:
            if ENDPOINTS[path].takes_form:
                body = self._loop.run_until_complete(read_form(request, 2**24))
            else:
                body = decode_body(self._loop.run_until_complete(read_json(request, 2**24)))
            for queued in parse_call(path, body).requests:
                encode_request(queued, "a", {"affinity": derive_affinity(queued)})
        except RequestError as error:
            status, answer = error_response(error)
            assert 400 <= status < 500
            json.dumps(answer, ensure_ascii=False).encode()
            raise


class ImageUrls:
    """Nothing is fetched. The standard library must find a listed host in the URL that would be."""

    def __init__(self, folder):
        self._hosts = AllowedHosts(["a.example", "*.b.example", "[::1]"])

    def make(self, generator, number):
        url = generator.choice(["https://u:p@a.example:8443/a?b#c", "http://x.b.example/a", "http://[::1]/a"])
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(url))
            piece = generator.choice([*"@\\/:.#?%[] \t\u3002", "c.example", "xn--", generator.choice(TEXTS)])
            url = url[:at] + piece + url[at + generator.randrange(2) :]
        return url

    def feed(self, url):
        request = httpx2.Request("GET", self._hosts.parse(url, "image_url"))
        host = urlsplit(f"//{request.headers['host']}").hostname
        assert host == "a.example" or host.endswith(".b.example") or ip_address(host) == ip_address("::1")


def multipart(generator, form, is_spoiled=True):
    fields = spoil(generator, [form]) if is_spoiled else form
    parts = [(b'name="file"; filename="a.wav"', samples.wav_file()[:60])]
    for name, value in fields.items() if isinstance(fields, dict) else ():
        parts.append(tuple(text.encode(errors="surrogatepass") for text in (f'name="{name}"', str(value))))
    return (
        b"".join(b"--cut\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % p for p in parts) + b"--cut--"
    )


def load_input(plan, path, options):
    return load_sources(plan, [Source(path)], TableReader(options, note), None).sha256


def _refused(rows, options, schema, folder):
    """The error rows of those that do not become requests."""
    reading = {"options": options, "schema": schema, "image_folder": folder.resolve()}
    translator = Translator(run=RUN, **reading, priority=1, entry_fields={}, note_once=print)
    return [job for job in map(translator.job, rows) if not isinstance(job, Job)]


class BatchInput:
    """A file counts as accepted if some row of it becomes a request. Each of the others gets an error row."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "a.png").write_bytes(b"\x89PNG")

    def make(self, generator, number):
        if number < LARGE_JSON_BODIES:
            return "in.csv" if number % 2 else "in.jsonl", {}, b"prompt\n" + large_body(-1 - number)
        encoding, options = generator.choice(ENCODINGS), {}
        if generator.random() < 0.5:
            name, rows = "in.jsonl", (spoil(generator, JSONL_ROWS) for _ in range(generator.randint(1, 3)))
            text = b"\n".join(map(as_json, rows)).decode()
        else:
            name, text = generator.choice(["in.csv", "in.csv", "in.txt", "in"]), generator.choice(TABLES)
            at = generator.randrange(len(text))
            text = text[:at] + generator.choice(TEXTS) + text[at:]
            options = generator.choice(
                [{}, {"image_column": "image"}, {"raw": True}, {"embed": True}, {"entities": True}]
            )
        if generator.random() < 0.3:
            options = options | {"encoding": generator.choice([encoding, *ENCODINGS, "hex", "idna"])}
        data = text.encode(encoding, "surrogatepass" if encoding.startswith("utf") else "replace")
        return name, options, spoil_bytes(generator, data) if generator.random() < 0.5 else data

    def feed(self, case):
        path, options = self._folder / case[0], InputOptions(**case[1])
        path.write_bytes(case[2])
        with closing(Plan()) as plan:
            load_input(plan, path, options)
            lines = plan._database.execute("SELECT line FROM rows ORDER BY line").fetchall()
            refused = _refused([plan.row(line) for (line,) in lines], options, None, self._folder)
        msgspec.json.encode(refused)
        assert all(400 <= row.response.status_code < 500 for row in refused)
        if len(refused) == plan.num_rows:
            raise TailraceError(refused[0].error.message)


class BatchSchema:
    def __init__(self, folder):
        self._path = folder / "schema.json"

    def make(self, generator, number):
        named = {"name": "a", "schema": samples.SCHEMA}
        schema = spoil(generator, [samples.SCHEMA, named, {"type": "json_schema", "json_schema": named}])
        data = as_json(schema).decode().encode(generator.choice(ENCODINGS))
        return spoil_bytes(generator, data) if generator.random() < 0.3 else data

    def feed(self, data):
        self._path.write_bytes(data)
        rows = [Row(1, "a", None, {"prompt": "a"}), Row(2, "b", "/v1/completions", {"prompt": ["a", "b"]})]
        msgspec.json.encode(_refused(rows, InputOptions(), read_schema(self._path), self._path.parent))


class BatchOutput:
    """Reopens a damaged output. A refusal leaves its bytes alone, and only a torn last row is ever cut."""

    def __init__(self, folder):
        self._input, self._output = folder / "in.txt", folder / "out.jsonl"
        self._input.write_text("a\nb\nc\n")
        with closing(Plan()) as plan:
            digest = load_input(plan, self._input, InputOptions())
        self._manifest = {"v": 1, "run": RUN, "input_sha256": digest, "options": {"seed": 1}}
        answered = {"status_code": 200, "request_id": "a", "body": {"usage": {"completion_tokens": 2}}}
        self._rows = [
            {"id": f"batch_req_{RUN}_{n}", "custom_id": f"row-{n}", "response": answered, "error": error}
            for n, error in enumerate([None, {"code": "failed", "message": "a"}, None], 1)
        ]

    def make(self, generator, number):
        manifest, rows = self._manifest, self._rows.copy()
        way = generator.randrange(6)
        if way == 0:
            manifest = spoil(generator, [manifest])
        elif way in (1, 2):
            at = generator.randrange(len(rows))
            rows[at] = spoil(generator, [rows[at]])
        files = [as_json(manifest), b"".join(as_json(row).replace(b" ", b"") + b"\n" for row in rows)]
        if way > 2:
            files[way > 3] = spoil_bytes(generator, files[way > 3])
        return files

    def feed(self, case):
        Path(f"{self._output}.resume").write_bytes(case[0])
        self._output.write_bytes(case[1])
        try:
            self._reopen()
        except TailraceError:
            assert self._output.read_bytes() == case[1]
            raise
        mended = self._output.read_bytes()
        assert mended in (case[1], case[1] + b"\n", case[1][: case[1].rfind(b"\n") + 1])
        self._reopen()
        assert self._output.read_bytes() == mended

    def _reopen(self):
        with closing(Plan()) as plan, closing(OutputFile(self._output)) as output:
            output.begin(load_input(plan, self._input, InputOptions()), self._manifest["options"])
            plan.resume(output)
