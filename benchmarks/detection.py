"""Measure the detectors and the watermark's variety. It prints docs/detection.md's measurements on ids.

    python benchmarks/detection.py [SECTION...] [--cache FOLDER] [--plot FILE]

The first run takes about half an hour on one core with bfloat16 instructions. Later runs reuse its texts and forward
passes.
"""

import argparse
import bisect
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detection_keys import (
    cost_of_variety,
    false_alarms_of_rings,
    ring_speed,
    temperatures,
    thresholds,
    tracing,
    variety,
)
from detection_texts import (
    DISTILGPT2,
    GPT2,
    KEYS,
    OPENINGS,
    SMOL,
    TOPICS,
    CachedJudge,
    Corpus,
    Texts,
    cut,
    human_texts,
    load_tokenizer,
    record,
    row,
    synthid_config,
)
from matplotlib.figure import Figure
from scipy import stats

from hf_ext import GumbelWatermark
from hf_ext.watermark.judge import rank_candidates
from hf_ext.watermark.key_groups import group_keys
from hf_ext.watermark.mark import scheme_of
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import read
from hf_ext.watermark.spans import may_hold_span, search
from hf_ext.watermark.standard import Standard

ALGORITHMS = ("gumbel", "dual_key_gumbel")
LENGTHS = (100, 75, 50, 25)
EDIT_RATES = (0.0, 0.1, 0.3)


def found(p_values: np.ndarray) -> str:
    return " / ".join(f"{np.mean(p_values <= rate):.0%}" for rate in (1e-2, 1e-4))


