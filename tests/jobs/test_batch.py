"""Batch jobs in one process."""

import json
import os
import random
import re
import shutil
import threading
from pathlib import Path

import jsonschema
import pytest
import torch
from cli_support import CONTEXT, KEY, assert_refused, command, numbered, read_records, save_model, write_rows
from support import SMOL2, chat, passes_of, small_tokenizer
from transformers import AutoModelForCausalLM, BartConfig, BartForConditionalGeneration
from transformers.utils import cached_file

from hf_ext import GrammarError, GumbelWatermark, generate
from hf_ext.engine.routes import Router
from hf_ext.jobs import loading
from hf_ext.jobs.records import encode
from hf_ext.jobs.results import Results
from hf_ext.jobs.rows import InputRow
from hf_ext.jobs.schedule import RUN_BATCHES, run_rows

OUT = Path("out.jsonl")
SAMPLED = "--temperature", 1.5, "--seed", 1, "--batch-size", 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(numbered(7))
    Path("key").write_text(f"{KEY}\n")
    files = "--model", folder, "--input", "in.jsonl", "--output", OUT
    return lambda *arguments: command("generate", *files, "--max-new-tokens", 4, *arguments)


@pytest.fixture
def watch(monkeypatch):
    """Show a function the prompts and the batch size of each run of the engine, other than the job's own probe."""

    def watch(see, probes_too=False):
        run = Router.run

        def watched(self, requests, listen=None):
            if probes_too or requests[0].position:
                see(
                    small_tokenizer().batch_decode([request.prompt.ids for request in requests]),
                    self.options.batch_size,
                )
            return run(self, requests, listen)

        monkeypatch.setattr(Router, "run", watched)

    return watch


def contents(path=OUT):
    return [record["content"] for record in read_records(path)]


def test_records_hold_what_the_library_gives_each_prompt_alone(job, folder):
    talk = [*chat("One"), {"role": "assistant", "content": "Two"}, *chat("Three")]
    write_rows([{"prompt": "Hi", "id": "终"}, {"messages": talk, "prompt": None}, {"prompt": "A b c", "id": 2**70}])
    ran = job("--system", "Be kind", "--stop", "e", "--max-new-tokens", 9)
    assert (ran.status, ran.out) == (0, "") and "3/3" in ran.err
    model, system = AutoModelForCausalLM.from_pretrained(folder), {"role": "system", "content": "Be kind"}
    chats = [[system, *messages] for messages in (chat("Hi"), talk, chat("A b c"))]
    expected = generate(model, small_tokenizer(), chats, stop="e", max_new_tokens=9, batch_size=1)
    records = read_records()
    assert records == [
        {
            "version": 1,
            "job": records[0]["job"],
            "line": line,
            "id": name,
            "content": completion.content,
            "reasoning": "",
            "finish_reason": completion.finish_reason,
            "stop_string": completion.stop_string,
            "num_tokens": len(completion.token_ids),
            "valid": None,
            "error": "",
            "parsed": None,
        }
        for line, name, completion in zip((1, 2, 3), ("终", None, 2**70), expected, strict=True)
    ]
    page = (Path(__file__).parents[2] / "docs/command.md").read_text()
    assert [name for name in records[0] if f"| `{name}` |" not in page] == []


def test_answers_are_parsed_and_invalid_ones_fail_the_job(job):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    Path("schema.json").write_text(json.dumps(schema))
    assert job("--schema", "schema.json", "--max-new-tokens", 30, *SAMPLED).status == 0
    for record in read_records():
        jsonschema.validate(record["parsed"], schema)
        assert record["valid"] and record["parsed"] == json.loads(record["content"])
    ran = job("--schema", "schema.json", "--max-new-tokens", 2, "--output", "cut.jsonl")
    assert ran.status == 3 and "7 of 7 rows failed" in ran.err
    assert {(r["valid"], r["finish_reason"], r["parsed"]) for r in read_records("cut.jsonl")} == {
        (False, "length", None)
    }


