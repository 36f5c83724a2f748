"""What a job reads: tables as people save them, templates, and OpenAI's batch files."""

import codecs
import datetime
import decimal
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_support import assert_refused, job_on, read_records, save_model, write_rows
from support import chat, small_tokenizer
from transformers import AutoModelForCausalLM

from hf_ext import generate
from hf_ext.jobs.rows import InputRows, Prompting
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.template import Template

TEXTS = {"007": "Late, again; {id}", "NA": 'Café "Rose"\nshut', "1e3": "=1+1"}
ASKED = [(name, f"Sort: {text}") for name, text in TEXTS.items()]
CLEAN = 'id,text,cost\n007,"Late, again; {id}",1\nNA,"Café ""Rose""\nshut",2\n1e3,=1+1,3\n'
SEMICOLONS = 'id;text;cost, net\n007;"Late, again; {id}";1,5\nNA;"Café ""Rose""\nshut";2,5\n1e3;=1+1;3,5\n'
TABS = 'id\ttext\n007\tLate, again; {id}\nNA\t"Café ""Rose""\nshut"\n1e3\t=1+1\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def asked(name, template="Sort: {text}"):
    """Each row's id, and its message or its error."""
    with open_table(name) as table:
        rows = InputRows(table, Prompting(raw=True, template=template and Template(template)))
        return [(row.id, row.error or row.prompt) for row in rows]


SAVED = {
    "clean": CLEAN,
    "tabs": TABS,
    "excel": "\ufeff" + SEMICOLONS.replace("\n", "\r\n").replace("\r\nNA", "\r\n;;\r\n\r\nNA") + ";;\r\n",
    "unicode text": TABS.replace("\n", "\r\n").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").rstrip(),
    "separator named": "sep=;\r\n" + SEMICOLONS,
    "blank lines": "\n,,\n" + CLEAN.replace("\nNA", "\n  \nNA"),
    "untidy header": CLEAN.replace("id,text", "ID ,Text "),
    "spaced": 'id, text\n007, "Late, again; {id}"\nNA, "Café ""Rose""\nshut"\n1e3, =1+1\n',
    "trailing separators": TABS.replace("text\n", "text\t\t\n").replace("}\n", "}\t\t\n"),
    "rows that end with a separator": TABS.replace("}\n", "}\t\n").replace('"\n1', '"\t\n1'),
    "index of pandas": ",id,text\n" + '0,007,"Late, again; {id}"\n1,NA,"Café ""Rose""\nshut"\n2,1e3, =1+1 \n',
}


@pytest.mark.parametrize("name", ["in.csv", "IN.TSV"])
@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_alike_however_it_was_saved(name, way):
    assert asked(save(name, SAVED[way])) == ASKED


def test_a_column_without_a_name_is_named_by_its_place():
    assert asked(save("in.csv", ",a,\n1,2,3\n"), "{column 1}{a}{column 3}") == [(None, "123")]


@pytest.mark.parametrize("cell", ["a, b", '"a, b"', '"a; b"', "a|b"])
def test_a_single_column_is_not_split(cell):
    assert asked(save("in.csv", f"prompt\nplain\n{cell}\n"), None) == [(None, "plain"), (None, cell.strip('"'))]


def test_other_formats_read_as_the_csv_does():
    rows = [{"id": name, "text": text, "other": [{"a": None}]} for name, text in TEXTS.items()]
    write_rows(rows)
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet", row_group_size=2)
    assert asked("in.jsonl") == asked("in.parquet") == ASKED


def test_values_that_are_not_text_are_spelled_out():
    columns = {"id": [decimal.Decimal("1.50")], "on": [datetime.date(2024, 1, 2)], "tags": [["é", None]], "no": [None]}
    pq.write_table(pa.table(columns | {"far": pa.array([2**60], pa.timestamp("ns")), "n": [7]}), "in.parquet")
    assert asked("in.parquet", "{on} {tags} {n}{no}") == [("1.50", '2024-01-02 ["é", null] 7')]


def test_a_folder_has_a_row_for_each_file_in_order():
    for name, text in {"b.txt": "\ufeffTwo\r\nlines\r\n", "a/é.md": "One", ".git/x": "", "Thumbs.db": ""}.items():
        save(f"in/{name}", text)
    save("in/c.pdf", b"%PDF\xff")
    save("in/d.txt", " \n")
    Path("in/a/up").symlink_to("..")
    found = asked("in", None)
    assert found[:2] == [("a/é.md", "One"), ("b.txt", "Two\nlines")] and len(found) == 4
    assert "c.pdf is not UTF-8" in found[2][1] and "empty" in found[3][1]
    with open_table("in") as table, pytest.raises(ValueError, match=r"b\.txt changed"):
        save("in/b.txt", "Other")
        list(table)


def test_templates_take_any_name_and_literal_braces():
    write_rows([{"a.b": "{c d}", "c d": "\\1", "0:x": 2}, {"a.b": "x"}, {"a.b": "", "c d": None, "0:x": None}])
    found = [text for _, text in asked("in.jsonl", '{{"k": {a.b}}} {c d}{0:x}')]
    assert found[0] == '{"k": {c d}} \\12' and "no field 'c d'" in found[1] and "nothing in" in found[2]