def gain(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The paired difference in points detected, with a 95% bootstrap interval, at both rates."""
    draws = np.random.default_rng(0).integers(len(ours), size=(10_000, len(ours)))
    cells = []
    for rate in (1e-2, 1e-4):
        points = 100.0 * (ours <= rate) - 100.0 * (theirs <= rate)
        low, high = np.quantile(points[draws].mean(1), [0.025, 0.975])
        cells.append(f"{points.mean():+.0f} ({low:+.0f} to {high:+.0f})")
    return " / ".join(cells)


def edited(texts: Texts, rate: float, name: str = SMOL) -> Texts:
    """Replace, insert or delete at `rate` of the places. New tokens are drawn from human prose."""
    words = load_tokenizer(name).encode(human_texts()["prose"][1], verbose=False)
    rng = np.random.default_rng(0)
    result = []
    for key, ids in texts:
        ids = list(ids)
        for at in sorted(rng.choice(len(ids), round(rate * len(ids)), replace=False), reverse=True):
            word = words[rng.integers(len(words))]
            ids[at : at + 1] = ([word], [word, ids[at]], [])[rng.integers(3)]
        result.append((key, ids))
    return result


def gumbel_p_values(texts: Texts, judge: Any = None, name: str = SMOL, algorithm: str = "gumbel") -> np.ndarray:
    """With no judge, that is vLLM's score."""
    tokenizer = load_tokenizer(name)
    if judge is None:
        texts, tokenizer = [(key, tokenizer.encode(x) if isinstance(x, str) else x) for key, x in texts], None
    return np.array([GumbelWatermark(key, algorithm).detect(x, tokenizer, model=judge).p_value for key, x in texts])


def synthid_p_values(texts: Texts) -> np.ndarray:
    """The mean of transformers' g-values over new contexts. Unmarked, they are fair coins."""
    size = len(load_tokenizer(SMOL))
    processors = {key: synthid_config(key).construct_processor(size, "cpu") for key in dict(texts)}
    p_values = []
    for key, ids in texts:
        batch = torch.tensor([ids])
        coins = processors[key].compute_g_values(batch)[processors[key].compute_context_repetition_mask(batch).bool()]
        p_values.append(stats.binom.sf(int(coins.sum()) - 1, coins.numel(), 0.5))
    return np.array(p_values)


def power(corpus: Corpus, plot: Path) -> None:
    judge = CachedJudge(SMOL, corpus)
    single, dual = corpus.marked(), corpus.marked(keys=KEYS[:1], algorithm=ALGORITHMS[1])
    detectors: dict[str, tuple[Texts, Callable[[Texts], np.ndarray]]] = {
        "With a model": (single, functools.partial(gumbel_p_values, judge=judge)),
        "Without a model (vLLM's score)": (single, gumbel_p_values),
        "SynthID, mean score": (corpus.synthid(KEYS[:1]), synthid_p_values),
    }
    by_length, by_edits = {}, {}
    row("Found at 1e-2 / 1e-4, by length", *LENGTHS)
    for label, (texts, test) in detectors.items():
        by_length[label] = [test(cut(texts, length)) for length in LENGTHS]
        row(label, *map(found, by_length[label]))
    for label, model in (("Dual key, with a model", judge), ("Dual key, without", None)):
        row(label, *(found(gumbel_p_values(cut(dual, n), model, SMOL, ALGORITHMS[1])) for n in LENGTHS))
    row("64 texts of 100 tokens, by share edited", *EDIT_RATES)
    for label, (texts, test) in detectors.items():
        by_edits[label] = [test(edited(texts[:64], rate)) for rate in EDIT_RATES]
        row(label, *map(found, by_edits[label]))
    row("Gain from the model", *map(gain, *list(by_edits.values())[:2]))
    draw(by_length, by_edits, plot)


def draw(by_length: dict[str, list[np.ndarray]], by_edits: dict[str, list[np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    panels = (
        (left, LENGTHS, by_length, "Tokens of marked text"),
        (right, [100 * rate for rate in EDIT_RATES], by_edits, "Edits in 100 tokens"),
    )
    for axes, xs, results, title in panels:
        for (label, p_values), marker in zip(results.items(), "os^", strict=True):
            tests = [stats.binomtest(int((p <= 1e-4).sum()), len(p)) for p in p_values]
            (line,) = axes.plot(xs, [100 * test.statistic for test in tests], marker=marker, label=label)
            low, high = 100 * np.array([test.proportion_ci(method="wilson") for test in tests]).T
            axes.fill_between(xs, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel=title, xticks=xs, ylim=(-2, 102))
        axes.grid(alpha=0.3)
    left.set_ylabel("% found, at 1 false alarm in 10,000")
    right.legend(frameon=False)
    figure.savefig(path, dpi=110)


def foreign(corpus: Corpus) -> None:
    openings = [form.format(topic) for topic in TOPICS for form in OPENINGS]
    texts, judge = corpus.marked(50, KEYS[:1], openings, name=GPT2), CachedJudge(DISTILGPT2, corpus)
    row("gpt2's text", "distilgpt2 as judge", "No model", "Gain")
    cases = {f"{length} tokens": cut(texts, length) for length in (50, 25)}
    for label, case in (cases | {"50 tokens, 10% edited": edited(cut(texts, 50), 0.1, GPT2)}).items():
        ours, standard = gumbel_p_values(case, judge, GPT2), gumbel_p_values(case, None, GPT2)
        row(label, found(ours), found(standard), gain(ours, standard))


def locate(corpus: Corpus) -> None:
    tokenizer = load_tokenizer(SMOL)
    essay = tokenizer.encode(human_texts()["prose"][1], verbose=False)[:1600]
    row("100 marked tokens among 1,500", "Found", "Median overlap", "Stray spans")
    for label, judge in (("Without a model", None), ("With a model", CachedJudge(SMOL, corpus))):
        rng = np.random.default_rng(0)
        overlaps, strays = [], 0
        for key, passage in corpus.marked()[::9][:12]:
            document, start = list(essay), int(rng.integers(1501))
            document[start : start + 100] = passage  # overwriting keeps the other windows in the cache
            truth = set(range(start, start + 100))
            spans = [
                set(range(s.start, s.end))
                for s in GumbelWatermark(key).locate(document, judge and tokenizer, model=judge)
            ]
            flagged = set().union(*spans)
            overlaps.append(len(truth & flagged) / len(truth | flagged))
            strays += sum(truth.isdisjoint(span) for span in spans)
        row(label, f"{np.mean(np.array(overlaps) > 0):.0%} of {len(overlaps)}", f"{np.median(overlaps):.2f}", strays)


def false_alarms(ids: list[int], algorithm: str, judge: Any, keys: list[int]) -> np.ndarray:
    """How many keys flag `ids`, by detector and rate. The text is read and judged once for all keys."""
    tokenizer = load_tokenizer(SMOL)
    [group] = group_keys({key: scheme_of(GumbelWatermark(key, algorithm)) for key in keys})
    reading = read(ids, tokenizer, 4)
    candidates = rank_candidates(reading.ids, reading.markable, tokenizer, judge)
    rates = (1e-2, 1e-3)

    def flagged(scorer: Race | Standard) -> list[int]:
        # On one text p falls as the score rises, so a bisection finds the keys that pass.
        scores = sorted(scorer.scores(group).sum(1), reverse=True)
        log_p = functools.partial(scorer.log_p_value, group)
        return [bisect.bisect_right(scores, math.log(rate), key=log_p) for rate in rates]

    def located(race: Race) -> list[int]:
        densities = race.densities(group)
        densities = densities[may_hold_span(densities, max(rates), densities.shape[1])]
        return [sum(bool(search(each, rate)) for each in densities) for rate in rates]

    standard, judged = Standard(reading), Race(reading, candidates)
    detected = flagged(standard), flagged(standard if candidates is None else judged)
    return np.array([*detected, located(Race(reading, None)), located(judged)])


def false_positives(corpus: Corpus) -> None:
    tokenizer, judge, rng = load_tokenizer(SMOL), CachedJudge(SMOL, corpus), np.random.default_rng(0)
    row("Flagged in 20,000 (nominal 200 / 20)", "detect", "detect, model", "locate", "locate, model")
    for algorithm in ALGORITHMS:
        for kind, texts in human_texts().items():
            counts = np.zeros((4, 2), int)
            for text, length in zip(texts, (20, 50, 150, 400), strict=True):
                keys = rng.integers(2**64, size=5000, dtype=np.uint64).tolist()
                counts += false_alarms(tokenizer.encode(text, verbose=False)[:length], algorithm, judge, keys)
            row(f"{algorithm}, {kind}", *(f"{loose} / {strict}" for loose, strict in counts))


def retokenize(corpus: Corpus) -> None:
    tokenizer, judge, string = load_tokenizer(SMOL), CachedJudge(SMOL, corpus), {"type": "string"}
    whole = corpus.marked()
    gumbel_p_values(whole, judge)  # their prefixes then need no forward pass
    terse = record(
        genre={"enum": ["essay", "story", "email"]},
        year={"type": "integer", "minimum": 1000, "maximum": 2100},
        easy={"type": "boolean"},
    )
    cases = {
        "Prose": cut(whole, 50),
        "JSON with free strings": corpus.json(record(title=string, summary=string, example=string)),
        "Terse JSON": corpus.json(terse),
    }
    row("Output", "Tokens", "Texts changed", "Ids", "Text", "Ids, model", "Text, model", "too_short, model")
    for label, texts in cases.items():
        decoded = [(key, tokenizer.decode(ids)) for key, ids in texts]
        changed = np.mean([tokenizer.encode(tokenizer.decode(ids)) != ids for _, ids in texts])
        results = [found(gumbel_p_values(case, model)) for model in (None, judge) for case in (texts, decoded)]
        short = np.mean([GumbelWatermark(key).detect(x, tokenizer, model=judge).too_short for key, x in decoded])
        row(label, f"{np.mean([len(ids) for _, ids in texts]):.0f}", f"{changed:.0%}", *results, f"{short:.0%}")


def speed(corpus: Corpus) -> None:
    ids = np.random.default_rng(0).integers(150_000, size=1_000_000)
    passages = [passage for key, passage in corpus.marked() if key == KEYS[0]]
    for index, passage in enumerate(passages):
        ids[index * 30_000 : index * 30_000 + len(passage)] = passage
    row("CPU time, best of 7", "detect, ids a second", "locate, 100,000 ids", "1,000,000 ids", "Ratio")
    for algorithm in ALGORITHMS:
        mark = GumbelWatermark(KEYS[0], algorithm)
        jobs = (mark.detect, ids.tolist()), (mark.locate, ids[:100_000].tolist()), (mark.locate, ids.tolist())
        best = [math.inf] * len(jobs)
        for _ in range(7):
            for index, (method, argument) in enumerate(jobs):
                began = time.process_time()
                method(argument)
                best[index] = min(best[index], time.process_time() - began)
        whole, short, long = best
        row(algorithm, f"{len(ids) / whole:,.0f}", f"{short:.3f} s", f"{long:.3f} s", f"{long / short:.1f}")


def main() -> None:
    of_one_key = power, foreign, locate, false_positives, retokenize, speed, temperatures, thresholds, variety
    sections = {f.__name__: f for f in (*of_one_key, cost_of_variety, tracing, false_alarms_of_rings, ring_speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "hf_ext" / "detection")
    parser.add_argument("--plot", type=Path, default=Path(__file__).parents[1] / "docs" / "detection.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - sections.keys():
        parser.error(f"unknown section {unknown.pop()}")
    sections["power"] = functools.partial(power, plot=arguments.plot)
    torch.set_num_threads(1)
    for name in arguments.sections or sections:
        print(f"\n{name}")
        sections[name](Corpus(arguments.cache))


if __name__ == "__main__":
    main()
