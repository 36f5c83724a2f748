"""Search a document for marked passages, with p-values that pay for the search.

Each token has a likelihood ratio of mean 1 on unmarked text. Let R(t) be the sum, over all starts, of the
product of the ratios from that start to t: the Shiryaev-Roberts statistic. R(t) - t is a martingale, so by
Doob's inequality R reaches A anywhere among n tokens with a chance of at most n / A. A span's own sum has
fewer starts and is smaller still, so the bound holds however the spans were chosen. Each key of a ring is one more
search.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from hf_ext.watermark.key_groups import Label
from hf_ext.watermark.race import TRUST, log_ratios
from hf_ext.watermark.reading import chunks

# The second finds long passages that are heavily edited or carry little evidence a token.
_TRUSTS = (TRUST, 0.25)


@dataclass(frozen=True)
class Span:
    """A marked passage: `text[start:end]`, or `ids[start:end]`.

    Attributes:
        start: Where it begins, in characters for text and in tokens for ids. Both ends are estimates.
        end: Where it stops.
        p_value: A bound on the chance that an unmarked document of this length has so strong a passage.
        label: Which watermark of a ring it has. None for a single watermark.

    Example:
        >>> from hf_ext import GumbelWatermark, generate
        >>> mark = GumbelWatermark(8_675_309)  # keep a real key in a file: key_file=
        >>> [story] = generate(model, tokenizer, "Once upon a time", watermark=mark, max_new_tokens=60)
        >>> essay = "A person wrote this opening, and then pasted the rest." + story.content
        >>> [span] = mark.locate(essay, tokenizer)
        >>> passage = essay[span.start : span.end]
    """

    start: int
    end: int
    p_value: float
    label: Label | None = None


def strongest(spans: list[Span]) -> list[Span]:
    """Disjoint spans in order. Where the spans of several readings overlap, the lowest p-value wins.

    A longer span claims more, so it must be stronger by the square of the lengths' ratio.
    """
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: span.p_value * (span.end - span.start) ** 2):
        at = bisect.bisect(kept, span.start, key=lambda other: other.end)
        if span.start < span.end and (at == len(kept) or span.end <= kept[at].start):
            kept.insert(at, span)
    return kept


def may_hold_span(densities: np.ndarray, threshold: float, places: int) -> np.ndarray:
    """Whether R reaches the bar in each row. This is quick, and `search` finds nothing in the other rows."""
    highest = np.full(len(densities), -math.inf)
    for trust in _TRUSTS:
        ratios = log_ratios(densities, trust)
        sums = ratios.cumsum(1)
        log_r = sums + np.logaddexp.accumulate(ratios - sums, axis=1)
        highest = np.maximum(highest, log_r.max(1))
    return highest > math.log(places * len(_TRUSTS)) - math.log(threshold) - 1e-3  # which allows for rounding


def search(densities: np.ndarray, threshold: float, places: int | None = None) -> list[Span]:
    """The disjoint runs of `densities` whose corrected p-value is within `threshold`.

    `places` counts the positions of the whole search under all keys, if these densities are only a part of it.
    """
    if not len(densities):
        return []
    log_tries = math.log((places or len(densities)) * len(_TRUSTS))
    bar = log_tries - math.log(threshold)
    passages = (list(_passages(densities, trust, bar)) for trust in _TRUSTS)
    best = max(passages, key=lambda found: sum(evidence - log_tries for _, _, evidence in found))
    return [Span(start, end, math.exp(log_tries - evidence)) for start, end, evidence in best]


def _passages(densities: np.ndarray, trust: float, bar: float) -> Iterator[tuple[int, int, float]]:
    """Yield the start, end and ln R of each run whose ln R reaches `bar`."""
    taken = 0
    scores = chain.from_iterable(log_ratios(densities[part], trust).tolist() for part in chunks(len(densities)))
    for start, end in _climbs(scores, least=bar / 2, drop=bar):
        # Starts just before the run count too, and no token is read more than twice.
        sums = np.cumsum(np.r_[0, log_ratios(densities[max(taken, 2 * start - end) : end], trust)])
        evidence = float(np.logaddexp.reduce(sums[-1] - sums[:-1]))
        taken = end
        if evidence >= bar:
            yield start, end, evidence


def _climbs(scores: Iterable[float], least: float, drop: float) -> Iterator[tuple[int, int]]:
    """Yield the runs over which the sum gains at least `least`, and never falls back by `drop`."""
    start = end = 0
    height = peak = 0.0
    for after, score in enumerate(chain(scores, [-math.inf]), 1):
        height += score
        if height > peak:
            peak, end = height, after
        elif height <= 0 or height <= peak - drop:
            if peak >= least:
                yield start, end
            start, height, peak = after, 0.0, 0.0