def test_a_number_too_big_for_a_float_leaves_the_record_json():
    text = '\\" Infinity \\'
    line = encode({"content": text, "parsed": json.loads("[1e999, -1e999]")})
    assert json.loads(line, parse_float=str) == {"content": text, "parsed": ["1e999", "-1e999"]}


BAD_ROWS = [
    (b"{oops", "not JSON"),
    (b'"Hi"', "not a JSON object"),
    (b"[" * 100_000, "nested too deeply"),
    (b'{"prompt": "caf\xe9"}', "not UTF-8"),
    (b'{"prompt": "\\ud83d"}', "surrogate"),
    (b'{"Question": "Hi", "id": "kept"}', "exactly one"),
    (b'{"prompt": "Hi", "prompt": "Ho"}', "appears twice"),
    (b'{"prompt": "Hi", "id": NaN}', '"id" must be'),
    (b'{"prompt": "Hi", "messages": []}', "exactly one"),
    (b"{}", "exactly one"),
    (b'{"prompt": 5}', "must be a string"),
    (b'{"prompt": ""}', "empty"),
    (b'{"messages": [{"role": "user", "content": ["Hi"]}]}', "are strings"),
    (b'{"messages": [{"role": "user", "content": [{"type": "image", "url": "a"}]}]}', "this --model does not take"),
    (b'{"messages": [{"role": "User", "content": "Hi"}]}', "Unknown role 'User'"),
    (b'{"messages": [{"role": "system", "content": "Hi"}]}', "--system gives another"),
    (b'{"prompt": "' + b"long " * CONTEXT + b'"}', f"context of {CONTEXT}"),
    (b'{"prompt": "' + b"x" * 2**26 + b'"}', "longer than the limit"),
]


def test_each_bad_row_gets_an_error_record_and_the_rest_go_on(job):
    Path("in.jsonl").write_bytes(b"".join(bad + b'\n\n{"prompt": "Hi"}\n' for bad, _ in BAD_ROWS))
    ran = job("--system", "Be kind")
    assert ran.status == 3 and f"{len(BAD_ROWS)} of {2 * len(BAD_ROWS)} rows failed. The first is line 1:" in ran.err
    records = read_records()
    for i, ((_, words), bad, good) in enumerate(zip(BAD_ROWS, records[::2], records[1::2], strict=True)):
        assert (bad["line"], bad["finish_reason"]) == (3 * i + 1, "error") and words in bad["error"]
        assert (good["line"], good["error"], good["num_tokens"]) == (3 * i + 3, "", 4)
    assert records[10]["id"] == "kept"
    assert job("--system", "Be kind").status == 3  # earlier runs' failures still count


def test_a_template_that_rejects_a_row_fails_only_that_row(job, folder):
    shutil.copytree(folder, "picky")
    template = Path("picky/chat_template.jinja")
    check = "{% if '3' in messages[0].content %}{{ raise_exception('no threes') }}{% endif %}"
    template.write_text(check + template.read_text())
    assert job("--model", "picky").status == 3
    assert [record["id"] for record in read_records() if "no threes" in record["error"]] == [3]


def test_a_long_prompt_does_not_cut_its_neighbours_short(job):
    write_rows([{"prompt": " the" * (CONTEXT - 2)}, {"prompt": "Hi"}, {"messages": chat()}])
    job("--raw")
    long, short, talk = read_records()
    assert (long["num_tokens"], short["num_tokens"]) == (2, 4) and "--raw" in talk["error"]


