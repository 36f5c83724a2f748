"""`hf-ext detect`, run in this process on a saved tiny model."""

import io
import json
import sys

import pytest
from cli_support import command, read_records, write_rows
from detect_support import KEY, PROSE, marked, writer
from support import small_tokenizer

from hf_ext import GumbelWatermark
from hf_ext.cli import main
from hf_ext.cli.keygen import keygen

pytestmark = pytest.mark.filterwarnings("ignore:The model predicts almost none")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detect")
    small_tokenizer().save_pretrained(folder)
    writer().save_pretrained(folder)
    (folder / "key").write_text(f"{KEY}\n")
    return folder


@pytest.fixture(scope="module")
def passage():
    return written_with(GumbelWatermark(KEY))


@pytest.fixture(scope="module")
def job_files(folder):
    """A job whose input has a column named as the answers' is, and its exports."""
    write_rows([{"prompt": f"Say {n}", "content": PROSE[400 * n :][:300]} for n in range(3)], folder / "in.jsonl")
    source = "--input", folder / "in.jsonl"
    flags = "--key-file", folder / "key", "--regex", '=[!#%&<>?^~,"]{90}', "--temperature", 3, "--seed", 0
    assert command("generate", "--model", folder, *source, "--output", folder / "out.jsonl", *flags).status == 0
    for suffix in ("csv", "tsv", "xlsx", "parquet"):
        assert command("export", folder / "out.jsonl", *source, "--output", folder / f"out.{suffix}").status == 0
    return folder


def written_with(mark):
    """Marked text of several lines, in words that tokenize back to themselves."""
    tokenizer = small_tokenizer()
    words = [word for word in sorted(set(PROSE.split())) if word.isalpha() and len(tokenizer.encode(f" {word}")) == 1]
    text = "the"
    for count in range(1, 61):
        longer = (f"{text} {word}" for word in words[count % 4 :: 4])
        text = max(longer, key=lambda x: mark.detect(tokenizer.encode(x)).score)
        text += "\n" * (count % 6 == 0)
    return text


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", status=0, key=folder / "key"):
        names = [] if "--model" in arguments else ["--tokenizer", folder]
        argv = ["hf-ext", "detect", "--key-file", key, *names, *arguments]
        monkeypatch.setattr(sys, "argv", list(map(str, argv)))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stopped:
            main()
        printed = capsys.readouterr()
        assert (stopped.value.code or 0) == status, printed.err
        assert not (status and printed.out)
        return printed.err if status else printed.out

    return run


def test_each_input_gets_a_verdict(run, tmp_path, passage):
    (tmp_path / "human.txt").write_text(PROSE)
    (tmp_path / "empty\x1b.txt").touch()
    lines = run("human.txt", "-", "empty\x1b.txt", stdin=passage.encode()).splitlines()
    assert [line.partition(" (")[0] for line in lines] == [
        "human.txt: No watermark found",
        "standard input: Watermarked",
        "empty\\x1b.txt: Too little text to tell",
    ]


@pytest.mark.parametrize("judged", [False, True])
def test_json_is_the_librarys_result(run, folder, passage, judged):
    record = json.loads(run("--json", *["--model", folder] * judged, stdin=passage.encode()))
    found = GumbelWatermark(KEY).detect(passage, small_tokenizer(), model=writer() if judged else None)
    assert (record["file"], record["is_watermarked"], record["log10_p_value"]) == ("-", True, found.log10_p_value)
    assert record["token_scores"] == list(found.token_scores)


@pytest.mark.parametrize("mode", [[], ["--locate"]])
def test_line_ends_and_a_byte_order_mark_change_nothing(run, tmp_path, passage, mode):
    clean = json.loads(run("--json", *mode, stdin=passage.encode()))
    for data in (passage.replace("\n", "\r\n").encode(), passage.encode("utf-8-sig"), passage.encode("utf-16")):
        (tmp_path / "saved.txt").write_bytes(data)
        assert json.loads(run("--json", *mode, stdin=data)) == clean
        assert json.loads(run("--json", *mode, "saved.txt")) == clean | {"file": "saved.txt"}


def test_locate_reports_the_passage(run, passage):
    document = f"{PROSE[:3000]}\n{passage}<b>\x1b[2J{PROSE[3000:6000]}".encode()
    [span] = json.loads(run("--locate", "--json", stdin=document))["spans"]
    assert passage[40:-40] in span["text"] and len(span["text"]) < 1.5 * len(passage)
    assert f"characters {span['start']} to {span['end']}" in run("--locate", stdin=document)
    assert "No watermarked passage" in run("--locate", stdin=PROSE.encode())


