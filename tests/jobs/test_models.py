"""What --model and --dtype take: adapters, vision models and precisions."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cli_support import assert_refused, command, job_on, numbered, read_records, save_model, write_rows
from peft import LoraConfig, get_peft_model
from PIL import Image
from support import chat, small_tokenizer
from transformers import AutoModelForCausalLM

from hf_ext import generate
from hf_ext.jobs import loading, precision
from tests.prompts.test_processors import vision  # noqa: F401

OUT, JOB = Path("out.jsonl"), Path("out.jsonl.job")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("base")
    write_rows(numbered(3))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def contents():
    return [record["content"] for record in read_records()]


def answers(model, tokenizer, chats=None):
    chats = chats or [chat(row["prompt"]) for row in numbered(3)]
    return [completion.content for completion in generate(model, tokenizer, chats, max_new_tokens=4)]


def save_adapter(model, **options):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_alpha=64, **options)
    adapted = get_peft_model(model, config).eval()
    adapted.save_pretrained("lora")
    return adapted


def test_an_adapter_runs_on_its_base_and_is_part_of_the_job():
    plain = answers(base := AutoModelForCausalLM.from_pretrained("base"), small_tokenizer())
    adapted, run = save_adapter(base), job_on("lora")
    assert run("in.jsonl").status == 0 and contents() == answers(adapted, small_tokenizer()) != plain
    assert command("generate", "Say 0", "--model", "lora", "--max-new-tokens", 4).out == contents()[0] + "\n"

    shutil.move("base", "moved")
    assert_refused(run("in.jsonl"), "base_model_name_or_path")
    edit_json("lora/adapter_config.json", base_model_name_or_path="moved")
    assert run("in.jsonl").status == 0
    edit_json("lora/adapter_config.json", lora_alpha=1)
    assert_refused(run("in.jsonl"), "different --model")
    edit_json("lora/adapter_config.json", lora_alpha=64)
    save_model("moved", seed=1)
    assert_refused(run("in.jsonl"), "different --model")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Found unexpected adapter keys")
@pytest.mark.parametrize("trained", [None, ["embed_tokens", "lm_head"]])
def test_an_adapter_brings_its_own_tokens_and_template(trained):
    tokenizer, base = copy.deepcopy(small_tokenizer()), AutoModelForCausalLM.from_pretrained("base")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.chat_template = "Q: " + tokenizer.chat_template
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = save_adapter(base, modules_to_save=trained)
    tokenizer.save_pretrained("lora")
    assert job_on("lora")("in.jsonl").status == 0 and contents() == answers(adapted, tokenizer)


def test_an_adapter_that_cannot_be_applied_in_full_is_refused(monkeypatch):
    adapted, run = save_adapter(AutoModelForCausalLM.from_pretrained("base")), job_on("lora")
    edit_json("lora/adapter_config.json", target_modules=["q_proj", "k_proj"])
    assert_refused(run("in.jsonl"), "missing adapter keys")
    shutil.rmtree("lora")
    adapted.save_pretrained("lora", safe_serialization=False)
    assert_refused(run("in.jsonl"), "safetensors")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert_refused(run("in.jsonl"), "pip install peft")


@pytest.fixture
def loaded(monkeypatch):
    """The dtype of each model that is loaded, from a bfloat16 checkpoint on a CPU with no instructions for that."""
    AutoModelForCausalLM.from_pretrained("base", dtype=torch.bfloat16).save_pretrained("base")
    dtypes, load = [], loading.load_model

    def load_and_note(*arguments):
        dtypes.append((model := load(*arguments)).dtype)
        return model

    monkeypatch.setattr(loading, "load_model", load_and_note)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(precision, "has_bfloat16", lambda: False)
    return dtypes


def test_a_new_job_takes_float32_only_where_that_is_faster_and_fits(loaded, monkeypatch):
    run = job_on("base")
    run("in.jsonl", "--output", "slow")
    run("in.jsonl", "--output", "asked", "--dtype", "auto")
    with monkeypatch.context() as patch:
        patch.setattr(precision, "free_bytes", lambda _: Path("base/model.safetensors").stat().st_size * 2)
        run("in.jsonl", "--output", "small")
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)
    run("in.jsonl", "--output", "quick")
    run("in.jsonl", "--output", "half", "--dtype", "float16")
    assert run("in.jsonl", "--output", "slow").status == 0  # resumed on another machine
    assert loaded == [torch.float32, *[torch.bfloat16] * 3, torch.float16, torch.float32]


def test_a_job_of_the_first_release_keeps_the_models_own_dtype(loaded, monkeypatch):
    run = job_on("base")
    with monkeypatch.context() as patch:
        patch.setattr("hf_ext.jobs.results.digest", lambda _: "0" * 12)
        run("in.jsonl", "--dtype", "auto")
        JOB.write_text(JOB.read_text().replace(', "dtype": "bfloat16"', ""))
        assert run("in.jsonl").status == run("in.jsonl", "--dtype", "bfloat16").status == 0
        assert_refused(run("in.jsonl", "--dtype", "float32"), "different --dtype")
    assert "dtype" not in JOB.read_text() and set(loaded) == {torch.bfloat16}


def shown(*colours, text="Name it"):
    images = [{"type": "image", "image": Image.new("RGB", (32, 32), colour)} for colour in colours]
    return chat([*images, {"type": "text", "text": text}])


@pytest.fixture(scope="module")
def seeing(vision, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("vision")
    for part in vision:
        part.save_pretrained(folder)
    return folder, loading.load_for_generation(str(folder), raw=False, images=True)


@pytest.fixture
def pictures():
    Path("data/pictures").mkdir(parents=True)
    for colour in ("red", "blue"):
        Image.new("RGB", (32, 32), colour).save(f"data/pictures/{colour}.png")
    Path("data/pictures/broken.png").write_text("no picture")


def test_a_vision_model_sees_the_images_of_a_table(vision, seeing, pictures):  # noqa: F811
    cells = [f"pictures/{name}.png,Name it" for name in ("red", "blue", "missing", "broken")]
    Path("data/in.csv").write_text("\n".join(["image,prompt", *cells, ",Name it"]))
    with pytest.warns(UserWarning, match="images in 'image'"):
        assert job_on(seeing[0])("data/in.csv").status == 3
    red, blue, missing, broken, none = read_records()
    expected = answers(*vision, [shown("red"), shown("blue"), shown()])
    assert [red["content"], blue["content"], none["content"]] == expected and len(set(expected)) == 3
    assert "no file 'pictures/missing.png'" in missing["error"] and "image" in broken["error"]


def test_an_adapter_of_a_vision_model_sees_images(vision, seeing, pictures):  # noqa: F811
    adapted = save_adapter(loading.load_model(str(seeing[0]), images=True))
    vision[1].save_pretrained("lora")
    write_rows([{"prompt": "Name it", "photo": "pictures/red.png"}], "data/in.jsonl")
    assert job_on("lora")("data/in.jsonl", "--image-column", "photo").status == 0
    assert contents() == answers(adapted, vision[1], [shown("red")]) != answers(*vision, [shown("red")])


def test_images_in_messages_in_parquet_and_on_the_command_line(vision, seeing, pictures, monkeypatch):  # noqa: F811
    folder, pair = seeing
    monkeypatch.setattr(loading.Checkpoint, "load_processor", lambda _: pair[1])  # which is slow
    [expected], run = answers(*vision, [shown("red", "blue")]), job_on(folder)
    parts = [
        {"type": "image", "path": "pictures/red.png"},
        {"type": "image_url", "image_url": {"url": "pictures/blue.png"}},
    ]
    write_rows([{"messages": chat([*parts, {"type": "text", "text": "Name it"}])}], "data/in.jsonl")
    assert run("data/in.jsonl").status == 0 and contents() == [expected]

    OUT.unlink()
    saved = {"bytes": Path("data/pictures/red.png").read_bytes(), "path": None}
    pq.write_table(pa.table({"a": [saved], "b": [["pictures/blue.png"]]}), "data/in.parquet")
    flags = "--template", "Name it", "--image-column", "a", "--image-column", "b"
    assert run("data/in.parquet", *flags).status == 0 and contents() == [expected]
    assert_refused(job_on("base")("data/in.parquet", *flags, "--output", "other"), "not a vision model")

    flags = "--image", "data/pictures/red.png", "--image", "data/pictures/blue.png", "--max-new-tokens", 4
    assert command("generate", "Name it", "--model", folder, *flags).out == expected + "\n"
