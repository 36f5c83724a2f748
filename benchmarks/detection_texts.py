"""The texts that the detection benchmarks measure on. Whatever a model computes is cached on disk."""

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

from hf_ext import GumbelWatermark, generate

Texts = list[tuple[int, Any]]  # each with its key

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 50}
KEYS = (101, 202, 303, 404)

TOPICS = ("volcanoes", "the printing press", "sleep", "inflation", "honeybees", "chess", "vaccines", "bridges")
REQUESTS = ("Explain {} to a beginner.", "Write a short story about {}.", "Why should anyone care about {}?",
            "Write an email to a friend about {}.")  # fmt: skip
OPENINGS = ("A new report on {} says", "My grandfather knew a lot about {}, and", "The history of {} begins",
            "Most people misunderstand {} because")  # fmt: skip
OPEN_ENDED = tuple(form.format(topic) for topic in TOPICS for form in REQUESTS)
_COUNTRIES = ("Japan", "Brazil", "Egypt", "Canada", "Norway", "Kenya", "India", "Spain")
_TERMS = ("photosynthesis", "gravity", "a noun", "an atom", "a triangle", "evaporation", "a virus", "the equator")
_BOOKS = ("Hamlet", "Emma", "Dracula", "Ulysses", "Moby-Dick", "The Odyssey", "Frankenstein", "Oliver Twist")
_EVENTS = ("the First World War", "the French Revolution", "the Moon landing", "the Renaissance", "the Cold War",
           "the Black Death", "the Gold Rush", "the Great Depression")  # fmt: skip
FACTUAL = (
    *(f"What is the capital of {country}?" for country in _COUNTRIES),
    *(f"What is {term}?" for term in _TERMS),
    *(f"Who wrote {book}?" for book in _BOOKS),
    *(f"When was {event}?" for event in _EVENTS),
)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def cut(texts: Texts, length: int) -> Texts:
    return [(key, ids[:length]) for key, ids in texts]


def chat(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def record(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


@functools.cache
def load_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype="auto")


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
        self,
        length: int = 100,
        keys: Sequence[int] = KEYS,
        prompts: Sequence[str] = OPEN_ENDED,
        *,
        name: str = SMOL,
        algorithm: str = "gumbel",
        variety: bool = False,
        temperature: float = 0.7,
    ) -> Texts:
        """A text for each key and prompt. EOS is suppressed, so all have `length` tokens."""
        options = {"temperature": temperature, "min_new_tokens": length, "max_new_tokens": length}
        marks = ((key, GumbelWatermark(key, algorithm, variety=variety)) for key in keys)
        return [(key, ids) for key, mark in marks for ids in self.written(prompts, key, mark, name, **options)]

    def written(
        self, prompts: Sequence[str], seed: int, mark: GumbelWatermark | None, name: str = SMOL, **options: Any
    ) -> list[list[int]]:
        """The outputs of one call, without EOS. A watermark's repr hides its key, so let `seed` tell keys apart."""
        tokenizer, options = load_tokenizer(name), SAMPLING | options

        def write() -> list[list[int]]:
            given = [chat(prompt) if tokenizer.chat_template else prompt for prompt in prompts]
            found = generate(load_model(name), tokenizer, given, watermark=mark, seed=seed, batch_size=32, **options)
            return [[token for token in each.token_ids if token != tokenizer.eos_token_id] for each in found]

        return self.cached((name, prompts, seed, mark, options), write)

    def json(self, schema: dict[str, Any]) -> Texts:
        """Marked output of at most 100 tokens under a grammar."""
        prompts, key = [f"{prompt} Answer in JSON." for prompt in OPEN_ENDED], KEYS[0]
        rows = self.written(prompts, key, GumbelWatermark(key, variety=False), grammar=schema, max_new_tokens=100)
        return [(key, ids) for ids in rows]

    def synthid(self, keys: Sequence[int]) -> Texts:
        """As `marked`, with transformers' watermark."""

        def write(key: int) -> list[list[int]]:
            inputs = load_tokenizer(SMOL).apply_chat_template(
                list(map(chat, OPEN_ENDED)), add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            torch.manual_seed(key)
            options = {"min_new_tokens": 100, "max_new_tokens": 100, "watermarking_config": synthid_config(key)}
            return load_model(SMOL).generate(**inputs, **SAMPLING, **options)[:, -100:].tolist()

        return [(key, ids) for key in keys for ids in self.cached(("synthid", key), functools.partial(write, key))]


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
        logits = load_model(self.name)(input_ids=input_ids, **options).logits[0].float()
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