def test_a_ragged_row_fails_alone():
    found = asked(save("in.csv", "id,text,note\n1,Fine,\n2,Late, again,\n3\n"))
    assert found[0] == ("1", "Sort: Fine") and "has 4 cell" in found[1][1] and "has 1 cell" in found[2][1]


MISTAKES = [
    ("in.csv", "id,body\n1,a\n", "column 'text', which in.csv does not have. Its columns are: 'id', 'body'."),
    ("in.csv", "My report\n\n" + CLEAN, "delete any title"),
    ("in.csv", CLEAN.encode("cp1252"), "line 3: not UTF-8"),
    ("in.csv", codecs.encode("id,text\n1,a", "utf-16-le"), "not UTF-8"),
    ("in.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: cannot read the row"),
    ("in.csv", "text,text\n1,2\n", "2 columns named 'text'"),
    ("in.csv", "id,text\n", "no rows"),
    ("in.csv", "", "no rows"),
    ("in.csv", "text\n" + "x" * (2**26 + 1), "line 2: longer than the limit"),
    ("in.txt", CLEAN, "must end in .csv"),
    ("in.xls", "PK", "Save it as .xlsx"),
    ("in.xlsx", "PK", "is not a workbook"),
    ("in.parquet", CLEAN, "Cannot read in.parquet as Parquet"),
    ("in.jsonl", '{"words": "a"}', "Its columns are: 'words'."),
]


@pytest.mark.parametrize(("name", "text", "words"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_in_a_table_is_named_before_the_model_loads(name, text, words):
    assert_refused(job_on("./nowhere")(save(name, text), "--template", "Sort: {text}"), words)
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], 'no column "prompt". Its columns are'),
        (["--template", "Sort"], "names no column"),
        (["--template", "{text"], "stray {"),
        (["--template", 'As {"a": 1}: {text}'], "{{ and }} are braces"),
        (["--template", "{text}", "--image-column", "photo"], "--image-column names the column 'photo'"),
    ],
)
def test_a_mistake_in_the_template_is_named_before_the_model_loads(flags, words):
    assert_refused(job_on("./nowhere")(save("in.csv", CLEAN), *flags), words)


def test_parquet_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert_refused(job_on("./nowhere")(save("in.parquet", "")), "pip install pyarrow")


def test_a_job_on_a_spreadsheet_gives_what_the_library_does_and_resumes(folder):
    run, flags = job_on(folder), ("--template", "Sort: {text}", "--system", "Be kind")
    assert run(save("in.csv", SAVED["excel"]), *flags).status == 0
    chats = [[{"role": "system", "content": "Be kind"}, *chat(text)] for _, text in ASKED]
    expected = generate(AutoModelForCausalLM.from_pretrained(folder), small_tokenizer(), chats, max_new_tokens=4)
    found = [(record["line"], record["id"], record["content"]) for record in read_records()]
    assert found == list(zip((2, 5, 7), TEXTS, (completion.content for completion in expected), strict=True))
    whole = Path("out.jsonl").read_bytes()
    save("out.jsonl", whole[: len(whole) // 2])
    assert run("in.csv", *flags).status == 0 and Path("out.jsonl").read_bytes() == whole
    assert_refused(run(save("in.csv", SAVED["excel"].replace("Late", "Soon")), *flags), "different --input")


def test_other_columns_mean_nothing(folder):
    write_rows([{"prompt": "Hi"}, {"prompt": "Hi", "temperature": 9, "max_tokens": 1, "body": {}, "image": "a.png"}])
    assert job_on(folder)("in.jsonl").status == 0
    first, second = read_records()
    assert first | {"line": 2} == second


def openai(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt", "messages": chat()} | body}


def test_an_openai_batch_file_runs_as_it_is(folder):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2]}}}
    tool = {"type": "function", "function": {"name": "wave", "parameters": {"additionalProperties": False}}}
    good = [
        openai("short", max_tokens=2),
        openai("json", response_format=schema),
        openai("seeded", temperature=1.5, seed=3),
        openai("raw", "/v1/completions", messages=None, prompt="Once"),
        openai("call", tools=[tool], tool_choice="required", tool_format="hermes", max_tokens=90, close_at_limit=True),
    ]
    bad = [
        openai("a", presence_penalty=3),
        openai("b", "/v1/embeddings"),
        openai("c", watermark=None),
        openai("d", n=10**9),
        openai("e", chat_template_kwargs=1),
    ]
    write_rows([*good, *bad, *[openai("many", n=3, temperature=2)] * 2])
    assert job_on(folder)("in.jsonl", "--seed", 0).status == 3
    records = read_records()
    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = generate(model, small_tokenizer(), [row["body"] for row in good], max_new_tokens=4)
    for row, record, completion in zip(good, records, expected, strict=False):
        assert (record["id"], record["content"], record["error"]) == (row["custom_id"], completion.content, "")
    assert records[0]["num_tokens"] == 2 and records[1]["parsed"] in (1, 2)
    assert records[4]["tool_calls"][0] == {"name": "wave", "arguments": {}, "id": None}
    for record, words in zip(
        records[5:], ["presence_penalty", "/v1/embeddings", "watermark", "up to 128", "wrong kind"], strict=False
    ):
        assert words in record["error"]
    assert len({choice["content"] for record in records[-2:] for choice in record["choices"]}) == 6
    assert records[-1]["content"] == records[-1]["choices"][0]["content"]
