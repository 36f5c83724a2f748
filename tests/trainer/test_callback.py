"""GenerationEvalCallback on real trainers, in one process."""

import copy
import json
import random
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from support import Prefer, chat, small_tokenizer, tiny_model
from trainer_support import PROMPTS, SETTINGS, Spy, add, make_trainer, rows, saved
from transformers import (
    EarlyStoppingCallback,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

import hf_ext
from hf_ext import GenerationEvalCallback, Grammar, GumbelWatermark

KEY = 0x1D2C3B4A59687766
OURS = {"eval_valid_rate", "eval_truncated_rate", "eval_reasoning_tokens", "eval_watermark_rate"}
YES_NO = Grammar.choice(["yes", "no"])


def reply(content):
    return [{"role": "assistant", "content": content}]


def add_tool(a: int):
    """Add one.

    Args:
        a: A number.
    """


# What is reported


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"grammar": YES_NO}, {"eval_valid_rate"}),
        ({"tools": [add_tool], "tool_format": "hermes"}, {"eval_valid_rate"}),
        ({"watermark": GumbelWatermark(KEY)}, {"eval_watermark_rate"}),
        ({"watermarking_config": GumbelWatermark(KEY)}, {"eval_watermark_rate"}),
        ({"reasoning": "qwen3"}, {"eval_reasoning_tokens"}),
        ({"num_beams": 2, "progress": True}, set()),
    ],
)
def test_reports_only_what_applies(tmp_path, options, expected):
    assert add(make_trainer(tmp_path), **options).evaluate().keys() & OURS == expected | {"eval_truncated_rate"}


def test_rates_count_the_rows_they_apply_to(tmp_path):
    too_long = Grammar.regex("(a1){40}")
    grammars = [YES_NO, too_long, too_long, None]
    found = add(make_trainer(tmp_path), [*PROMPTS, "Work"], grammar=grammars).evaluate()
    assert [row["valid"] for row in saved(tmp_path)] == [True, False, False, None]
    assert (found["eval_valid_rate"], found["eval_truncated_rate"]) == (1 / 3, 3 / 4)


def test_an_answer_closed_at_the_limit_is_valid_and_truncated(tmp_path):
    letter = Prefer(small_tokenizer().convert_tokens_to_ids("a"))
    options = {"grammar": {"type": "string"}, "close_at_limit": True, "logits_processor": [letter]}
    found = add(make_trainer(tmp_path), max_new_tokens=12, **options).evaluate()
    assert (found["eval_valid_rate"], found["eval_truncated_rate"]) == (1, 1)


def test_reasoning_tokens_are_the_mean_before_the_answer(tmp_path):
    tokenizer = small_tokenizer(added=("<think>", "</think>"))
    letter, closer = tokenizer.convert_tokens_to_ids(["a", "</think>"])
    spy, options = Spy(), {"reasoning": "qwen3", "thinking_budget": 5, "logits_processor": [Prefer(letter)]}
    trainer = make_trainer(tmp_path, tokenizer=tokenizer)
    found = add(trainer, ["Why?<think>", "How?"], None, spy, max_new_tokens=16, **options).evaluate()
    ids = spy.completions[0].token_ids
    before = ids.index(letter, ids.index(closer))
    assert before > 5
    assert found["eval_reasoning_tokens"] == before / 2


@pytest.mark.parametrize(("temperature", "rate"), [(1.0, 1.0), (0.001, 0.0)])
def test_watermark_rate_is_detected_and_not_assumed(tmp_path, temperature, rate):
    trainer = add(make_trainer(tmp_path), watermark=GumbelWatermark(KEY), temperature=temperature, max_new_tokens=40)
    assert trainer.evaluate()["eval_watermark_rate"] == rate


