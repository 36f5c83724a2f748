"""Tokenizers, tiny models and scripted logits shared by the tests."""

import functools
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

DATA = Path(__file__).parent / "data"
SMOL2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL3 = "HuggingFaceTB/SmolLM3-3B"
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@functools.cache
def load_tokenizer(name):
    """Shared between tests: do not change it."""
    return AutoTokenizer.from_pretrained(name, padding_side="left")


def tiny_model(tokenizer, model_type="llama", seed=0, **overrides):
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "initializer_range": 0.4,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides)).eval()


class Script(LogitsProcessor):
    """Favours the next token of each row's script by position, and EOS after it."""

    def __init__(self, tokenizer, *scripts):
        self.scripts = [
            tokenizer.encode(script, add_special_tokens=False) if isinstance(script, str) else script
            for script in scripts
        ]
        self.eos = tokenizer.eos_token_id
        self.start = None

    def __call__(self, input_ids, scores):
        if self.start is None:
            self.start = input_ids.shape[1]
        position = input_ids.shape[1] - self.start
        scores = scores.clone()
        for row in range(len(scores)):
            script = self.scripts[row * len(self.scripts) // len(scores)]
            scores[row, script[position] if position < len(script) else self.eos] += 100
        return scores
