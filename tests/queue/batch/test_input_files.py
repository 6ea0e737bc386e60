import gzip
import io
import json
import zipfile

import pytest

from tailrace import TailraceError
from tailrace.batch.inputs.lines import MAX_LINE_LENGTH
from tests.support.batch_files import rows_of

PROMPTS = {"a": "Où est le café?", "b": 'Say "yes", or; no', "c": "日本語\u2028🙂"}
CLEAN = {
    "in.jsonl": "".join(
        json.dumps(
            {
                "custom_id": id,
                "method": "POST",
                "url": "/v1/chat/completions",
                "body": {"messages": [{"role": "user", "content": prompt}]},
            },
            ensure_ascii=False,
        )
        + "\n"
        for id, prompt in PROMPTS.items()
    ),
    "in.csv": f'id,prompt\na,{PROMPTS["a"]}\nb,"Say ""yes"", or; no"\nc,{PROMPTS["c"]}\n',
    "in.txt": "".join(prompt + "\n" for prompt in PROMPTS.values()),
}
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-16-LE with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-32 with no mark": lambda text: text.encode("utf-32-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\n")).encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "code fence": lambda text: f"```text\n{text}\n```\n\n".encode(),
    "gzip": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
    "joined files": lambda text: text.replace("\n", "\n\ufeff").encode(),
}


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("in"), text)
    return file.getvalue()


def prompts_of(data, name, **options):
    return {row.custom_id: row.body["messages"][-1]["content"] for row in rows_of(data, name, **options)}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", CLEAN)
def test_how_a_file_was_saved_changes_nothing(name, saved_as):
    ids = ["row-1", "row-2", "row-3"] if name == "in.txt" else list(PROMPTS)
    assert prompts_of(SAVED_AS[saved_as](CLEAN[name]), name) == dict(zip(ids, PROMPTS.values(), strict=True))


@pytest.mark.parametrize(
    "table",
    [
        "id;prompt\na;one, two\nb;three\n",
        "id\tprompt\na\tone, two\nb\tthree\n",
        "id\tprompt\na\tone, two\n\nb\tthree\n\n",
        'ID,Prompt\na,"one, two"\nb,three\n',
        'PROMPT , Custom ID \n"one, two" , a\n three , b\n',
        '"id","prompt"\n"a","one, two"\n"b","three"\n',
        "sep=;\nid;prompt\na;one, two\nb;three\n",
        'My prompts,\n,\nid,prompt\na,"one, two"\n,\nb,three\n',
        'id,prompt,,\na,"one, two",,\nb,three\n',
        ',id,prompt,note\n0,a,"one, two",x\n1,b,three,y\n',
        'id,prompt\na,"one, two"\nid,prompt\nb,three\n',
        'id,prompt,"Expected\nanswer"\na,"one, two",x\nb,three,y\n',
        'id;"Asked\r\nby";prompt\r\na;x;one, two\r\nb;y;three\r\n',
    ],
)
def test_tables_as_spreadsheets_and_people_write_them(table):
    assert prompts_of(table, "in.csv") == {"a": "one, two", "b": "three"}


def test_a_table_of_one_column_keeps_its_commas_and_a_cell_its_lines():
    rows = rows_of('prompt\r\none, two; three\r\n"four\r\n\r\nfive"\r\nsix\r\n', "in.csv", raw=True)
    assert [(row.line, row.body["prompt"]) for row in rows] == [
        (2, "one, two; three"),
        (3, "four\r\n\r\nfive"),
        (6, "six"),
    ]


@pytest.mark.parametrize("layout", ["{1}", "{0}\t{1}", "{1}\t{0}"])
def test_a_tsv_whose_quotes_may_be_text_is_refused_until_that_is_settled(layout):
    cells = ['"Half a quotation', "Name a colour", 'He is 6 ft 2"', "Name a fruit"]
    table = "\n".join(layout.format(*row) for row in [("n", "prompt"), *enumerate(cells)])
    with pytest.raises(TailraceError, match=r"line 2: .* line 4; .*--quoting none"):
        rows_of(table, "in.tsv")
    assert list(prompts_of(table, "in.tsv", quoting="none").values()) == cells
    assert len(rows_of(table, "in.tsv", quoting="csv")) == 2