def test_an_encoders_prompt_takes_no_room_from_the_answer(job):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = BartConfig(vocab_size=len(small_tokenizer()), d_model=8, max_position_embeddings=CONTEXT, **sizes)
    BartForConditionalGeneration(config).save_pretrained("bart")
    small_tokenizer().save_pretrained("bart")
    write_rows([{"prompt": " the" * (CONTEXT - 2)}, {"prompt": "Hi"}])
    assert job("--model", "bart", "--raw", "--temperature", 5, "--seed", 0).status == 0
    assert [record["num_tokens"] for record in read_records()] == [4, 4]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \t\n"),
        lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf", 1).rstrip(),
    ],
    ids=["bom", "crlf", "blank lines", "joined files"],
)
def test_untidy_files_read_as_clean_ones(job, change):
    Path("in.jsonl").write_bytes(Path("in.jsonl").read_bytes() + '{"prompt": "a\u2028b\x85c"}\n'.encode())
    Path("untidy.jsonl").write_bytes(change(Path("in.jsonl").read_bytes()))
    assert job(*SAMPLED).status == job(*SAMPLED, "--input", "untidy.jsonl", "--output", "other").status == 0
    assert contents("other") == contents() and len(contents()) == 8


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--input", "missing.jsonl"], "missing.jsonl"),
        (["--input", "-"], "must be a file"),
        (["--input", "."], "outside the folder"),
        (["--input", "key"], "No row of key can be used. Line 1"),
        (["--input", "wide.jsonl"], "No row of wide.jsonl"),
        (["--input", "empty.jsonl"], "no rows"),
        (["--output", "."], "must be a file"),
        (["--output", "missing/out.jsonl"], "does not exist"),
        (["--thinking-budget", 5], "reasoning format"),
        (["--stop", ""], "empty"),
    ],
)
def test_a_mistake_in_the_job_is_not_blamed_on_its_rows(job, arguments, words):
    Path("wide.jsonl").write_text(Path("in.jsonl").read_text(), encoding="utf-16-le")
    Path("empty.jsonl").write_text("\n")
    assert_refused(job(*arguments), words)
    assert not OUT.exists()


@pytest.mark.parametrize("flags", [("--temperature", 1.5), ("--key-file", "key")])
def test_equal_prompts_get_different_samples(job, flags, monkeypatch):
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)  # two unseeded answers can agree by chance
    write_rows([{"prompt": "Hi"}] * 6)
    for name, seed in (("a", ["--seed", 0]), ("b", ["--seed", 1]), ("c", []), ("d", [])):
        job(*flags, *seed, "--batch-size", 2, "--max-new-tokens", 10, "--output", name)
    assert len({text for name in "abcd" for text in contents(name)}) == 24


def test_each_rows_key_is_derived_from_its_label(job):
    labels = ["Acme", 7, "Acme ", None]
    write_rows([{"prompt": f"Say {i}", "customer": label} for i, label in enumerate(labels)])
    symbols = "[!#$%&*+<=>?@^|~]{60}"  # a token each, so the text gives the same tokens back
    flags = "--key-file", "key", "--regex", symbols, "--max-new-tokens", 61, *SAMPLED
    assert job(*flags, "--key-column", "customer").status == 3 and "needs a label" in read_records()[3]["error"]
    master = GumbelWatermark(KEY)
    marks = {"Acme": master.derive("Acme"), 7: master.derive("7"), "master": master}
    for label, text in zip(["Acme", 7, "Acme"], contents(), strict=False):
        assert [name for name, mark in marks.items() if mark.detect(text, small_tokenizer()).p_value < 1e-4] == [label]
    assert_refused(job(*flags), "different --key-column")


def test_equal_prompts_under_a_watermark_vary(job):
    write_rows([{"prompt": "Hi"}] * 6)
    flags = "--key-file", "key", "--regex", "abcdefgh[a-z]{3}", "--max-new-tokens", 12, *SAMPLED
    job(*flags, "--no-variety", "--output", "same")
    job(*flags, "--variety", "--output", "varied")
    job(*flags)
    assert len(set(contents("same"))) == 1 and len(set(contents())) == 6 and contents() == contents("varied")
    assert_refused(job(*flags, "--no-variety"), "different --no-variety")


