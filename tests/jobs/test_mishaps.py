"""Inputs, models and flags with which a job could finish and still be wrong."""

import json
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cli_support import assert_refused, command, job_on, read_records, save_model, write_rows
from peft import LoraConfig, get_peft_model
from support import chat, small_tokenizer, tiny_model
from transformers import GenerationConfig

from hf_ext.jobs.loading import load_for_generation
from hf_ext.jobs.rows import InputRows, Prompting
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.template import Template
from hf_ext.wording import Wording, option

run_without_a_model = job_on("./nowhere")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def asked(name):
    with open_table(name) as table:
        rows = InputRows(table, Prompting(raw=True, template=Template("{text}")))
        return [(row.id, row.error or row.prompt) for row in rows]


def save_tsv(*texts):
    Path("in.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    return [(str(i), text) for i, text in enumerate(texts)]


def test_a_tsv_without_quoting_keeps_its_quotes_and_its_rows():
    assert save_tsv('"Great" he said', '"Fine"', '"Open') == asked("in.tsv")
    expected = save_tsv('"Open', "Between", 'A nail of 5"')
    with pytest.warns(UserWarning, match="line 2: quotes would join cells"):
        assert asked("in.tsv") == expected
    save_tsv('"As ""Excel"" quotes"')
    assert asked("in.tsv") == [("0", 'As "Excel" quotes')]


def test_a_separator_that_was_guessed_wrong_can_be_named():
    Path("in.csv").write_text(text := "id,text,north;east\n1,a,2;3\n")
    assert_refused(run_without_a_model("in.csv", "--template", "{text}"), "put the line sep=, above")
    Path("in.csv").write_text(f"sep=,\n{text}")
    assert asked("in.csv") == [("1", "a")]


def test_links_in_a_folder_neither_multiply_nor_hide_files():
    for name, other in ("ab", "ba"):
        Path("in", name).mkdir(parents=True)
        Path("in", name, "link").symlink_to(f"../{other}")
    Path("in/a/x.txt").write_text("One")
    Path("in/y.txt").symlink_to("gone")
    *found, (name, error) = asked("in")
    assert found == [("a/x.txt", "One"), ("b/link/x.txt", "One")] and name == "y.txt" and "does not exist" in error


def test_a_folder_of_parquet_parts_is_named_as_such():
    Path("in").mkdir()
    Path("in/_SUCCESS").touch()
    pq.write_table(pa.table({"text": ["a"]}), "in/part-0.parquet")
    assert_refused(run_without_a_model("in"), "holds Parquet files")


def test_numbers_enter_as_they_were_written_and_nan_is_empty():
    pq.write_table(pa.table({"text": pa.array([1.1, float("nan"), None], pa.float32())}), "in.parquet")
    write_rows([{"text": text} for text in (1.1, float("nan"), " ")])
    for name in ("in.parquet", "in.jsonl"):
        assert [text for _, text in asked(name)] == ["1.1", *["The row has nothing in 'text'."] * 2]


def test_nobody_is_told_to_delete_the_input():
    write_rows([{"prompt": "Hi"}], "out.jsonl")
    assert_refused(run_without_a_model("./out.jsonl"), "--output is the input")


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["--template", "{id}: {{ text }}"], "is plain text"), (["--template", "{id}", "--system", "{text}"], "--system")],
)
def test_a_column_that_will_not_be_filled_in_is_pointed_out(flags, words):
    write_rows([{"id": 1, "text": "Hi"}])
    with pytest.warns(UserWarning, match=words):
        run_without_a_model("in.jsonl", *flags)


def save_adapter(name, base, layers=2, **changes):
    get_peft_model(tiny_model(small_tokenizer(), num_hidden_layers=layers), LoraConfig()).save_pretrained(name)
    path = Path(name, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": base} | changes))


def test_an_adapters_template_and_generation_config_are_used(folder):
    save_adapter("lora", folder)
    Path("lora/chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    GenerationConfig(eos_token_id=[7, 8]).save_pretrained("lora")
    model, tokenizer = load_for_generation("lora", raw=False)
    assert tokenizer.apply_chat_template(chat("Hi"), tokenize=False) == "Q: Hi"
    assert model.generation_config.eos_token_id == [7, 8]


def test_a_model_that_would_run_without_its_training_is_refused(folder):
    save_adapter("run/checkpoint-9", folder, layers=3)
    save_adapter("run/checkpoint-10", folder, task_type="SEQ_CLS")
    Path("sorter").mkdir()
    Path("sorter/config.json").write_text(
        '{"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}'
    )
    for model, words in {
        "run": "Did you mean run/checkpoint-10?",
        "run/checkpoint-9": "unexpected adapter keys",
        "run/checkpoint-10": "trained as SEQ_CLS",
        "sorter": "trained as LlamaForSequenceClassification",
    }.items():
        assert_refused(command("classify", "Hi", "--label", "a", "--label", "b", "--model", model), words)


def test_classify_reads_an_openai_batch_file_as_it_is(folder):
    asks = {"max_tokens": 1, "temperature": 0, "logprobs": True, "response_format": {"type": "text"}}
    write_rows([{"custom_id": "a", "body": {"model": "gpt", "messages": chat()} | own} for own in ({}, asks)])
    files = "--model", folder, "--input", "in.jsonl", "--output", "out.jsonl"
    assert command("classify", *files, "--label", "a", "--label", "b").status == 0
    plain, other = read_records()
    assert other["probabilities"] == pytest.approx(plain["probabilities"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["classify", "--label", "yes,no"], "the only label"),
        (["classify", "--labels", "yes no"], "Cannot read --labels yes no"),
        (["generate", "--schema", '{"type": "object"}'], "Cannot read --schema"),
    ],
)
def test_a_value_in_the_wrong_shape_names_its_flag(arguments, words):
    assert_refused(command(*arguments, "Hi", "--model", "./nowhere"), words)


def test_a_warning_of_many_rows_does_not_flood_the_terminal(monkeypatch):
    def warn(**_):
        for text in [*(Wording(option("close_at_limit"), f" needs {i} tokens.") for i in range(50)), "Another."]:
            print(warnings.formatwarning(UserWarning(text), UserWarning, "", 0), end="")

    monkeypatch.setattr("hf_ext.cli.app", warn)
    *repeats, other = command().out.splitlines()
    assert len(repeats) == 5 and other == "warning: Another."
    assert repeats[-1] == "warning: --close-at-limit needs 4 tokens. More like this are not shown."
