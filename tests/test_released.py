"""What release fc736d7 generated and stored. The files in data/released were written by it: never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import command, read_records
from support import DATA, chat, run, tiny_model

from hf_ext import Grammar, GrammarLogitsProcessor, GumbelWatermark, fast_decode, generate

RELEASED = DATA / "released"
PROMPTS = ["Once upon a time", chat("Describe Porto in JSON."), "<think>"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 30}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
# That release marked a single sample from its fifth token on.
MARKED = {"watermark": GumbelWatermark(42, variety=False), "temperature": 0.9, "top_p": 0.95}
CASES = {
    "greedy": {},
    "greedy with a penalty": {"repetition_penalty": 1.5, "min_new_tokens": 8},
    "greedy under grammars": {"grammar": [Grammar.regex("[a-z ]{9}!"), SCHEMA, None]},
    "closed at the limit": {"grammar": {"type": "array", "items": SCHEMA, "minItems": 1}, "close_at_limit": True},
    "watermarked": MARKED,
    "watermarked in batches": MARKED | {"batch_size": 2, "stop": " the"},
    "two keys": {"watermark": GumbelWatermark(42, "dual_key_gumbel", alpha=0.4, variety=False), "top_k": 0},
    "every control": MARKED | {"grammar": SCHEMA, "reasoning": "think", "thinking_budget": 4, "stop": "false"},
}


@pytest.fixture(scope="module")
def fixed_model(tokenizer):
    """Weights that do not depend on how a release of transformers initialises them."""
    model, rng = tiny_model(tokenizer), np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(rng.normal(weight.dim() == 1, 0.4, weight.shape), dtype=torch.float32)
    return model


def tokens_of(model, tokenizer, case, fast="auto"):
    torch.manual_seed(7)
    return [c.token_ids for c in generate(model, tokenizer, PROMPTS, max_new_tokens=24, fast=fast, **CASES[case])]


def plug_in_tokens(model, tokenizer, loop=None):
    torch.manual_seed(7)
    options = {"do_sample": True, "watermarking_config": MARKED["watermark"], "custom_generate": loop}
    return run(model, tokenizer, ["a", "b c d"], processors=[GrammarLogitsProcessor(tokenizer, SCHEMA)], **options)


def released(name):
    return json.loads((RELEASED / "tokens.json").read_bytes())[name]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_tokens(fixed_model, tokenizer, case, fast):
    assert tokens_of(fixed_model, tokenizer, case, fast) == released(case)


@pytest.mark.parametrize("loop", [None, fast_decode])
def test_tokens_of_plug_ins(fixed_model, tokenizer, loop):
    assert plug_in_tokens(fixed_model, tokenizer, loop) == released("plug-ins")


@pytest.mark.parametrize("case", ["greedy under grammars", "watermarked"])
def test_tokens_of_a_real_model(real_model, tokenizer, case):
    assert tokens_of(real_model, tokenizer, case) == released(f"SmolLM2, {case}")


def test_marked_text_stays_detectable(tokenizer):
    for ids in released("watermarked"):
        assert GumbelWatermark(42).detect(ids, tokenizer).is_watermarked
    assert (
        GumbelWatermark(42)
        .detect("\n\n".join(tokenizer.batch_decode(released("watermarked"))), tokenizer)
        .is_watermarked
    )


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_half_finished_job_resumes(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "job"))
    Path("in.jsonl").rename(name)
    Path("key").write_text("42\n")
    kept = Path("out.jsonl").read_bytes().rpartition(b"\n")[0]
    flags = "--key-file", "key", "--regex", "[a-z ]{4}", "--seed", 5, "--max-new-tokens", 6, "--batch-size", 2
    assert command("generate", "--input", name, "--output", "out.jsonl", *flags).status == 0
    assert Path("out.jsonl").read_bytes().startswith(kept) and kept.count(b"\n") == 2
    assert [(record["id"], record["valid"]) for record in read_records()] == [(i, True) for i in range(5)]
