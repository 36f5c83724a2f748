"""A quick writer of marked text, and human text to set against it."""

import functools
from pathlib import Path

import torch
from support import small_tokenizer, tiny_model

from hf_ext import GumbelWatermark

ALGORITHMS = ["gumbel", "dual_key_gumbel"]
KEY = 20_250_131
PROSE = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())


@functools.cache
def writer(seed=0):
    """A tiny model that is as sure of itself as a trained one. Shared between tests: do not change it."""
    model = tiny_model(small_tokenizer(), seed=seed, initializer_range=0.02, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight *= 45
    return model


@functools.cache
def marked(algorithm="gumbel", rows=8, length=150):
    """Rows of ids that `writer` marked with `KEY`, from their fifth token on."""
    torch.manual_seed(1)
    prompts = torch.arange(300, 300 + rows)[:, None]
    output = writer().generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        temperature=0.7,
        max_new_tokens=length,
        suppress_tokens=small_tokenizer().all_special_ids,
        watermarking_config=GumbelWatermark(KEY, algorithm, variety=False),
    )
    return output[:, 1:].tolist()


def human_ids():
    return small_tokenizer().encode(PROSE)
