"""What release fc736d7 marked and stored. The files in data/released were written by it: never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import command, read_records
from support import DATA, chat, tiny_model

from hf_ext import GumbelWatermark, generate

RELEASED = DATA / "released"
PROMPTS = ["Once upon a time", chat("Describe Porto in JSON."), "<think>"]
# That release marked a single sample from its fifth token on.
CASES = {
    "watermarked": {"watermark": GumbelWatermark(42, variety=False), "temperature": 0.9, "top_p": 0.95},
    "two keys": {"watermark": GumbelWatermark(42, "dual_key_gumbel", alpha=0.4, variety=False), "top_k": 0},
}


@pytest.fixture(scope="module")
def fixed_model(tokenizer):
    """Weights that do not depend on how a release of transformers initialises them."""
    model, rng = tiny_model(tokenizer), np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.tensor(rng.normal(weight.dim() == 1, 0.4, weight.shape), dtype=torch.float32)
    return model


def released(name):
    return json.loads((RELEASED / "tokens.json").read_bytes())[name]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_key_marks_with_the_same_tokens(fixed_model, tokenizer, case, fast):
    torch.manual_seed(7)
    done = generate(fixed_model, tokenizer, PROMPTS, max_new_tokens=24, fast=fast, **CASES[case])
    assert [completion.token_ids for completion in done] == released(case)


def test_marked_text_stays_detectable(tokenizer):
    for case, options in CASES.items():
        assert all(options["watermark"].detect(ids, tokenizer).is_watermarked for ids in released(case))
    for case in ("watermarked", "SmolLM2, watermarked"):
        text = "\n\n".join(tokenizer.batch_decode(released(case)))
        assert GumbelWatermark(42).detect(text, tokenizer).is_watermarked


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