def test_resuming_from_any_cut_gives_the_uninterrupted_file(job, watch):
    flags = *SAMPLED, "--key-file", "key"
    job(*flags)
    whole, seen = OUT.read_bytes(), []
    watch(lambda prompts, _: seen.extend(prompts))
    fourth = len(b"".join(whole.splitlines(True)[:4]))
    for cut, tail in [(0, b""), (5, b""), (fourth - 1, b""), (fourth, b"\0" * 99), (fourth + 70, b""), (-1, b"")]:
        OUT.write_bytes(whole[:cut] + tail)
        seen.clear()
        assert job(*flags).status == 0 and OUT.read_bytes() == whole
        assert len(seen) == 7 - whole[:cut].count(b"\n")
    seen.clear()
    assert job(*flags).status == 0 and OUT.read_bytes() == whole and not seen


def test_the_batch_size_and_the_places_of_files_may_change(job, folder):
    job("--key-file", "key")
    kept = b"".join(OUT.read_bytes().splitlines(True)[:3])
    OUT.write_bytes(kept)
    shutil.copytree(folder, "moved")
    Path("moved.jsonl").write_bytes(Path("in.jsonl").read_bytes().replace(b"\n", b"\r\n"))
    Path("key").rename("moved.key")
    moved = "--model", "moved", "--input", "moved.jsonl", "--key-file", "moved.key"
    assert job(*moved, "--batch-size", 2, "--algorithm", "gumbel").status == 0
    assert OUT.read_bytes().startswith(kept) and [record["id"] for record in read_records()] == list(range(7))


def test_resuming_refuses_each_changed_option_by_name(job):
    Path("other.key").write_text(str(KEY + 1))
    Path("ab.json").write_text('{"properties": {"a": {}, "b": {}}}')
    Path("ba.json").write_text('{"properties": {"b": {}, "a": {}}}')
    write_rows([*numbered(6), {"id": 6, "prompt": "Say six"}], "other.jsonl")
    save_model("retrained", seed=1)
    base = "--key-file", "key", "--schema", "ab.json", "--algorithm", "dual_key_gumbel"
    job(*base)
    OUT.write_bytes(torn := OUT.read_bytes()[:-9])
    for change in [
        "--input other.jsonl",
        "--model retrained",
        "--key-file other.key",
        "--algorithm gumbel",
        "--alpha 0.2",
        "--context-width 3",
        "--schema ba.json",
        "--no-strict",
        "--close-at-limit",
        "--system x",
        "--raw",
        "--stop x",
        "--reasoning none",
        "--thinking-budget 0",
        "--max-new-tokens 5",
        "--temperature 2",
        "--top-k 0",
        "--top-p 0.5",
        "--seed 0",
        "--template {prompt}",
        "--dtype bfloat16",
        "--logprobs 0",
        "--show-schema",
    ]:
        assert_refused(job(*base, *change.split()), f"with a different {change.split()[0]}.")
    assert_refused(job(*base[2:4]), "--key-file")
    assert OUT.read_bytes() == torn
    for flag in ("--regex", "--choice"):
        job(flag, "a", "--output", flag[2:])
        assert_refused(job(flag, "b", "--output", flag[2:]), f"with a different {flag}.")


def test_a_hub_model_is_the_same_as_its_folder(real_model):
    folder = Path(cached_file(SMOL2, "config.json")).parent
    assert loading.Checkpoint(SMOL2).describe() == loading.Checkpoint(str(folder)).describe()


def test_the_key_is_not_saved_and_its_check_differs_between_jobs(job):
    job("--key-file", "key")
    job("--key-file", "key", "--seed", 1, "--output", "other")
    for path in Path().glob("o*"):
        assert str(KEY) not in path.read_text() and f"{KEY:x}" not in path.read_text()
    first, second = (json.loads(Path(f"{name}.job").read_text())["key-file"] for name in (OUT, "other"))
    assert first != second and len(bytes.fromhex(first)) == 4