def test_a_tsv_that_can_be_read_in_only_one_way_needs_no_option():
    table = 'id\tprompt\na\t"Two\r\n""lines"""\nb\t"Hello," she said\nc\t6 ft 2"\n'
    assert prompts_of(table, "in.tsv") == {"a": 'Two\r\n"lines"', "b": '"Hello," she said', "c": '6 ft 2"'}


def test_stray_quotes_on_one_line_do_not_shift_the_columns_of_a_tsv():
    header = "id\ttitle\tprompt\tanswer\n"
    stray = header + '1\t"Half a quotation\tHe is 6 ft 2"\tThe answer\n'
    with pytest.raises(TailraceError, match=r"line 2: .*--quoting none"):
        rows_of(stray, "in.tsv")
    assert prompts_of(stray, "in.tsv", quoting="none") == {"1": 'He is 6 ft 2"'}
    assert prompts_of(header + '1\tx\t"a\tb"\ty\n', "in.tsv") == {"1": "a\tb"}


@pytest.mark.parametrize(
    "table",
    [
        "id\ttext\n1\tWhy?\n2\tDefine: token, prompt, context\n3\tHow, and when?\n",
        "id\ttext\na\tDefine: id, prompt, context\n",
        'id,text\n1,"Why?"\n2,"Define token; prompt; context"\n3,"How; when"\n',
        "id,kind,text\n1,question,Why?\n2,prompt,Write a poem, please\n3,question,How?\n",
        "id,kind,text\na,prompt,Write a poem, please\nb,question,How?\n",
        "id,kind,text\n1,question,Why?\n2,prompt,ID\n3,question,How?\n",
        "kind,text\nquestion,Why?\nprompt,ID\nquestion,How?\n",
        'id,text\n1,"Fill in:\nname, prompt, date\nthanks"\n2,"Why, then?"\n',
        'text\n"Fill in:\nid,prompt\nthanks"\n',
        "text\nWhy?\nDefine: token, prompt, context\nHow, and when?\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(table):
    with pytest.raises(TailraceError, match=r"on line 1: .*--column"):
        rows_of(table, "in.csv")


@pytest.mark.parametrize(
    "top",
    [
        "Made by,Ann\nDate,May\nprompt,id",
        "Made by,Ann\nprompt,notes,source",
        "Prompts, May\nBy Ann, Bob\nprompt;notes",
        "Prompts, May\nprompt, notes, source",
        '"Our prompts,\nall of them",\nprompt,notes',
        '"Our prompts\nprompt,notes',
        "Prompts\nMade in May\nprompt,notes",
    ],
)
def test_titles_are_not_taken_for_rows(top):
    assert prompts_of(top + "\nWhy?\n", "in.csv") == {"row-1": "Why?"}


def test_title_rows_above_one_column_are_left_out():
    assert prompts_of("Our prompts\nMade in May\nprompt\nWhy?\n", "in.csv") == {"row-1": "Why?"}


def test_a_header_below_what_looks_like_a_row_can_be_named():
    assert prompts_of("Made by,Ann\nprompt,notes\nWhy?,x\n", "in.csv", header_line=2) == {"row-1": "Why?"}


ITEMS = [
    {"id": "a", "prompt": 'x], {"y\\'},
    {"id": "b", "prompt": "\\" * 70_000},
    {"id": "c", "inputs": [[1]]},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ITEMS),
        " " + json.dumps(ITEMS),
        json.dumps(ITEMS, indent=2),
        "[\n" + ",\n".join(map(json.dumps, ITEMS)) + "\n]\n",
        "[" + ",\n".join(map(json.dumps, ITEMS)) + "]\n",
        "\n".join(json.dumps(item, indent=2) for item in ITEMS),
    ],
    ids=["one line", "shifted", "indented", "an item a line", "tight brackets", "indented objects"],
)
@pytest.mark.parametrize(
    ("name", "saved_as"), [("in.json", "BOM"), ("in.jsonl", "UTF-16"), ("-", "code fence")]
)
def test_every_item_of_a_json_array_is_a_row(text, name, saved_as):
    assert [{"id": row.custom_id} | row.body for row in rows_of(SAVED_AS[saved_as](text), name)] == ITEMS


