"""The texts that benchmarks/detection.py measures on. Whatever a model computes is cached on disk."""

import encodings.cp1252
import functools
import hashlib
import heapq
import inspect
import mimetypes
import pickle
import shutil
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics as python_manual
from types import SimpleNamespace
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    SynthIDTextWatermarkingConfig,
    SynthIDTextWatermarkLogitsProcessor,
)

from hf_ext import GrammarLogitsProcessor, GumbelWatermark

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50}
KEYS = (101, 202, 303, 404)

TOPICS = ("volcanoes", "the printing press", "sleep", "inflation", "honeybees", "chess", "vaccines", "bridges")
REQUESTS = ("Explain {} to a beginner.", "Write a short story about {}.", "Why should anyone care about {}?",
            "Write an email to a friend about {}.")  # fmt: skip
OPENINGS = ("A new report on {} says", "My grandfather knew a lot about {}, and", "The history of {} begins",
            "Most people misunderstand {} because")  # fmt: skip


@functools.cache
def load_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@functools.cache
def load_tokenizer(name: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


class _SparseSynthID(SynthIDTextWatermarkLogitsProcessor):
    """transformers' processor, hashing only the tokens that top-k left. The rest cannot be sampled anyway."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        values, self.kept = scores.topk(SAMPLING["top_k"])
        return torch.full_like(scores, -torch.inf).scatter_(1, self.kept, super().__call__(input_ids, values))

    def _compute_keys(self, contexts: torch.Tensor, indices: torch.Tensor) -> Any:
        return super()._compute_keys(contexts, self.kept)


class _SynthIDConfig(SynthIDTextWatermarkingConfig):
    def construct_processor(self, vocab_size: int, device: Any) -> _SparseSynthID:
        return _SparseSynthID(**self.to_dict(), device=device)


def synthid_config(key: int) -> SynthIDTextWatermarkingConfig:
    """Thirty layers, and the same context of four tokens as ours."""
    return _SynthIDConfig(ngram_len=5, keys=list(range(key, key + 30)))


class Corpus:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder

    def cached(self, inputs: object, compute: Callable[[], Any]) -> Any:
        path = self.folder / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
        if not path.exists():
            draft = path.with_suffix(".part")  # an interrupted run must not leave half a file
            draft.write_bytes(pickle.dumps(compute()))
            draft.replace(path)
        return pickle.loads(path.read_bytes())

    def marked(
        self, name: str, algorithm: str, length: int, keys: Sequence[int] = KEYS, topics: Sequence[str] = TOPICS
    ) -> list[tuple[int, list[int]]]:
        """A (key, ids) pair for each key and prompt. EOS is suppressed, so all have `length` tokens."""
        tokenizer = load_tokenizer(name)
        forms = REQUESTS if tokenizer.chat_template else OPENINGS
        prompts = [form.format(topic) for topic in topics for form in forms]
        texts = []
        for key in keys:
            mark = synthid_config(key) if algorithm == "synthid" else GumbelWatermark(key, algorithm)
            write = functools.partial(_write, name, prompts, key, mark, min_new_tokens=length, max_new_tokens=length)
            texts += [(key, ids) for ids in self.cached((name, algorithm, length, key, prompts, SAMPLING), write)]
        return texts

    def json(self, schema: dict[str, Any], keys: Sequence[int] = KEYS[:1]) -> list[tuple[int, list[int]]]:
        """Marked output of at most 100 tokens under a grammar, without EOS."""
        tokenizer = load_tokenizer(SMOL)
        prompts = [f"{form.format(topic)} Answer in JSON." for topic in TOPICS for form in REQUESTS]
        texts = []
        for key in keys:
            options = {"logits_processor": [GrammarLogitsProcessor(tokenizer, schema)], "max_new_tokens": 100}
            write = functools.partial(_write, SMOL, prompts, key, GumbelWatermark(key), **options)
            rows = self.cached((schema, key, prompts, SAMPLING), write)
            texts += [(key, [token for token in row if token != tokenizer.eos_token_id]) for row in rows]
        return texts


class CachedJudge(torch.nn.Module):
    """A model that remembers the logits a detector looks at: the 33 highest and the next token's.

    A causal model gives a prefix the same logits as the whole, so ask for the longest text first.
    """

    device = torch.device("cpu")

    def __init__(self, name: str, corpus: Corpus) -> None:
        super().__init__()
        self.name, self.corpus, self.config = name, corpus, load_model(name).config
        self.seen: dict[tuple[int, ...], list[tuple[list[int], torch.Tensor, torch.Tensor]]] = {}

    def can_generate(self) -> bool:
        return True

    def forward(self, input_ids: torch.Tensor, **options: Any) -> SimpleNamespace:
        ids = input_ids[0].tolist()
        alike = self.seen.setdefault(tuple(ids[:12]), [])
        entry = next((entry for entry in alike if entry[0][: len(ids)] == ids), None)
        if entry is None:
            entry = ids, *self.corpus.cached((self.name, ids), lambda: self._run(input_ids, options))
            alike.append(entry)
        logits = torch.full((len(ids), self.config.vocab_size), -torch.inf)
        return SimpleNamespace(logits=logits.scatter_(1, entry[1][: len(ids)], entry[2][: len(ids)])[None])

    def _run(self, input_ids: torch.Tensor, options: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        logits = load_model(self.name)(input_ids=input_ids, **options).logits[0]
        tokens = torch.cat([logits.topk(33).indices, input_ids.roll(-1).T], dim=1)
        return tokens, logits.gather(1, tokens)


def human_texts() -> dict[str, list[str]]:
    """Four texts of each kind, from the manual and the library of the running Python."""
    chapters = ("execmodel", "types", "specialnames", "compound")
    table = inspect.getsource(encodings.cp1252).partition("decoding_table = (")[2]
    types = [f"- {suffix}: {kind}\n" for suffix, kind in mimetypes.MimeTypes().types_map[True].items()]
    names = [f"{number}. {name}\n" for number, name in enumerate(dir(inspect), 1)]
    return {
        "prose": [" ".join(python_manual[chapter].split()) for chapter in chapters],
        "code": [inspect.getsource(code) for code in (heapq.nsmallest, textwrap.dedent, shutil.move, heapq.merge)],
        "lists": ["".join(lines) for lines in (types[60:], names[100:], types, names)],
        "repetitive": ["ha " * 500, "All work and no play. " * 100, table[8000:], table],
    }


def _write(name: str, prompts: list[str], seed: int, mark: Any, **options: Any) -> list[list[int]]:
    tokenizer = load_tokenizer(name)
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    torch.manual_seed(seed)
    out = load_model(name).generate(
        **inputs, **SAMPLING, **options, watermarking_config=mark, pad_token_id=tokenizer.pad_token_id
    )
    return out[:, inputs.input_ids.shape[1] :].tolist()
