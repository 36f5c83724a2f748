"""`hf-ext export`. pandas and pyarrow read the tables back."""

import datetime
import json
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_support import assert_refused, command, job_on, read_records, save_model, write_rows
from support import DATA

from hf_ext.jobs.results import open_results
from hf_ext.jobs.tables import open_table

SOURCE = '\ufeffid;text;error\r\n007;"Café; ""Rose""\r\nshut";-1,5\r\n;;\r\nNA; two ;\r\n3;;x\r\n4;a;b;surplus\r\n'
CELLS = [["007", 'Café; "Rose"\r\nshut', "-1,5", ""], ["NA", " two ", "", ""], ["3", "", "x", ""]]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pretend(source, *fields):
    """Save what a job would that gave these records."""
    with open_table(source) as table, open_results("out.jsonl") as results:
        results.begin({"input": table.digest}, [])
        results.append([{"line": row.line, "error": ""} | own for row, own in zip(table, fields, strict=False)])


def export(source, target, *flags):
    return command("export", "out.jsonl", "--input", source, "--output", target, *flags)


def exported(source, target, separator=","):
    ran = export(
        source, target, *([] if separator == "\t" or target.endswith(".parquet") else ["--separator", separator])
    )
    assert ran.status == 0, ran.err
    if target.endswith(".parquet"):
        return pq.read_table(target).to_pydict()
    return pd.read_csv(target, sep=separator, dtype=str, keep_default_na=False).to_dict("list")


def test_every_row_and_column_is_found_again_beside_its_result():
    Path("in.csv").write_bytes(SOURCE.encode())
    fields = {"sum": {"enum": [-2, 1.5]}, "who": {"const": {"ok": True, "tags": ["é"]}}}
    Path("schema.json").write_text(json.dumps({"properties": fields, "required": [*fields], "type": "object"}))
    flags = "--template", "{text}", "--schema", "schema.json", "--max-new-tokens", 60, "--close-at-limit"
    assert job_on(save_model("model"))("in.csv", *flags).status == 3
    records = read_records()
    sums = [record["parsed"]["sum"] for record in records[:2]]
    for target, separator in [("a.csv", ","), ("b.csv", ";"), ("c.tsv", "\t")]:
        table = exported("in.csv", target, separator)
        assert list(table)[:4] == ["id", "text", "error", "column 4"] and "parsed" not in table
        assert list(map(list, zip(*list(table.values())[:4], strict=True))) == [*CELLS, ["4", "a", "b", "surplus"]]
        assert table["parsed.sum"] == [*map(str, sums), "", ""] and table["parsed.who.tags"][0] == '["é"]'
        assert table["result.error"] == [record["error"] for record in records] and table["result.error"][2]
    table = exported("in.csv", "d.parquet")
    assert table["id"] == ["007", "NA", "3", "4"] and table["text"][:3] == [cells[1] for cells in CELLS]
    assert (table["parsed.sum"], table["parsed.who.tags"]) == ([*sums, None, None], [["é"], ["é"], None, None])
    assert table["parsed.who.ok"] == table["valid"] == [True, True, None, None]


def test_formulas_are_defused_in_csv_and_exact_in_parquet():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "＝A1", "-1+cmd|' /C'!A0"]
    harmless = ["+49 30", "\t1", "\r1", "-", "-12", "-1.5e3", "a=b", "'=A1", "12"]
    write_rows([{"=name": text} for text in formulas + harmless])
    pretend("in.jsonl", *({"content": text, "parsed": {"a": text, "n": -1}} for text in formulas + harmless))
    table = exported("in.jsonl", "a.csv")
    assert table["'=name"] == table["content"] == table["parsed.a"] == [f"'{text}" for text in formulas] + harmless
    assert set(table["parsed.n"]) == {"-1"}
    table = exported("in.jsonl", "a.parquet")
    assert table["=name"] == table["content"] == table["parsed.a"] == formulas + harmless


@pytest.mark.parametrize(
    ("values", "as_json"),
    [
        ([1, 2**62], False),
        ([1, 0.5], False),
        ([[], [1, None]], False),
        ([None, None], False),
        ([7, "7"], True),
        ([True, 1], True),
        ([2**70, 1], True),
        ([2**53 + 1, 0.5], True),
        ([[{"a": 1}], []], True),
        ([[1], 1], True),
        (["\ud83d", "a"], True),
    ],
)
def test_parquet_keeps_each_value_in_its_type_or_else_as_json(values, as_json):
    write_rows([{"given": value} for value in values])
    pretend("in.jsonl", *({"parsed": {"found": value}} for value in values))
    table = exported("in.jsonl", "a.parquet")
    for column in (table["given"], table["parsed.found"]):
        assert (list(map(json.loads, column)) if as_json else column) == values


def test_a_parquet_input_keeps_its_types():
    count = 700
    source = pa.table(
        {
            "id": pa.array(range(count), pa.uint16()),
            "at": pa.array(range(count), pa.timestamp("ns", "Asia/Tokyo")),
            "kind": pa.array(["a", None] * (count // 2)).dictionary_encode(),
            "nested": [{"on": datetime.date(2024, 1, 2), "data": b"\xff"}] * count,
        }
    )
    pq.write_table(source, "in.parquet", row_group_size=300)
    pretend("in.parquet", *({"parsed": i} for i in range(count)))
    assert exported("in.parquet", "a.parquet")["parsed"] == list(range(count))
    assert pq.read_table("a.parquet").select(source.column_names).equals(pq.read_table("in.parquet"))
    assert exported("in.parquet", "a.csv")["nested"][-1] == '{"on": "2024-01-02", "data": "/w=="}'


def test_names_that_collide_and_keys_without_end_lose_nothing():
    write_rows([{"parsed.a.b": 0}])
    pretend("in.jsonl", {"parsed": {"a": {"b": 1}, "a.b": 2}, "probabilities": dict.fromkeys(map(str, range(3000)), 0)})
    table = exported("in.jsonl", "a.parquet")
    assert [table[f"{'result.' * i}parsed.a.b"] for i in range(3)] == [[0], [1], [2]]
    assert len(json.loads(table["probabilities"][0])) == 3000


def test_the_first_releases_unfinished_job_is_exported_with_a_warning():
    files = DATA / "released/out.jsonl", "--input", DATA / "released/in.jsonl"
    with pytest.warns(UserWarning, match="the last 2 of 5 rows have no result"):
        assert command("export", *files, "--output", "a.parquet").status == 0
    table = pq.read_table("a.parquet").to_pydict()
    assert table["id"] == list(range(5)) and table["content"] == ["to  ", "or  ", "a no", None, None]


def test_a_mistake_writes_nothing(monkeypatch):
    for name in "ab":
        Path(f"{name}.csv").write_text(f"text\n{name}\nc\n")
    pretend("a.csv", {}, {})
    before = set(Path().iterdir())
    assert_refused(export("b.csv", "c.csv"), "another input")
    assert_refused(export("a.csv", "b.csv"), "--overwrite")
    assert_refused(export("a.csv", "a.csv", "--overwrite"), "would change a.csv")
    assert_refused(export("a.csv", "c.xls"), "must end in")
    assert_refused(export("a.csv", "c.tsv", "--separator", ";"), "--separator")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pyarrow", None)
        assert_refused(export("a.csv", "c.parquet"), "pip install pyarrow")
    assert export("a.csv", "b.csv", "--overwrite").status == 0
    Path("out.jsonl").write_text("".join(reversed(Path("out.jsonl").read_text().splitlines(True))))
    assert_refused(export("a.csv", "c.csv"), "line 1: not the record")
    assert set(Path().iterdir()) == before