def test_an_unrelated_file_is_never_touched(job):
    before = Path("in.jsonl").read_bytes()
    assert_refused(job("--output", "in.jsonl"), "never overwritten")
    assert Path("in.jsonl").read_bytes() == before
    Path("notes.job").write_text("mine")
    assert_refused(job("--output", "notes"), "something else")
    assert Path("notes.job").read_text() == "mine"

    job()
    job("--seed", 1, "--output", "other")
    lines = OUT.read_bytes().splitlines(True)
    edits = [b"my notes", b"my notes\n", Path("other").read_bytes(), lines[1], lines[0] * 2, lines[0][:70] + b"\n"]
    for data in (*edits, b"".join(lines) + b"{"):  # the job's own settings file lies beside each of these
        OUT.write_bytes(data)
        assert_refused(job(), "not what this job wrote")
        assert OUT.read_bytes() == data
    Path(f"{OUT}.job").write_text('{"hf-ext job": 2}')
    assert_refused(job(), "another version")


def test_deleting_the_output_starts_again(job):
    job()
    OUT.unlink()
    assert job("--max-new-tokens", 2).status == job("--max-new-tokens", 2).status == 0
    assert [record["num_tokens"] for record in read_records()] == [2] * 7


def test_a_second_job_on_one_output_is_refused(job, watch):
    second = []
    os.symlink(OUT, "alias")
    watch(lambda *_: second.extend([job(), job("--output", "alias")]))
    assert job().status == 0 and len(read_records()) == 7 and len(second) == 2
    for ran in second:
        assert_refused(ran, "Another job is writing")


def test_changing_the_input_stops_a_running_job(job, watch):
    write_rows(numbered(RUN_BATCHES + 1))
    watch(lambda *_: write_rows(numbered(9)))
    ran = job("--batch-size", 1, "--max-new-tokens", 1)
    assert ran.status == 1 and "changed while the job ran" in ran.err and len(read_records()) == RUN_BATCHES


@pytest.mark.parametrize("after", [3, 7])
@pytest.mark.parametrize(
    "meddle",
    [
        OUT.unlink,
        lambda: OUT.rename("moved"),
        lambda: OUT.write_text(""),
        lambda: os.replace(shutil.copy(OUT, "a"), OUT),
    ],
    ids=["deleted", "moved", "emptied", "replaced"],
)
def test_an_output_that_is_taken_away_is_not_called_complete(job, monkeypatch, meddle, after):
    append = Results.append

    def append_and_meddle(self, records):
        append(self, records)
        if self.tally.rows == after:
            meddle()

    with monkeypatch.context() as patch:
        patch.setattr(Results, "append", append_and_meddle)
        ran = job("--batch-size", 1)
    assert ran.status == 1 and f"{OUT} was moved, deleted or changed" in ran.err and "complete" not in ran.err
    assert job().status == 0 and [record["id"] for record in read_records()] == list(range(7))


@pytest.mark.parametrize(("limit", "name"), [(20, "out.jsonl.job"), (900, "out.jsonl")])
def test_a_failed_write_names_the_file_and_the_job_resumes(job, limit, name):
    resource = pytest.importorskip("resource")
    job("--output", "whole")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        ran = job()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert ran.status == 1 and f"Cannot write {name}: File too large" in ran.err and "again to resume" in ran.err
    assert job().status == 0 and OUT.read_bytes() == Path("whole").read_bytes()


def test_the_summary_counts_the_whole_output(job):
    write_rows([*numbered(3), {}])
    ran = job("--regex", "a")
    assert re.search(
        r"Rows: 4. Valid: 3. Cut off: 0. Failed: 1. This run: 4 row\(s\), at [\d,.]+ tokens a second", ran.err
    )
    assert job("--regex", "a").err.count("Rows: 4. Valid: 3. Cut off: 0. Failed: 1.\n") == 1
    assert "Rows: 4. Valid: 0. Cut off: 3. Failed: 1." in job("--output", "free").err


