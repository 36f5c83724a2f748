"""`hf-ext extract`. Each document has one number and one word, so even a random model has to find them."""

import csv
import json
import zipfile
from pathlib import Path

import openpyxl
import pypdfium2
import pytest
from cli_support import assert_refused, command, read_records, save_model, write_rows
from PIL import Image

PROPERTIES = {
    "total": {"type": "number", "x-quote": True},
    "code": {"type": "string", "x-quote": True, "pattern": "^=?[a-z]+_x$"},
}
WORD_FILE = {
    "[Content_Types].xml": '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types"/>',
    "word/document.xml": '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"><w:body>'
    "<w:p><w:r><w:rPr><w:b/></w:rPr><w:t>word_x 3,50</w:t></w:r></w:p></w:body></w:document>",
}
PDF = (
    b"%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
    b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R"
    b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
    b"4 0 obj<</Length 40>>stream\nBT /F 12 Tf 20 99 Td (pdf_x RM 2) Tj ET \nendstream endobj\n"
    b"trailer<</Root 1 0 R>>\n%%EOF"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), context=1024)


@pytest.fixture
def job(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("schema.json").write_text(json.dumps({"properties": PROPERTIES, "required": list(PROPERTIES)}))
    write_rows([{"id": f"r{n}", "text": f"abc_x {n}.50", "note": "=1+1"} for n in range(3)])
    return lambda *arguments: command("extract", "--model", folder, "--schema", "schema.json", *arguments)


def sheet_of(path="out.xlsx"):
    return openpyxl.load_workbook(path).active


def rows_of(path="out.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_folder_of_documents_becomes_a_workbook(job):
    (docs := Path("docs")).mkdir()
    (docs / "a.txt").write_text("\ufefftext_x\r\n1,234.50", encoding="utf-8")
    (docs / "b.pdf").write_bytes(PDF)
    with zipfile.ZipFile(docs / "c.docx", "w") as archive:
        for name, text in WORD_FILE.items():
            archive.writestr(name, text)
    (docs / "~$c.docx").write_bytes(b"\0")
    (docs / "d.HTML").write_text('<script>9</script><p><a href="http://x/5">html_x</a> <b>4</b><sup>*</sup>&nbsp;€')
    Image.new("L", (9, 9)).save(docs / "e.pdf")
    (docs / "f.docx").write_text("not a Word file")
    (docs / "g.txt").touch()
    ran = job("--input", "docs", "--output", "out.xlsx")
    assert ran.status == 3 and "3 of 7 rows failed" in ran.err
    header, *rows = sheet_of().values
    assert header == ("total", "code", "check", "id", "error", "confidence.total", "confidence.code")
    assert [row[:2] for row in rows[:4]] == [(1234.5, "text_x"), (2, "pdf_x"), (3.5, "word_x"), (4, "html_x")]
    for row, reason in zip(rows[4:], ["scanned PDF", "damaged", "empty"], strict=True):
        assert row[2] == "failed" and reason in row[4]
    for cells, row in zip(sheet_of().iter_rows(min_row=2), rows, strict=True):
        doubtful = [confidence is None or confidence < 0.8 for confidence in row[5:]]
        assert [cell.fill.fill_type == "solid" for cell in cells[:2]] == doubtful
        assert row[4] or [name in (row[2] or "") for name in PROPERTIES] == doubtful
    assert command("export", "out.xlsx.jsonl", "--input", "docs", "--output", "all.csv").status == 0
    assert rows_of("all.csv")[1]["parsed.code"] == "pdf_x"


def test_every_value_of_a_pdf_with_a_scanned_page_is_to_be_checked(job):
    Image.new("L", (9, 9)).save("scan.pdf")
    document = pypdfium2.PdfDocument(PDF)
    document.import_pages(pypdfium2.PdfDocument("scan.pdf"))
    document.save("mixed.pdf")
    ran = job("--input", "mixed.pdf", "--output", "out.csv")
    [row] = rows_of()
    assert (float(row["total"]), row["check"], row["error"]) == (2, "total, code", "Scanned pages were not read: 2.")
    assert "1 of the PDFs have scanned pages" in ran.err and read_records("out.csv.jsonl")[0]["unread_pages"] == [2]


def test_text_that_looks_like_a_formula_stays_text(job):
    for name in ("out.csv", "out.xlsx"):
        assert job("--input", "in.jsonl", "--output", name).status == 0
    assert rows_of()[0]["note"] == "'=1+1"
    assert (sheet_of()["I2"].value, sheet_of()["I2"].data_type) == ("=1+1", "s")


def test_a_job_resumes_and_never_replaces_an_edited_table(job):
    files = "--input", "in.jsonl", "--output", "out.csv"
    job(*files)
    table, results = Path("out.csv").read_bytes(), Path("out.csv.jsonl").read_bytes()
    Path("out.csv.jsonl").write_bytes(results[: results.index(b"\n") + 30])
    assert "This run: 2 row(s)" in job(*files).err
    assert [row["total"] for row in rows_of()] == ["0.5", "1.5", "2.5"]
    assert_refused(job(*files, "--instructions", "Other"), "different --instructions")
    Path("out.csv").write_bytes(edited := table.replace(b"1.5", b"1.6"))
    assert_refused(job(*files), "pass --overwrite")
    assert Path("out.csv").read_bytes() == edited
    assert job(*files, "--overwrite").status == 0 and rows_of()[1]["total"] == "1.5"


def test_a_corrected_workbook_serves_as_answers_and_as_examples(job):
    job("--input", "in.jsonl", "--output", "out.xlsx")
    book = openpyxl.load_workbook("out.xlsx")
    book.active["A3"] = "1,75"
    book.save("checked.xlsx")
    ran = job("--input", "in.jsonl", "--output", "out.xlsx", "--answers", "checked.xlsx")
    assert ran.status == 0 and ran.out.splitlines()[1].split() == ["total", "0.67", "0.67", "0.67"]
    book.active.delete_rows(3, 2)
    book.save("one.xlsx")
    with pytest.warns(UserWarning, match="1 of the answers are for documents in --examples"):
        ran = job("--input", "in.jsonl", "--output", "out.jsonl", "--examples", "one.xlsx", "--answers", "checked.xlsx")
    assert ran.out.splitlines()[1].split() == ["total", "0.50", "0.50", "0.50"]
    assert json.loads(Path("out.jsonl.job").read_text())["examples"] == [
        ["abc_x 0.50", {"total": 0.5, "code": "abc_x"}]
    ]


def test_answers_set_the_threshold(job):
    write_rows([{"text": f"abc_x {n}"} for n in range(14)])
    write_rows([{"text": f"abc_x  {n}", "answer": {"total": n, "code": "abc_x"}} for n in range(14)], "answers.jsonl")
    ran = job("--input", "in.jsonl", "--output", "out.csv", "--answers", "answers.jsonl", "--max-error", 0.2)
    assert "at most 20% are wrong" in ran.out and not any(row["check"] for row in rows_of())


def test_one_document_and_a_named_column(job):
    record = json.loads(job("abc_x 7").out)
    assert (record["parsed"], record["quotes"]["/total"]) == ({"total": 7, "code": "abc_x"}, [6, 7])
    assert job("nothing").status == 3
    Path("in.csv").write_text("Body;n\nabc_x 8;1\n")
    job("--input", "in.csv", "--column", "body", "--output", "out.jsonl")
    assert read_records()[0]["parsed"]["total"] == 8


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        ([], ["--column", "body"], "--column names the column 'body'"),
        ([], ["--max-error", 0.1], "needs --answers"),
        ([{"id": "r0", "total": 1}], ["--answers", "x.jsonl"], "no column 'code'"),
        ([{"id": "r9", "total": 1, "code": ""}], ["--answers", "x.jsonl"], "line 1: no single document"),
        ([{"text": "a", "total": 1, "code": "no"}], ["--examples", "x.jsonl"], "line 1: the answer does not fit"),
        ([], ["--examples", "missing.csv"], "--examples missing.csv does not exist"),
    ],
)
def test_mistakes_stop_the_job_before_it_writes(job, rows, arguments, words):
    write_rows(rows, "x.jsonl")
    assert_refused(job("--input", "in.jsonl", "--output", "out.csv", *arguments), words)
    assert not list(Path().glob("out.*"))
