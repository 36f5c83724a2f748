"""`hf-ext classify`, and records with log-probabilities and quotes. The library is the oracle."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from cli_support import assert_refused, command, job_on, read_records, save_model
from support import chat, small_tokenizer
from transformers import AutoModelForCausalLM

from hf_ext import classify, generate
from hf_ext.api.classify import Classifier

OUT = Path("out.jsonl")
TEXTS = ["Pay 12 now", "Late by 3", " Lost 456"]
LABELS = ["yes", "no", "not yet"]
INPUT = "--template", "Of 99: {text}"
SCHEMA = {
    "properties": {"a/b": {"type": "string", "x-quote": True, "pattern": "^[0-9]+$"}, "ok": {"type": "boolean"}},
    "required": ["a/b", "ok"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), context=400)


@pytest.fixture(scope="module")
def library(folder):
    chats = [chat(f"Of 99: {text.strip()}") for text in TEXTS]
    return AutoModelForCausalLM.from_pretrained(folder), small_tokenizer(), chats


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text("id;text\n" + "".join(f"0{i};{text}\n" for i, text in enumerate([*TEXTS, ""])))
    Path("labels.txt").write_bytes("\ufeffyes\r\n\r\nno \r\nnot yet".encode())
    Path("schema.json").write_text(json.dumps(SCHEMA))


@pytest.fixture
def sort(folder):
    return lambda *flags: command("classify", "--model", folder, "--input", "in.csv", "--output", OUT, *INPUT, *flags)


def exported():
    assert command("export", OUT, "--input", "in.csv", "--output", "table.parquet").status == 0
    return pq.read_table("table.parquet").to_pydict()


def test_classify_records_what_the_library_gives_and_resumes(sort, library, folder):
    ran, expected = sort("--labels", "labels.txt"), classify(*library, LABELS)
    assert ran.status == 3 and "Valid: 3. Cut off: 0. Failed: 1." in ran.err and "rows a second" in ran.err
    kept = b"".join(OUT.read_bytes().splitlines(True)[:2])
    OUT.write_bytes(kept[:-9])
    assert "This run: 3 row(s)" in sort(*(part for label in LABELS for part in ("--label", label))).err
    *records, failed = read_records()
    for record, found in zip(records, expected, strict=True):
        assert record["label"] == found.label and record["probabilities"] == pytest.approx(found.probabilities, 1e-3)
    assert (failed["id"], failed["label"]) == ("03", None) and "nothing in 'text'" in failed["error"]
    assert exported()["probabilities.not yet"] == [*(record["probabilities"]["not yet"] for record in records), None]

    assert_refused(sort("--label", "yes", "--label", "no"), "different --label.")
    assert_refused(job_on(folder)("in.csv", *INPUT), "different command.")
    alone = command("classify", f"Of 99: {TEXTS[0]}", "--model", folder, "--labels", "labels.txt")
    assert json.loads(alone.out)["probabilities"] == pytest.approx(expected[0].probabilities, 1e-3)


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_classify_shrinks_its_batch(sort, monkeypatch):
    run = Classifier.run

    def run_one_at_a_time(self, questions):
        if self._batch_size > 1:
            raise torch.OutOfMemoryError
        return run(self, questions)

    monkeypatch.setattr(Classifier, "run", run_one_at_a_time)
    assert "Valid: 3." in sort("--labels", "labels.txt").err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "either --label"),
        (["--label", "a", "--labels", "labels.txt"], "either --label"),
        (["--label", "a", "--label", "a"], "duplicate"),
        (["--label", "a", "--label", " "], "empty"),
        (["--labels", "wide.txt"], "not UTF-8"),
    ],
)
def test_bad_labels_are_refused_before_the_model_loads(sort, flags, words):
    Path("wide.txt").write_text("a\nb", encoding="utf-16-le")
    assert_refused(sort("--model", "./nowhere", *flags), words)


def test_records_carry_log_probabilities_confidence_and_quotes(library, folder):
    flags = "--schema", "schema.json", "--show-schema", "--logprobs", 2, "--max-new-tokens", 30
    assert job_on(folder)("in.csv", *INPUT, *flags).status == 3
    expected = generate(*library, grammar=SCHEMA, show_schema=True, logprobs=2, max_new_tokens=30)
    *records, failed = read_records()
    for record, found in zip(records, expected, strict=True):
        assert record["token_ids"] == found.token_ids and record["quotes"] == {"/a~1b": [*found.quotes["/a~1b"]]}
        assert record["logprobs"] == pytest.approx(found.logprobs, abs=1e-3)
        assert record["confidence"] == pytest.approx(found.confidence, 1e-2)
        assert [list(map(int, top)) for top in record["top_logprobs"]] == list(map(list, found.top_logprobs))
    assert list(failed) == list(records[0]) and failed["logprobs"] is None
    table = exported()
    assert table["confidence.ok"] == [*(record["confidence"]["/ok"] for record in records), None]
    assert table["quotes.a/b"][0] == records[0]["quotes"]["/a~1b"] and table["logprobs"][0] == records[0]["logprobs"]
    alone = command("generate", f"Of 99: {TEXTS[0]}", "--model", folder, *flags)
    assert json.loads(alone.out)["token_ids"] == expected[0].token_ids


def test_quotes_of_a_column_are_spans_of_its_cell(folder):
    Path("in.csv").write_text(Path("in.csv").read_text() + "04;No digits\n")
    flags = "--schema", "schema.json", "--quote-column", "text", "--max-new-tokens", 30
    assert job_on(folder)("in.csv", *INPUT, *flags).status == 3
    table = exported()
    for text, quote, (start, end) in zip(TEXTS, table["parsed.a/b"], table["quotes.a/b"], strict=False):
        assert text[start:end] == quote != ""
    assert [bool(error) for error in table["error"]] == [False, False, False, True, True] and "logprobs" not in table
