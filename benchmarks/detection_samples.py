"""The marked and unmarked texts of benchmarks/detection_handling.py. The model writes them in float32."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from detection_texts import (
    OPEN_ENDED,
    SAMPLING,
    SMOL,
    Corpus,
    chat,
    load_tokenizer,
    record,
    synthid_config,
)
from transformers import AutoModelForCausalLM

from hf_ext import GrammarLogitsProcessor, GumbelWatermark, generate

Marked = list[tuple[int, str]]  # each text with its key

_STRING = {"type": "string"}
_SUBJECTS = ("saving money", "learning a language", "sleeping better", "growing tomatoes", "a job interview",
             "running a marathon", "writing clean code", "travelling alone")  # fmt: skip
_LISTS = ("Give me five tips for {}. Use Markdown, with a bold title for each.",
          "Write a short guide to {} in Markdown, with headings and bullet points.",
          "List the common mistakes in {}, each with a name in **bold** and an explanation.",
          "What are the steps of {}? Format the answer in Markdown.")  # fmt: skip
_DISHES = ("crème brûlée", "jalapeño soup", "smørrebrød", "pão de queijo", "pho", "käsespätzle", "paella", "dal")
_ASKS = ("Describe {}.", "Review a café that serves {}.", "Write a menu entry for {}.", "Tell a child about {}.")


@dataclass(frozen=True)
class Task:
    prompts: Sequence[str]
    tokens: int  # at most
    schema: dict[str, Any] | None = None
    fewest_tokens: int = 0


TASKS = {
    "Prose": Task(OPEN_ENDED, 100, fewest_tokens=100),
    "Markdown": Task([form.format(subject) for subject in _SUBJECTS for form in _LISTS], 160),
    "JSON": Task(
        [f"{form.format(dish)} Answer in JSON." for dish in _DISHES for form in _ASKS],
        140,
        record(name=_STRING, summary=_STRING, tags={"type": "array", "items": _STRING, "maxItems": 4}, advice=_STRING),
    ),
}
PERSON = record(
    name={"type": "string", "maxLength": 30},
    age={"type": "integer", "minimum": 18, "maximum": 99},
    occupation={"type": "string", "maxLength": 30},
    subscription={"enum": ["free", "monthly", "yearly"]},
    is_active={"type": "boolean"},
)


@functools.cache
def writer() -> Any:
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def _written(corpus: Corpus, task: Task, seed: int, mark: GumbelWatermark | None) -> list[str]:
    def write() -> list[str]:
        options = SAMPLING | {"max_new_tokens": task.tokens, "min_new_tokens": task.fewest_tokens}
        options |= {"grammar": task.schema, "close_at_limit": task.schema is not None, "batch_size": 64}
        chats = list(map(chat, task.prompts))
        found = generate(writer(), load_tokenizer(SMOL), chats, watermark=mark, seed=seed, progress=False, **options)
        return [completion.content for completion in found]

    return corpus.cached(("float32", task, seed, mark and mark.variety), write)


def marked(corpus: Corpus, task: Task, keys: Sequence[int], variety: bool = True) -> Marked:
    return [(key, text) for key in keys for text in _written(corpus, task, key, GumbelWatermark(key, variety=variety))]


def marked_by_synthid(corpus: Corpus, task: Task, key: int) -> Marked:
    def write() -> list[str]:
        tokenizer = load_tokenizer(SMOL)
        chats = list(map(chat, task.prompts))
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        options = SAMPLING | {"max_new_tokens": task.tokens, "min_new_tokens": task.fewest_tokens}
        if task.schema is not None:
            options["logits_processor"] = [GrammarLogitsProcessor(tokenizer, task.schema, close_at_limit=True)]
        torch.manual_seed(key)
        output = writer().generate(**inputs, **options, watermarking_config=synthid_config(key))
        return tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return [(key, text) for text in corpus.cached(("float32", "synthid", task, key), write)]


def people(corpus: Corpus) -> list[str]:
    """500 unmarked records of one schema."""
    countries = ("Japan", "Brazil", "Egypt", "Canada", "Norway", "Kenya", "India", "Spain", "Peru", "Poland")
    prompts = itertools.cycle(f"Invent a customer from {country}. Answer in JSON." for country in countries)
    return _written(corpus, Task(list(itertools.islice(prompts, 500)), 64, PERSON), 1, None)