def test_a_shared_prefix_is_computed_once_for_the_whole_job(job, folder, monkeypatch):
    model, system = AutoModelForCausalLM.from_pretrained(folder), " the" * 80
    monkeypatch.setattr(loading, "load_model", lambda *_: model)
    write_rows(numbered(4 * RUN_BATCHES))
    with passes_of(model) as shapes:
        assert job("--system", system, "--batch-size", 1, "--max-new-tokens", 1).status == 0
    assert sum(size > 80 for _, size in shapes) == 2  # the probe, and the first row


def test_one_process_leaves_the_placing_to_accelerate(job, monkeypatch):
    load, maps = loading.load_model, []
    monkeypatch.setattr(loading, "load_model", lambda name, device_map, *_: maps.append(device_map) or load(name))
    job()
    assert maps == ["auto"]


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)


def test_out_of_memory_halves_the_batch_and_tries_larger_ones_later(job, watch):
    write_rows(numbered(64))
    job("--output", "roomy")
    sizes = []

    def fail_above_two(prompts, size):
        sizes.extend([size] * (1 if size > 2 and len(sizes) < 2 else len(prompts)))
        if size > 2 and len(sizes) <= 2:
            exhaust_memory()

    watch(fail_above_two)
    with pytest.warns(UserWarning, match="Out of memory"):
        assert job("--batch-size", 8).status == 0
    assert sizes == [8, 4, *[2] * 36, *[4] * 28] and contents() == contents("roomy")


@pytest.mark.filterwarnings("ignore:Out of memory")
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        GrammarError("The engine gave up."),
    ],
)
def test_a_row_that_fails_alone_gets_an_error_record(job, watch, error, monkeypatch):
    def fail_on_three(prompts, _):
        if any("Say 3" in prompt for prompt in prompts):
            raise error

    monkeypatch.setattr("gc.collect", lambda: 0)  # which is slow
    watch(fail_on_three)
    assert job().status == 3
    assert [bool(record["error"]) for record in read_records()] == [i == 3 for i in range(7)]


def test_a_fault_that_no_row_can_have_caused_stops_the_job(job, watch):
    watch(lambda *_: int("broken"))
    assert job().status == 1 and not read_records()


@pytest.mark.filterwarnings("ignore:Out of memory")
def test_when_nothing_fits_the_job_stops_and_blames_no_row(job, watch):
    write_rows(numbered(RUN_BATCHES + 2))
    calls = []
    watch(lambda prompts, _: calls.append(prompts) or len(calls) <= 2 or exhaust_memory(), probes_too=True)
    ran = job("--batch-size", 1, "--max-new-tokens", 1)
    assert ran.status == 1 and "error: Out of memory" in ran.err
    assert [record["error"] for record in read_records()] == [""] * RUN_BATCHES


def share(indexes, workers, saved):
    run_rows((InputRow(i, i + 1) for i in indexes), len(indexes), 1, workers, saved.extend)


def test_fast_workers_run_ahead_of_a_slow_one_but_only_so_far():
    started, ahead, too_far, saved = threading.Event(), threading.Event(), threading.Event(), []

    def slow(rows):
        if not started.is_set():
            started.set()
            assert ahead.wait(30) and not too_far.wait(0.2)
        return [(row.index, row.index) for row in reversed(rows)]

    def fast(rows):
        started.wait(30)
        if rows[0].index >= 3 * RUN_BATCHES:
            (ahead if rows[0].index < 5 * RUN_BATCHES else too_far).set()
        return [(row.index, row.index) for row in rows]

    share(range(999), [slow, fast], saved)
    assert saved == list(range(999))


def test_a_failing_worker_stops_the_others_and_leaves_no_gap():
    def work(rows):
        for row in rows:
            if row.index == 60:
                raise ConnectionError
            yield row.index, row.index

    saved = []
    with pytest.raises(ConnectionError):
        share(range(3, 10**9), [work] * 3, saved)
    assert 0 < len(saved) <= 57 and saved == list(range(3, 3 + len(saved)))
