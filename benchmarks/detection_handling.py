"""Measure detection on text as people pass it on, and false alarms key by key, for docs/detection.md.

    python benchmarks/detection_handling.py [SECTION...] [--cache FOLDER] [--documents FOLDER]

`--documents` has receipts.jsonl and articles.jsonl, with a "text" on each line. The first run takes about a quarter of
an hour on one core. Later runs reuse its texts.
"""

import argparse
import ast
import json
import math
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from detection import synthid_p_values
from detection_handlings import EDITS, OF_JSON, OF_TEXT, Handling
from detection_samples import TASKS, Marked, marked, marked_by_synthid, people
from detection_texts import KEYS, SMOL, Corpus, load_tokenizer, row

from hf_ext import GumbelWatermark
from hf_ext.watermark.hypotheses import Hypothesis, ways_to_test
from hf_ext.watermark.key_groups import KeyGroup
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import read
from hf_ext.watermark.standard import Standard

RATE, TEXTS = 0.01, 500
# The guesses and the odds were tuned on prose and Markdown under the first two keys, and on no JSON of this task.
WRITERS = {"Prose": KEYS[2:], "Markdown": KEYS[2:], "JSON": KEYS[:2]}


def ours(texts: Marked) -> np.ndarray:
    return np.array([GumbelWatermark(key).detect(text, load_tokenizer(SMOL)).p_value for key, text in texts])


def vllms(texts: Marked) -> np.ndarray:
    return np.array([GumbelWatermark(key).detect(load_tokenizer(SMOL).encode(text)).p_value for key, text in texts])


def synthids(texts: Marked) -> np.ndarray:
    # transformers' detector needs a whole n-gram, so a shorter text is padded.
    return synthid_p_values([(key, ([0] * 5 + ids)[-max(5, len(ids)) :]) for key, ids in _encoded(texts)])


def _encoded(texts: Marked) -> list[tuple[int, list[int]]]:
    return [(key, load_tokenizer(SMOL).encode(text)) for key, text in texts]


def _kept(test: Callable[[Marked], np.ndarray], found: Marked, handle: Handling) -> str:
    count = int((test([(key, handle(text)) for key, text in found]) <= RATE).sum())
    return f"{count} ({math.floor(100 * count / len(found))}%)"


def handling(corpus: Corpus) -> None:
    for kind, task in TASKS.items():
        gumbel = marked(corpus, task, WRITERS[kind])
        cases = (ours, gumbel), (vllms, gumbel), (synthids, marked_by_synthid(corpus, task, KEYS[0]))
        found = [[text for text, p in zip(texts, test(texts), strict=True) if p <= RATE] for test, texts in cases]
        row(kind, "Ours", "vLLM's score", "SynthID")
        row("Found untouched", *(f"{len(some)} of {len(texts)}" for some, (_, texts) in zip(found, cases, strict=True)))
        for name, handle in ((OF_JSON if task.schema else OF_TEXT) | EDITS).items():
            if task.schema and name in EDITS:
                name = f"{name}, keys included"
            row(name, *(_kept(test, some, handle) for (test, _), some in zip(cases, found, strict=True)))


def untouched(corpus: Corpus) -> None:
    row("Prose found at 1e-2 / 1e-4", "Ours", "vLLM's score")
    for variety in (False, True):
        texts = marked(corpus, TASKS["Prose"], WRITERS["Prose"], variety)
        counts = (" / ".join(str((test(texts) <= rate).sum()) for rate in (RATE, 1e-4)) for test in (ours, vllms))
        row(f"{len(texts)} texts, variety={variety}", *counts)


def flagged(texts: Sequence[str], keys: np.ndarray, as_vllm: bool) -> np.ndarray:
    """The share of the texts that each key flags. It is `detect`, with each text read once for all keys."""
    tokenizer, group = load_tokenizer(SMOL), KeyGroup([None] * len(keys), keys[:, None], (1.0,), 4)
    flags = np.zeros((len(texts), len(keys)), bool)
    for text, found in zip(texts, flags, strict=True):
        given = read(text, tokenizer, 4)
        ways = [Hypothesis(1.0, given)] if as_vllm else ways_to_test(text, given, tokenizer)
        for share, reading in ways:
            scorer = Standard(reading) if as_vllm else Race(reading, None)
            scores = scorer.scores(group).sum(1)
            for key in np.argsort(-scores):
                if scorer.log_p_value(group, scores[key]) > math.log(RATE * share):
                    break
                found[key] = True
    assert as_vllm or flags[:, 0].tolist() == (ours([(int(keys[0]), text) for text in texts]) <= RATE).tolist()
    return flags.mean(0)


def functions() -> list[str]:
    """Functions of 300 to 1,200 characters from the running Python's library."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        lines = (source := path.read_text(encoding="utf-8")).split("\n")
        nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
        texts = ("\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in nodes)
        found += [text for text in texts if 300 <= len(text) <= 1200]
    return found[:: len(found) // TEXTS][:TEXTS]


def _texts_in(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]


def unmarked(corpus: Corpus, documents: Path | None) -> dict[str, list[str]]:
    kinds = {"Short records of one schema": people(corpus), "Code": functions()}
    if documents is None:
        return kinds
    receipts, words = _texts_in(documents / "receipts.jsonl"), " ".join(_texts_in(documents / "articles.jsonl")).split()
    answers = [json.loads(line)["answer"] for line in (documents / "receipts.jsonl").read_bytes().splitlines()]
    quarters = ["\n".join(part) for text in receipts for part in np.array_split(text.split("\n"), 4)]
    size = len(words) // TEXTS
    return kinds | {
        "Receipts": receipts,
        "Quarters of receipts": quarters[:TEXTS],
        "The receipts' records": list(map(json.dumps, answers)),
        "Prose": [" ".join(words[first : first + size]) for first in range(0, TEXTS * size, size)],
    }


def false_alarms(corpus: Corpus, documents: Path | None) -> None:
    keys = np.random.default_rng(100).integers(2**64, size=100, dtype=np.uint64)
    row("Flagged at 1e-2, by 100 keys", "Texts", "Ours: mean", "Worst key", "vLLM's score: mean", "Worst key")
    for kind, texts in unmarked(corpus, documents).items():
        shares = (flagged(texts, keys, as_vllm) for as_vllm in (False, True))
        row(kind, len(texts), *(f"{figure:.2%}" for each in shares for figure in (each.mean(), each.max())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="handling, untouched or false_alarms")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "hf_ext" / "detection")
    parser.add_argument("--documents", type=Path)
    arguments = parser.parse_args()
    sections: dict[str, Callable[[Corpus], None]] = {"handling": handling, "untouched": untouched}
    sections["false_alarms"] = lambda corpus: false_alarms(corpus, arguments.documents)
    if unknown := set(arguments.sections) - sections.keys():
        parser.error(f"unknown section {unknown.pop()}")
    torch.set_num_threads(1)
    for name in arguments.sections or sections:
        print(f"\n{name}")
        sections[name](Corpus(arguments.cache))


if __name__ == "__main__":
    main()
