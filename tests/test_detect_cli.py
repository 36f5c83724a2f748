"""`hf-ext detect`, run in this process on a saved tiny model."""

import io
import json
import sys

import pytest
from detect_support import KEY, PROSE, writer
from support import small_tokenizer

from hf_ext import GumbelWatermark
from hf_ext.cli import main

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
    """Marked text of several lines, in words that tokenize back to themselves."""
    tokenizer, mark = small_tokenizer(), GumbelWatermark(KEY)
    words = [word for word in sorted(set(PROSE.split())) if word.isalpha() and len(tokenizer.encode(f" {word}")) == 1]
    text = "the"
    for count in range(1, 61):
        text = max((f"{text} {word}" for word in words[count % 4 :: 4]), key=lambda x: mark.detect(x, tokenizer).score)
        text += "\n" * (count % 6 == 0)
    return text


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", status=0):
        names = [] if "--model" in arguments else ["--tokenizer", folder]
        argv = ["hf-ext", "detect", "--key-file", folder / "key", *names, *arguments]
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
    for data in (passage.replace("\n", "\r\n").encode(), passage.encode("utf-8-sig")):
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
        ([], "café".encode("cp1252"), "not UTF-8"),
        ([], "text".encode("utf-16"), "not UTF-8"),
        ([], "text".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_mistakes_get_one_line(run, arguments, stdin, message):
    [line] = run(*arguments, stdin=stdin, status=1).splitlines()
    assert message in line