def test_half_a_surrogate_pair_reads_as_the_replacement_character():
    (row,) = rows_of(json.dumps({"custom_id": "a", "prompt": "Nice day \ud83d"}), "in.jsonl")
    assert (row.custom_id, row.body) == ("a", {"prompt": "Nice day \ufffd"})


@pytest.mark.parametrize("rest", [b'"prompt": "cut', b'"prompt": NaN}', b'"prompt": "\xff"}', b"[" * 99])
@pytest.mark.parametrize("name", [b"custom_id", b"id"])
def test_a_row_that_cannot_be_decoded_keeps_its_id(name, rest):
    broken, sound = rows_of(b'{"%s": "caf\\u00e9", %s\n{"prompt": "a"}\n' % (name, rest), "in.jsonl")
    assert (broken.custom_id, bool(broken.error), sound.error) == ("café", True, None)


def test_a_title_in_another_encoding_is_one_error_row_of_jsonl():
    title, row = rows_of('Café\n{"prompt": "a"}\n'.encode("cp1252"), "in.jsonl")
    assert ("--encoding" in title.error.message, row.body) == (True, {"prompt": "a"})


def test_an_unnamed_index_column_is_no_part_of_the_prompt():
    assert prompts_of("\tprompt\n0\tone\n1\ttwo\n", "in.tsv") == {"row-1": "one", "row-2": "two"}


def test_a_sentence_that_lists_the_word_prompt_is_no_header():
    assert prompts_of("Define quick, prompt, fast\n", "in.txt") == {"row-1": "Define quick, prompt, fast"}


def test_what_a_table_leaves_out_is_said():
    notes = []
    (row,) = rows_of(
        "Title\nQuestion,system,Max tokens\nWhy?,Be brief,8\n", "in.csv", notes, column="question"
    )
    assert [message["content"] for message in row.body["messages"]] == ["Be brief", "Why?"]
    assert "header is on line 2" in notes[0]
    assert "Max tokens" in notes[1]


def test_another_encoding_is_named_and_can_be_given():
    data = "prompt\nplain\nOù?\n".encode("cp1252")
    with pytest.raises(TailraceError, match=r"line 3: .* --encoding"):
        rows_of(data, "in.csv")
    assert prompts_of(data, "in.csv", encoding="cp1252") == {"row-1": "plain", "row-2": "Où?"}


@pytest.mark.parametrize(
    ("saved_as", "given"), [("utf-8-sig", "cp1252"), ("utf-16", "cp1252"), ("utf-16-le", "utf-16-le")]
)
def test_a_byte_order_mark_overrides_the_given_encoding_and_nothing_else_does(saved_as, given):
    assert prompts_of("一 is one\n".encode(saved_as), "in.txt", encoding=given) == {"row-1": "一 is one"}


