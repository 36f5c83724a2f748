"""The sections of benchmarks/detection.py on variety, temperatures, prompts and rings of keys."""

import bisect
import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from detection_texts import (
    FACTUAL,
    KEYS,
    LARGER,
    OPEN_ENDED,
    SMOL,
    CachedJudge,
    Corpus,
    Texts,
    chat,
    cut,
    human_texts,
    load_model,
    load_tokenizer,
    record,
    row,
)

from hf_ext import GumbelWatermark, KeyRing
from hf_ext.watermark.judge import rank_candidates
from hf_ext.watermark.key_groups import KeyGroup
from hf_ext.watermark.null_law import log_best_of
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import read
from hf_ext.watermark.standard import Standard
from hf_ext.watermark.variety import OPENING_NATS

RATE = 1e-4
SCHEMA = record(answer={"type": "string", "minLength": 200})
# The first were used to choose the length of the opening, and the second to report on it.
TUNING_QUESTIONS = ("Why is the sea salty?", "What does the heart do?")
QUESTIONS = ("What is photosynthesis?", "Why is the sky blue?", "What is the capital of Japan?")


def share(flags: Sequence[bool]) -> str:
    return f"{np.mean(flags):.1%} ({sum(flags)}/{len(flags)})"


def detected(texts: Texts, judge: Any, prompts: Sequence[str] = ()) -> list[bool]:
    tokenizer, chats = load_tokenizer(SMOL), itertools.cycle(list(map(chat, prompts)) or [None])
    return [
        GumbelWatermark(key).detect(ids, judge and tokenizer, model=judge, prompt=prompt).p_value <= RATE
        for (key, ids), prompt in zip(texts, chats, strict=False)
    ]


def ring_of(size: int) -> KeyRing:
    """The writers' keys, under their own numbers, among derived ones."""
    others = {f"other {number}": GumbelWatermark(1).derive(str(number)) for number in range(size - len(KEYS))}
    return KeyRing(others | {key: GumbelWatermark(key) for key in KEYS})


def sixteen(corpus: Corpus, question: str, key: int, schema: Any, nats: float | None, paired: bool) -> tuple[int, int]:
    """Distinct texts and 4-grams among 16 samples. `nats` is the opening's; 0 is no variety, and None no watermark.

    If `paired`, all get the same seed. An opening then has the unmarked sample's tokens, which takes chance out of the
    comparison.
    """
    mark = None if nats is None else GumbelWatermark(key, variety="auto" if nats else False)
    prompt = question if schema is None else f"{question} Answer in JSON."
    seed = key * 100 + (0 if paired else round(nats or 0))
    with mock.patch("hf_ext.engine.row.OPENING_NATS", nats):
        rows = corpus.written([prompt], seed, mark, grammar=schema, num_return_sequences=16, max_new_tokens=40)
    return len(set(map(tuple, rows))), len({tuple(ids[at : at + 4]) for ids in rows for at in range(len(ids) - 3)})


def _variety_table(
    corpus: Corpus, questions: Sequence[str], keys: Sequence[int], openings: Sequence[float], paired: bool
) -> None:
    row("16 samples", "Opening, in nats", "Distinct texts, by question", "4-grams, against unmarked", "By question")
    for kind, schema in (("Free", None), ("Schema", SCHEMA)):
        cases = list(zip(questions, keys, strict=True))
        plain = np.array([sixteen(corpus, question, key, schema, None, paired) for question, key in cases])
        row(kind, "no watermark", plain[:, 0])
        for nats in openings:
            texts, grams = np.array([sixteen(corpus, question, key, schema, nats, paired) for question, key in cases]).T
            row(kind, nats, texts, f"{grams.sum() / plain[:, 1].sum():.1%}", (grams / plain[:, 1]).round(2))


def thresholds(corpus: Corpus) -> None:
    _variety_table(corpus, TUNING_QUESTIONS, (11, 12), (4, 8, 12), paired=False)


def variety(corpus: Corpus) -> None:
    _variety_table(corpus, QUESTIONS, KEYS[:3], (0, OPENING_NATS), paired=True)


def cost_of_variety(corpus: Corpus) -> None:
    judge = CachedJudge(SMOL, corpus)
    row("Found", "Variety", *(f"{n} tokens, {how}" for how in ("judge", "none") for n in (100, 50, 25)))
    for kind, prompts, keys in (("Open-ended", OPEN_ENDED, KEYS), ("Factual", FACTUAL, KEYS[:1])):
        for flag in (False, True):
            texts = corpus.marked(100, keys, prompts, variety=flag)
            row(kind, flag, *(share(detected(cut(texts, n), model)) for model in (judge, None) for n in (100, 50, 25)))