@pytest.mark.parametrize("mode", [[], ["--locate"]])
def test_html_is_a_page_of_escaped_text(run, tmp_path, passage, mode):
    (tmp_path / "<i>.txt").write_text(f"<script>\x1b{passage}")
    page = run("--html", *mode, "<i>.txt")
    assert page.startswith("<!doctype html>") and "Watermarked" in page and "&lt;i&gt;.txt" in page
    assert not any(raw in page for raw in ("<script", "<i>", "\x1b"))


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["-", "missing.txt"], b"text", "missing.txt"),
        (["-", "-"], b"", "only once"),
        (["--json", "--html"], b"", "only one of"),
        (["--threshold", "5"], b"", "--threshold"),
        (["--labels", "-"], b"", "only once"),
        (["--labels", "-", __file__], b" \n\n", "--labels needs 1 to"),
        (["--labels", "a", "--key-file", "b"], b"", "one --key-file"),
        (["--key-file", "missing.key"], b"", "missing.key"),
        (["--prompt", "Hi"], b"", "--model"),
        (["--raw"], b"", "--raw needs --prompt"),
        ([], "café".encode("cp1252"), "not UTF-8"),
        ([], "text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_mistakes_get_one_line(run, arguments, stdin, message):
    [line] = run(*arguments, stdin=stdin, status=1).splitlines()
    assert message in line


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.tsv", "out.xlsx", "out.parquet"])
def test_a_jobs_answers_are_found_in_its_results_and_tables(run, job_files, name):
    whole, *rows = map(json.loads, run("--json", job_files / name).splitlines())
    records, first = read_records(job_files / "out.jsonl"), 1 if name in ("out.jsonl", "out.parquet") else 2
    alone = [GumbelWatermark(KEY).detect(record["content"], small_tokenizer()) for record in records]
    assert whole["is_watermarked"] and "row" not in whole
    assert [(row["row"], row["p_value"]) for row in rows] == [(n, x.p_value) for n, x in enumerate(alone, first)]
    assert [row["is_watermarked"] for row in rows] == [record["watermarked"] for record in records] == [True] * 3


def test_a_tables_column_may_be_named(run, job_files):
    lines = run("--column", "Content", job_files / "out.xlsx").splitlines()  # the input's own
    assert len(lines) == 4 and "out.xlsx, row 2: " in lines[1] and not any("Watermarked" in line for line in lines)
    assert "has no column 'answer'" in run("--column", "answer", job_files / "out.csv", status=1)
    assert [json.loads(line)["row"] for line in run("--locate", "--json", job_files / "out.csv").splitlines()] == [
        2,
        3,
        4,
    ]


def test_a_csv_file_that_a_model_wrote_is_one_text(run, tmp_path, passage):
    (tmp_path / "answer.csv").write_text(passage)
    assert run("answer.csv").count("\n") == 1 and "Watermarked" in run("answer.csv")


def test_several_key_files(run, folder, tmp_path, passage):
    keygen(tmp_path / "other.key")
    assert f"with the key of '{folder / 'key'}'" in run("--key-file", "other.key", stdin=passage.encode())
    assert json.loads(run("--key-file", "other.key", "--json", stdin=PROSE.encode()))["label"] is None
    assert "--key-file before each" in run("--html", "other.key", status=1)
    (tmp_path / "copy.key").write_text(str(KEY))
    error = run("--key-file", "copy.key", status=1)
    assert "same key" in error and str(KEY) not in error


def test_a_master_key_and_labels(run, folder, tmp_path):
    label = "<b>Zoë & Co"
    text = written_with(GumbelWatermark(KEY).derive(label)).encode()
    for saved in (f"acme\n{label}", f"\ufeff{label} \r\n\r\nacme\r\nacme\r\n", "acme\r<b>Zoe\u0308 & Co\r"):
        (tmp_path / "labels").write_bytes(saved.encode())
        assert json.loads(run("--labels", "labels", "--json", stdin=text))["label"] == label
    assert f"with the key of {label!r}" in run("--labels", "labels", "--locate", stdin=text)
    for mode in ([], ["--locate"]):
        page = run("--labels", "labels", "--html", *mode, stdin=text)
        assert "&lt;b&gt;Zoë" in page and "<b>" not in page
    keygen(tmp_path / "derived", str(folder / "key"), label)
    assert "Watermarked" in run(stdin=text, key="derived") and "Watermarked" not in run(stdin=text)
    with pytest.raises(ValueError, match="both --key-file and --label"):
        keygen(tmp_path / "half", label=label)


@pytest.mark.parametrize("raw", [False, True])
def test_the_prompt_reaches_the_judge(run, folder, raw):
    text = small_tokenizer().decode(marked()[0][:20])
    record = json.loads(run("--json", "--model", folder, "--prompt", "Hi", *["--raw"] * raw, stdin=text.encode()))
    prompts = "Hi" if raw else [{"role": "user", "content": "Hi"}], None
    given, without = (GumbelWatermark(KEY).detect(text, small_tokenizer(), model=writer(), prompt=p) for p in prompts)
    assert record["log10_p_value"] == given.log10_p_value != without.log10_p_value