@pytest.mark.parametrize(
    ("name", "data", "options", "cause"),
    [
        ("in.csv", "id,question\n1,Why?\n", {}, "--column"),
        ("in.csv", "id,kind,text\n1,question,Why?\n2,prompt,Write a poem\n3,question,How?\n", {}, "--column"),
        ("in.csv", "role;kind;text\nsystem;prompt;Be brief\nuser;reply;Hi\n", {}, "--header-line 2"),
        ("in.csv", ",kind\n0,prompt\n1,reply\n", {}, "--column"),
        ("in.csv", "kind,text\nquestion,Why?\nanswer,So\n", {"column": "question"}, "'kind,text' on line 1"),
        ("in.csv", 'id,text\n1,"Write a\nprompt\nfor me"\n', {}, "--column"),
        ("in.csv", "word\nquick\nprompt\nfast\n", {}, "--column"),
        ("in.tsv", 'id\tprompt\n1\t"Half\n2\tName a colour\n', {}, "line 2: .*--quoting none"),
        ("in.json", '[{"prompt": "a"}, {"prompt": "b"', {}, "item 2: a bracket"),
        ("in.json", '[\n{"prompt": "a},\n{"prompt": "b"}]', {}, "item 1: a quote"),
        ("in.csv", "prompt,Prompt\na,b\n", {}, "twice"),
        ("in.csv", 'prompt\nfine\n"open\nmore\n', {}, "line 3: .*quote"),
        ("in.txt", '{"prompt": "a"}\n', {}, "--format jsonl"),
        ("in.txt", "id,prompt\n1,a\n", {}, "--format csv"),
        ("in.txt", "Prompt\tNotes\r\na\tb\r\n".encode("utf-16"), {}, "--format csv"),
        ("in.txt", "id;prompt;notes\n1;a;b\n", {}, "--format csv"),
        ("in.csv", 'prompt,"notes\na,b\nc,d\n', {}, "line 1: .*quote"),
        ("in.txt", "Why is the sky blue?\nWhy?\0\n", {}, "line 2: .*NUL"),
        ("in.txt", "a+3/8-b\n", {"encoding": "utf-7"}, "line 1: it is not utf-7"),
        ("prompts", "Why?\n", {}, "--format"),
        ("in.jsonl", gzip.compress(b"{}", mtime=0)[:-3], {}, "gzip is damaged or cut short"),
        ("in.parquet", CLEAN["in.csv"], {}, "cannot be read as Parquet"),
        ("in.jsonl", '{"a": 1}\n{"b": 2}\n', {"column": "c"}, "no column 'c'.* are a, b"),
        ("in.csv", zipped(CLEAN["in.csv"]), {}, "spreadsheet"),
        ("in.jsonl", zipped(CLEAN["in.jsonl"]), {}, "zip"),
        ("in.txt", "{\\rtf1\\ansi\nWhy?}", {}, "Rich Text"),
        ("in.txt", "一 is one\nWhy?\n".encode("utf-16-le"), {}, "--encoding.*utf-16-le"),
        ("in.txt", "日本 is Japan\n".encode("utf-16-le"), {}, "--encoding.*utf-16-le"),
        ("in.txt", "Why?\n", {"encoding": "nonsense"}, "nonsense"),
        ("in.txt", "Why?\n", {"column": "a"}, "--column"),
        ("in.jsonl", "{}\n", {"system": "a"}, "--system"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, data, options, cause):
    with pytest.raises(TailraceError, match=cause):
        rows_of(data, name, **options)


def test_an_unquoted_comma_is_a_fault_of_its_row_and_never_a_shorter_prompt():
    bad, good = rows_of("id,prompt\na,one, two\nb,three\n", "in.csv")
    assert (bad.custom_id, good.error) == ("a", None)
    assert "quotes" in bad.error.message


def test_a_line_past_the_limit_is_one_fault():
    long, short = rows_of('{"prompt": "' + "a" * MAX_LINE_LENGTH + '"}\n{"prompt": "a"}\n', "in.jsonl")
    assert (long.error.code, short.line, short.body) == ("too_large", 2, {"prompt": "a"})


def test_gzip_is_unpacked_whatever_the_file_is_named_and_read_as():
    packed = gzip.compress(CLEAN["in.csv"].encode())
    assert rows_of(packed, "download", format="csv") == rows_of(CLEAN["in.csv"], "in.csv")


def test_a_column_named_system_may_hold_the_prompts():
    [row] = rows_of("id,system\n1,Linux\n", "in.csv", column="system")
    assert row.body["messages"] == [{"role": "user", "content": "Linux"}]