def temperatures(corpus: Corpus) -> None:
    judge = CachedJudge(SMOL, corpus)
    detected(corpus.marked(), judge)  # their prefixes then need no forward pass
    cases = "no judge", "judge at 0.7", "judge", "with the prompt, at 0.7", "with the prompt"
    row("Temperature", "Tokens", *cases)
    for temperature in (0.5, 0.7, 1.2):
        whole = corpus.marked()[:64] if temperature == 0.7 else corpus.marked(50, KEYS[:2], temperature=temperature)
        for length in (50, 25):
            texts = cut(whole, length)
            cells = [detected(texts, None)]
            for prompts in ((), OPEN_ENDED):
                with mock.patch("hf_ext.watermark.judge.fit_temperatures", lambda logits: np.full(len(logits), 0.7)):
                    cells.append(detected(texts, judge, prompts))
                cells.append(detected(texts, judge, prompts))
            row(temperature, length, *map(share, cells))


def tracing(corpus: Corpus) -> None:
    tokenizer, ring = load_tokenizer(SMOL), ring_of(1024)
    judges = {"the writer": CachedJudge(SMOL, corpus), "SmolLM2-360M": CachedJudge(LARGER, corpus), "none": None}
    row("Prompts", "Judge", "Right key of 1,024", "Wrong key", "Of 65,536", "25 tokens", "25 tokens, with the prompt")
    for kind, prompts, keys in (("Open-ended", OPEN_ENDED, KEYS), ("Factual", FACTUAL, KEYS[:2])):
        for name, judge in judges.items():
            texts = corpus.marked(100, keys, prompts)
            texts = texts[: len(texts) // 2] if name == "SmolLM2-360M" else texts
            found = [
                (key, ring.detect(ids, judge and tokenizer, model=judge, p_value_threshold=RATE)) for key, ids in texts
            ]
            right = [each.label == key for key, each in found]
            wrong = sum(each.label not in (key, None) for key, each in found)
            larger = [each.label == key and 64 * each.p_value <= RATE for key, each in found]  # by the correction alone
            short = [detected(cut(texts, 25), judge, given) for given in (((), prompts) if judge else [()])]
            row(kind, name, share(right), wrong, share(larger), *map(share, short))


def false_alarms_of_rings(corpus: Corpus) -> None:
    """Each text is judged once and scored under 65,536 random keys, which are dealt into rings."""
    tokenizer, judge, rng = load_tokenizer(SMOL), CachedJudge(SMOL, corpus), np.random.default_rng(0)
    human = [tokenizer.encode(text, verbose=False)[:40] for texts in human_texts().values() for text in texts]
    kinds = {"Unmarked": human, "A stranger's key": [ids[:40] for _, ids in corpus.marked()[::8]]}
    cases = (64, 1e-2), (64, 1e-3), (1024, 1e-1), (1024, 1e-2)
    row("Flagged / nominal", "Judge", *(f"Rings of {size} at {rate}" for size, rate in cases))
    for (kind, texts), judged in itertools.product(kinds.items(), (True, False)):
        counts = np.zeros(len(cases), int)
        for ids in texts:
            reading = read(ids, tokenizer, 4)
            candidates = rank_candidates(reading.ids, reading.markable, tokenizer, judge) if judged else None
            scorer = Standard(reading) if candidates is None else Race(reading, candidates)
            group = KeyGroup([None] * 2**16, rng.integers(2**64, size=(2**16, 1), dtype=np.uint64), (1.0,), 4)
            scores = np.concatenate([scorer.scores(block).sum(1) for block in group.blocks(len(ids))])
            log_p = functools.partial(scorer.log_p_value, group)
            for case, (size, rate) in enumerate(cases):
                best = sorted(scores.reshape(-1, size).max(1), reverse=True)
                corrected = lambda score: log_best_of(log_p(score), size)  # noqa: B023, E731
                counts[case] += bisect.bisect_right(best, math.log(rate), key=corrected)
        nominal = [len(texts) * 2**16 / size * rate for size, rate in cases]
        row(kind, judged, *(f"{count} / {due:.1f}" for count, due in zip(counts, nominal, strict=True)))


def ring_speed(corpus: Corpus) -> None:
    tokenizer, model, texts = load_tokenizer(SMOL), load_model(SMOL), corpus.marked()[:8]
    detectors = {1: GumbelWatermark(KEYS[0]), 1024: ring_of(1024), 65536: ring_of(65536)}
    row("Median CPU seconds for 100 tokens", *detectors, "1,024 against 1")
    for label, judge in (("With a judge", model), ("Without", None)):
        detectors[1].detect(texts[0][1], tokenizer, model=judge)
        seconds: dict[int, list[float]] = {size: [] for size in detectors}
        for (number, (_, ids)), (size, detector) in itertools.product(enumerate(texts), detectors.items()):
            if size <= 1024 or number < 2:
                began = time.process_time()
                detector.detect(ids, judge and tokenizer, model=judge)
                seconds[size].append(time.process_time() - began)
        medians = [np.median(each) for each in seconds.values()]
        row(label, *(f"{median:.4f}" for median in medians), f"{medians[1] / medians[0]:.2f}")
