"""A tiny training run, shared by the tests of the callback and of rollouts, and the script that they launch."""

import json
import warnings
from pathlib import Path

import torch
from datasets import Dataset
from support import small_tokenizer, tiny_model
from transformers import Trainer, TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from hf_ext import GenerationEvalCallback, Grammar

PROMPTS = ["The License", "You may", "Subject to the terms of"]
# On two processes, one gets two batches and the other one, and no two are equally long.
UNEVEN = {"grammar": [Grammar.regex(pattern) for pattern in ("[0-9]{2}", ".{200}", "[xyz]")], "batch_size": 1}
SETTINGS = {
    "max_steps": 4,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_strategy": "no",
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "disable_tqdm": True,
    "report_to": [],
    "use_cpu": True,
}


def rows(count=8):
    ids = torch.randint(600, (count, 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


def make_trainer(folder, model=None, tokenizer=None, callbacks=None, eval_dataset=None, **settings):
    """Its model has dropout, so any change to the random state or the mode changes the weights."""
    tokenizer = tokenizer or small_tokenizer()
    return Trainer(
        model or tiny_model(tokenizer, attention_dropout=0.3),
        TrainingArguments(str(folder), **SETTINGS | settings),
        train_dataset=rows(),
        eval_dataset=eval_dataset or rows(2),
        processing_class=tokenizer,
        callbacks=callbacks,
    )


class Rewards:
    """A reward function that likes the digit 7, and keeps what each call was given."""

    __name__ = "sevens"

    def __init__(self):
        self.calls = []

    def __call__(self, completion_ids, **given):
        self.calls.append(given | {"ids": completion_ids})
        return [float(small_tokenizer().decode(ids).count("7")) for ids in completion_ids]


def make_grpo(folder, rollout, model=None, tokenizer=None, prompts=PROMPTS, extras=(), **settings):
    """Each step has two groups of four. `trainer.reward_funcs[0]` is a `Rewards`."""
    tokenizer = tokenizer or small_tokenizer()
    own = {"max_steps": 2, "eval_strategy": "no", "per_device_train_batch_size": 8, "num_generations": 4}
    own |= {"max_completion_length": 8, "bf16": False, "gradient_checkpointing": False, "pad_to_multiple_of": None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are using '.*', which is an experimental")
        return GRPOTrainer(
            model or tiny_model(tokenizer),
            Rewards(),
            GRPOConfig(str(folder), **SETTINGS | own | settings),
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            rollout_func=rollout,
            **dict(extras),
        )


def add(trainer, prompts=PROMPTS, *args, **options):
    trainer.add_callback(GenerationEvalCallback(trainer, prompts, *args, **{"max_new_tokens": 6} | options))
    return trainer


def saved(folder, name="eval-step-0"):
    with (Path(folder) / "_generations" / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


class Spy:
    """A metric function that keeps what it was given."""

    def __call__(self, completions, references):
        self.completions, self.references = completions, references
        return {"count": len(completions)}