def test_completions_are_those_of_the_current_weights(tmp_path):
    spy = Spy()
    trainer = add(make_trainer(tmp_path, learning_rate=0.1), PROMPTS, None, spy)
    trainer.train()
    tokenizer = small_tokenizer()
    for prompt, completion in zip(PROMPTS, spy.completions, strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = trainer.model.eval().generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
        assert completion.token_ids == expected.tolist()
    assert [row["content"] for row in saved(tmp_path, "eval-step-2")] != [c.content for c in spy.completions]
    assert spy.references is None


def test_sampling_follows_the_trainers_seed(tmp_path):
    def sample(seed, noise):
        spy = Spy()
        trainer = add(make_trainer(tmp_path, seed=seed), ["You"] * 2, None, spy, do_sample=True, batch_size=1)
        torch.manual_seed(noise)
        trainer.evaluate()
        return spy.completions

    first = sample(1, noise=0)
    assert first == sample(1, noise=5) != sample(7, noise=0)
    assert first[0] != first[1]


def test_model_init_is_followed(tmp_path):
    tokenizer, spy = small_tokenizer(), Spy()
    trainer = Trainer(
        model_init=lambda: tiny_model(tokenizer),
        args=TrainingArguments(str(tmp_path), **SETTINGS | {"learning_rate": 0.1}),
        train_dataset=rows(),
        eval_dataset=rows(2),
    )
    add(trainer, PROMPTS, None, spy, tokenizer=tokenizer).train()
    assert spy.completions == hf_ext.generate(trainer.model, tokenizer, PROMPTS, max_new_tokens=6)


def test_an_encoder_decoder(tmp_path):
    tokenizer, spy = small_tokenizer(), Spy()
    config = {"vocab_size": len(tokenizer), "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**config, decoder_start_token_id=0))
    assert add(make_trainer(tmp_path, model), PROMPTS, None, spy, grammar=YES_NO).evaluate()["eval_valid_rate"] == 1
    assert {completion.content for completion in spy.completions} <= {"yes", "no"}


# Where it arrives


class Listener(TrainerCallback):
    """Stands where the reporting integrations do: ahead of ours, reading `on_log`."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))


def test_metrics_join_each_evaluations_one_log_entry(tmp_path):
    listener = Listener()
    trainer = add(make_trainer(tmp_path, callbacks=[listener]), PROMPTS, None, Spy(), grammar=YES_NO)
    trainer.train()
    for logs in (trainer.state.log_history, listener.logs):
        evaluations = [entry for entry in logs if any(key.startswith("eval_") for key in entry)]
        assert [(e["eval_count"], e["eval_valid_rate"], "eval_loss" in e) for e in evaluations] == [(3, 1, True)] * 2


def test_our_metric_picks_the_checkpoint_and_stops_early(tmp_path):
    """The answer is valid only at the second evaluation."""
    tokenizer = small_tokenizer()
    letter, last = tokenizer.convert_tokens_to_ids(["a", "b"])

    def steer(input_ids, scores):
        return Prefer(last if trainer.state.global_step == 2 else letter)(input_ids, scores)

    best = {"metric_for_best_model": "valid_rate", "load_best_model_at_end": True, "save_strategy": "steps"}
    trainer = make_trainer(
        tmp_path, callbacks=[EarlyStoppingCallback(2)], max_steps=9, eval_steps=1, save_steps=1, **best
    )
    add(trainer, grammar=Grammar.regex("a*b"), logits_processor=[steer]).train()
    assert [e["eval_valid_rate"] for e in trainer.state.log_history if "eval_loss" in e] == [0, 1, 0, 0]
    assert Path(trainer.state.best_model_checkpoint).name == "checkpoint-2"


def test_prefixes_several_datasets_and_predict(tmp_path):
    trainer = add(make_trainer(tmp_path, eval_dataset={"a": rows(2), "b": rows(3)}), PROMPTS, None, Spy())
    assert [key for key in trainer.evaluate() if key.endswith("count")] == ["eval_count"]
    assert sum("eval_count" in entry for entry in trainer.state.log_history) == 1
    assert trainer.evaluate(rows(2), metric_key_prefix="val/x")["val/x_count"] == 3
    assert trainer.evaluate(rows(2), None, "test")["test_count"] == 3
    assert "test_count" not in trainer.predict(rows(2)).metrics
    names = {path.name for path in (tmp_path / "_generations").iterdir()}
    assert names == {"eval-step-0.jsonl", "val_x-step-0.jsonl", "test-step-0.jsonl"}


def test_several_callbacks_need_names_and_can_be_removed(tmp_path):
    trainer = add(add(make_trainer(tmp_path)), name="json", grammar=YES_NO)
    with pytest.raises(ValueError, match="another name="):
        add(trainer)
    assert {"eval_truncated_rate", "eval_json_truncated_rate", "eval_json_valid_rate"} <= trainer.evaluate().keys()
    trainer.remove_callback(GenerationEvalCallback)
    assert "eval_truncated_rate" not in trainer.evaluate()
    assert "eval_truncated_rate" in add(trainer).evaluate()


def test_user_metrics_become_plain_floats(tmp_path):
    values = {"a": np.float32(0.5), "eval_b": torch.tensor(2), "c": True}
    found = add(make_trainer(tmp_path), PROMPTS, None, lambda *_: values).evaluate()
    assert json.dumps([found["eval_a"], found["eval_b"], found["eval_c"]]) == "[0.5, 2.0, 1.0]"


@pytest.mark.parametrize(
    ("result", "message"),
    [(0.5, "return a dict"), ({"a": [1]}, "one number for 'a'"), ({"loss": 1}, "already has a metric eval_loss")],
)
def test_bad_user_metrics(tmp_path, result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        add(make_trainer(tmp_path), PROMPTS, None, lambda *_: result).evaluate()


# Prompts and references

QUESTION = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("prompts", "shown"),
    [
        ([{"prompt": "Why?", "completion": "Because"}], "Why?"),
        (Dataset.from_list([{"prompt": chat("Why?"), "completion": reply("Because")}]), QUESTION),
        (Dataset.from_list([{"messages": chat("Why?") + reply("Because")}]), QUESTION),
        (Dataset.from_list([{"messages": chat("Why?") + reply("Because")}])["messages"], QUESTION),
        (chat("Why?") + reply("Because"), QUESTION),
        ([{"prompt": chat("Why?") + reply("It"), "completion": "Because"}], QUESTION + "It"),
    ],
)
def test_the_model_sees_only_the_prompt(tmp_path, prompts, shown):
    seen, spy = [], Spy()

    def watch(input_ids, scores):
        seen.append(small_tokenizer().decode(input_ids[0]))
        return scores

    add(make_trainer(tmp_path), prompts, None, spy, logits_processor=[watch]).evaluate()
    assert (seen[0], spy.references) == (shown, ["Because"])


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_padded_labels_reach_the_metric_as_clean_strings(tmp_path, kind):
    tokenizer, spy, answers = small_tokenizer(), Spy(), ["yes , it is", "終", ""]
    labels = [[-100, *tokenizer.encode(answer), tokenizer.eos_token_id] for answer in answers]
    labels = [row + [-100] * (16 - len(row)) for row in labels]
    add(make_trainer(tmp_path), PROMPTS, kind(labels), spy).evaluate()
    assert spy.references == answers


@pytest.mark.parametrize("references", [[[3, 1], [2], []], [{"a": 1}, None, 2.5], ["a", "b", "c"]])
def test_other_references_are_untouched_and_follow_their_copies(tmp_path, references):
    spy = Spy()
    add(make_trainer(tmp_path), iter(PROMPTS), references, spy, do_sample=True, num_return_sequences=2).evaluate()
    assert spy.references == [references[row // 2] for row in range(6)]
    assert [(row["index"], row["copy"]) for row in saved(tmp_path)] == [divmod(row, 2) for row in range(6)]


def test_a_column_of_options_is_not_dropped_silently(tmp_path):
    rows = [{"prompt": chat(), "tools": tools} for tools in ([{"name": "f"}], '[{"name": "g"}]')]
    options = {"tool_format": "hermes", "tool_choice": "required", "parallel_tool_calls": False, "max_new_tokens": 80}
    add(make_trainer(tmp_path), rows, **options).evaluate()
    assert [(row["prompt"], row["tool_calls"][0]["name"]) for row in saved(tmp_path)] == [(chat(), "f"), (chat(), "g")]


def test_a_late_rows_bad_option_raises_when_the_callback_is_built(tmp_path):
    rows = [{"prompt": chat()}, {"prompt": chat(), "tools": [{"name": "two words"}]}]
    with pytest.raises(ValueError, match=r"Prompt 1: .*one word"):
        add(make_trainer(tmp_path), rows, batch_size=1)


# Training is not affected


def meddle(trainer, fail=False):
    def compute_metrics(completions, references):
        random.random(), np.random.rand(), torch.rand(1)
        tokenizer = trainer.processing_class
        tokenizer.padding_side, tokenizer.pad_token = "right", tokenizer.eos_token
        tokenizer("a", padding="max_length", truncation=True, max_length=3)
        trainer.model.train(not trainer.model.training)
        trainer.model.config.use_cache = not trainer.model.config.use_cache
        if fail:
            raise KeyError("the metric failed")
        return {}

    return compute_metrics


def state_of(trainer):
    tokenizer, model = trainer.processing_class, trainer.model
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]),
        "torch": torch.get_rng_state().tolist(),
        "modes": [module.training for module in model.modules()],
        "configs": (model.config.to_dict(), model.generation_config.to_dict()),
        "tokenizer": (tokenizer.padding_side, tokenizer.pad_token, tokenizer.backend_tokenizer.to_str()),
    }


def lora():
    return LoraConfig(r=2, lora_dropout=0.2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def build(kind, folder):
    torch.manual_seed(0)
    tokenizer = copy.deepcopy(small_tokenizer())
    model = tiny_model(tokenizer, attention_dropout=0.3)
    if kind.startswith("sft"):
        data = Dataset.from_list([{"prompt": chat(prompt), "completion": reply("yes")} for prompt in PROMPTS * 2])
        config = SFTConfig(str(folder), **SETTINGS, bf16=False, gradient_checkpointing=True)
        adapter = lora() if kind == "sft lora" else None
        return SFTTrainer(
            model, config, train_dataset=data, eval_dataset=data, processing_class=tokenizer, peft_config=adapter
        )
    settings = {
        "checkpointing": {"gradient_checkpointing": True},
        "lora": {"gradient_checkpointing": True},
        "bf16 and noise": {"bf16": True, "neftune_noise_alpha": 5},
    }
    model = get_peft_model(model, lora()) if kind == "lora" else model
    return make_trainer(folder, model, tokenizer, **settings.get(kind, {}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "checkpointing", "lora", "bf16 and noise", "sft", "sft lora"])
def test_training_is_bit_identical(tmp_path, kind):
    def train(with_callback):
        trainer = build(kind, tmp_path)
        if with_callback:
            prompts = trainer.eval_dataset if kind.startswith("sft") else PROMPTS
            add(trainer, prompts, None, meddle(trainer), grammar=YES_NO, watermark=GumbelWatermark(KEY))
        trainer.train()
        return trainer.model.state_dict(), state_of(trainer), trainer.state.log_history

    (weights, state, history), (our_weights, our_state, our_history) = train(False), train(True)
    assert [entry["eval_valid_rate"] for entry in our_history if "eval_loss" in entry] == [1, 1]
    assert [entry.get("loss") for entry in history] == [entry.get("loss") for entry in our_history]
    assert all(torch.equal(weights[name], our_weights[name]) for name in weights)
    assert state == our_state


def test_an_adapter_takes_part_and_the_cache_is_used(tmp_path):
    trainer, spy, widths = build("lora", tmp_path), Spy(), []
    trainer.args.learning_rate, trainer.model.generation_config.use_cache = 0.3, False
    add(trainer, PROMPTS, None, spy).train()
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].numel()))
    trainer.evaluate()
    assert widths[-5:] == [len(PROMPTS)] * 5  # one new token a row
    assert spy.completions == hf_ext.generate(trainer.model, small_tokenizer(), PROMPTS, max_new_tokens=6)
    with trainer.model.disable_adapter():
        assert spy.completions != hf_ext.generate(trainer.model, small_tokenizer(), PROMPTS, max_new_tokens=6)


@pytest.mark.parametrize("where", ["metric", "generation"])
def test_an_exception_leaves_everything_as_it_was(tmp_path, where):
    def evaluate(with_callback):
        trainer = build("plain", tmp_path)
        trainer.processing_class("a", padding="max_length", truncation=True, max_length=9)
        if not with_callback:
            trainer.evaluate()
            return state_of(trainer)
        fail = meddle(trainer, fail=True)
        options = {"compute_metrics": fail} if where == "metric" else {"logits_processor": [lambda a, b: fail(a, b)]}
        with pytest.raises(KeyError, match="the metric failed"):
            add(trainer, do_sample=True, **options).evaluate()
        return state_of(trainer)

    assert evaluate(True) == evaluate(False)


def test_building_changes_nothing_and_does_not_run_the_model(tmp_path):
    trainer, calls = build("plain", tmp_path), []
    trainer.model.train().get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    before = state_of(trainer)
    add(trainer, watermark=GumbelWatermark(KEY))
    assert (state_of(trainer), calls) == (before, [])


# Samples


def test_the_sample_format(tmp_path):
    trainer = add(make_trainer(tmp_path), [chat("終\u2028")], [{"a": {"\ud83d"}}], grammar=Grammar.choice(["y"]))
    trainer.train()
    [row] = saved(tmp_path, "eval-step-4")
    assert row == {
        "version": 1,
        "step": 4,
        "index": 0,
        "copy": 0,
        "prompt": chat("終\u2028"),
        "reference": {"a": ["\ud83d"]},
        "content": "y",
        "reasoning": "",
        "tool_calls": [],
        "valid": True,
        "error": "",
        "finish_reason": "stop",
        "stop_string": "",
        "tokens": 2,
        "reasoning_tokens": 0,
        "watermark_p_value": None,
    }
    section = (Path(__file__).parents[2] / "docs" / "trainer.md").read_text().split("## Saved samples")[1]
    fields = re.findall(r"^\| (`.*?) \|", section.split("\n## ")[0], re.MULTILINE)
    assert re.findall(r"\w+", " ".join(fields)) == list(row)


def test_samples_are_never_overwritten_and_outlive_checkpoints(tmp_path):
    trainer = add(make_trainer(tmp_path, save_strategy="steps", save_steps=2, save_total_limit=1))
    trainer.train()
    trainer.evaluate()
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint-4", "_generations"}
    names = {path.name for path in (tmp_path / "_generations").iterdir()}
    assert names == {"eval-step-2.jsonl", "eval-step-4.jsonl", "eval-step-4.2.jsonl"}


def test_a_resumed_run_goes_on_reporting(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "restore_callback_states_from_checkpoint": True}
    add(make_trainer(tmp_path, **settings), do_sample=True).train()
    trainer = add(make_trainer(tmp_path, **settings), do_sample=True)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [entry["step"] for entry in trainer.state.log_history if "eval_truncated_rate" in entry] == [2, 4]
    assert saved(tmp_path, "eval-step-4.2") == saved(tmp_path, "eval-step-4")


@pytest.mark.parametrize("option", ["watermark", "watermarking_config"])
def test_the_key_reaches_no_file(tmp_path, option, capsys):
    trainer = add(make_trainer(tmp_path, save_strategy="steps", save_steps=2), **{option: GumbelWatermark(KEY)})
    trainer.train()
    trainer.save_model()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"training_args.bin", "trainer_state.json", "eval-step-2.jsonl"} <= {path.name for path in files}
    contents = [path.read_bytes() for path in files] + [text.encode() for text in capsys.readouterr()]
    for archive in map(zipfile.ZipFile, filter(zipfile.is_zipfile, files)):
        with archive:
            contents += map(archive.read, archive.namelist())
    spellings = [str(KEY).encode(), f"{KEY:x}".encode(), KEY.to_bytes(8, "little"), KEY.to_bytes(8, "big")]
    assert not any(spelling in content for spelling in spellings for content in contents)


# Mistakes are found when the callback is built


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_token": 5}, "max_new_token"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"fast": True, "num_beams": 2}, "beam search"),
        ({"watermark": GumbelWatermark(KEY), "do_sample": False}, "Greedy"),
        ({"watermark": GumbelWatermark(KEY), "num_beams": 2}, "num_beams=1"),
        ({"grammar": [YES_NO]}, "1 grammars for 3"),
        ({"grammar": {"type": "nothing"}}, "nothing"),
        ({"stop": ""}, "empty stop"),
        ({"reasoning": "unknown"}, "unknown"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["a " * 3000]}, "no room"),
        ({"prompts": [{"text": "Question and answer"}]}, "references="),
        ({"prompts": rows(2)}, "references="),
        ({"prompts": reply("yes")}, "only an assistant's answer"),
        ({"references": ["a"]}, "1 references for 3"),
        ({"references": {"a": 1}}, "must be a list"),
        ({"references": np.full((3, 2), 10**6)}, "token ids"),
        ({"compute_metrics": lambda prediction: {}}, "two arguments"),
        ({"compute_metrics": "bleu"}, "two arguments"),
        ({"name": "../a"}, "name must"),
        ({"tokenizer": "gpt2"}, "tokenizer="),
    ],
)
def test_bad_arguments_fail_at_once(tmp_path, options, message):
    trainer = make_trainer(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        add(trainer, **options)
    assert not trainer.evaluate().keys() & OURS


def test_the_best_metric_is_checked_at_once(tmp_path):
    with pytest.raises(ValueError, match="eval_valid_rate, which needs grammar="):
        add(make_trainer(tmp_path, metric_for_best_model="valid_rate"))
    assert add(make_trainer(tmp_path, metric_for_best_model="eval_truncated_rate")).args.greater_is_better is False


def test_the_wrong_trainer(tmp_path):
    trainer = make_trainer(tmp_path)
    with pytest.raises(TypeError, match="Expected a Trainer"):
        GenerationEvalCallback(trainer.model, PROMPTS)
    with pytest.raises(TypeError, match="cannot generate"):
        add(make_trainer(tmp_path, trainer.model.model))
    with pytest.raises(ValueError, match="another trainer"):
        make_trainer(tmp_path, callbacks=[GenerationEvalCallback(trainer, PROMPTS)]).train()


@pytest.mark.slow
def test_importing_the_package_loads_no_training_code():
    code = "import sys, hf_ext; hf_ext.generate; print(*sys.modules, *dir(hf_ext))"
    names = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())
    assert "GenerationEvalCallback" in names
    assert not names & {"hf_ext.trainer", "transformers.trainer", "transformers.trainer_callback", "peft"}
