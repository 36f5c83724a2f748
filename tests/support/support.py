"""Tokenizers, tiny models and scripted logits shared by the tests."""

import contextlib
import functools
import inspect
import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    LlamaTokenizer,
    LogitsProcessor,
    PreTrainedTokenizerFast,
)

DATA = Path(__file__).parents[1] / "data"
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


class Prefer(LogitsProcessor):
    """Favours some tokens at every step, the first most."""

    def __init__(self, *tokens):
        self.tokens = tokens

    def __call__(self, input_ids, scores):
        scores = scores.clone()
        for rank, token in enumerate(self.tokens):
            scores[:, token] += 100 * (len(self.tokens) - rank)
        return scores


def run(model, tokenizer, prompts="Hello", *, processors=(), criteria=(), max_new_tokens=24, **options):
    """Call `model.generate` as a user would, and return each row's new ids."""
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(model.device)
    output = model.generate(
        **inputs,
        logits_processor=list(processors),
        stopping_criteria=list(criteria),
        max_new_tokens=max_new_tokens,
        **options,
    )
    return output[:, inputs.input_ids.shape[1] :].tolist()


def texts(tokenizer, rows):
    return tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def byte_tokens(tokenizer, text):
    """Spell a text in single bytes, with a byte-level BPE tokenizer."""
    [(letters, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return tokenizer.convert_tokens_to_ids(list(letters))


@functools.cache
def small_tokenizer(kind="bytes", special=(), added=()):
    """A real tokenizer of 600 tokens, trained on the licence: byte-level BPE, or SentencePiece with byte fallback."""
    corpus = [*(Path(__file__).parents[2] / "LICENSE").read_text().splitlines(True), '{"a": [1, 2]}\n\n' * 9]
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>")
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, special_tokens=first))
        trained = json.loads(backend.to_str())["model"]
        tokenizer = LlamaTokenizer(vocab=trained["vocab"], merges=[tuple(pair) for pair in trained["merges"]])
        tokenizer.pad_token = "<unk>"
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.padding_side = "left"
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return tokenizer


def chat(content="Hi"):
    return [{"role": "user", "content": content}]


@contextlib.contextmanager
def passes_of(model):
    """The shape of the token ids in each forward pass."""
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(tuple(ids[0].shape))):
        yield shapes


def tokens_fed(shapes):
    return sum(rows * size for rows, size in shapes)


def ids_of(completions):
    return [completion.token_ids for completion in completions]


def batching(**settings):
    """The option for a small continuous batching."""
    page = "page_size" if "page_size" in inspect.signature(ContinuousBatchingConfig).parameters else "block_size"
    config = ContinuousBatchingConfig(**{page: 8, "num_blocks": 128, "max_batch_tokens": 32} | settings)
    return {"continuous_batching_config": config}
