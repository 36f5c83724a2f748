"""Find the confidence above which few values are wrong, from a labelled sample of documents.

A threshold passes if the Clopper-Pearson bound on its error rate is within the limit. The bound counts documents, not
values: the sample's size is Kish's effective one, as though the values of a document were all right or all wrong
together. Thresholds are tested from the top down until one fails, which costs no confidence (Angelopoulos et al.,
"Learn then Test", 2021).
"""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from scipy.stats import beta

_RISK = 0.05  # that the promise is false
_START_RATIO = 3


class Judged(NamedTuple):
    confidence: float
    document: int
    right: bool


class _Level(NamedTuple):
    """The values at or above one confidence."""

    confidence: float
    size: float
    error: float


def documents_needed(max_error: float, error: float = 0.0, risk: float = _RISK) -> int | None:
    """How many support a threshold whose values have this rate of errors. None if no number does."""
    sizes = itertools.chain(range(1, 1000), (round(1000 * 1.02**n) for n in range(500)))
    return next((n for n in sizes if _bound(n, error, risk) <= max_error), None) if error < max_error else None


def find_threshold(values: list[Judged], max_error: float) -> float | None:
    """One early error ends a descent that starts at few documents, so a large sample has several starts."""
    levels, least = _levels(values), documents_needed(max_error)
    largest = max((level.size for level in levels), default=0)
    if least is None or largest < least:
        return None
    starts = 1 + int(math.log(largest / least, _START_RATIO))
    risk, passed = _RISK / starts, list[_Level]()
    first = documents_needed(max_error, risk=risk) or math.inf
    levels = [level for level in levels if level.size >= first]  # the others fail whatever their labels
    for size in (first * _START_RATIO**n for n in range(starts)):
        begun = next((n for n, level in enumerate(levels) if level.size >= min(size, largest)), len(levels))
        passed += itertools.takewhile(lambda level: _bound(level.size, level.error, risk) <= max_error, levels[begun:])
    return min((level.confidence for level in passed), default=None)


def more_documents_needed(values: list[Judged], documents: int, max_error: float) -> int | None:
    """The size of a sample like this one that would support some threshold. None if its errors allow none."""
    levels = [level for level in _levels(values) if level.error < max_error]
    if not levels:
        return None
    estimates = (
        needed * documents / level.size
        for level in levels[:: -max(1, len(levels) // 10)]
        if (needed := documents_needed(max_error, level.error))
    )
    return max(documents + 1, math.ceil(round(min(estimates, default=0), 6)))


def _levels(values: list[Judged]) -> list[_Level]:
    levels, counts, total, squares, wrong = [], Counter[int](), 0, 0, 0
    for confidence, group in itertools.groupby(sorted(values, reverse=True), lambda value: value.confidence):
        for _, document, right in group:
            squares += 2 * counts[document] + 1
            counts[document] += 1
            total, wrong = total + 1, wrong + (not right)
        levels.append(_Level(confidence, total**2 / squares, wrong / total))
    return levels


def _bound(size: float, error: float, risk: float) -> float:
    return float(beta.ppf(1 - risk, error * size + 1, (1 - error) * size)) if error < 1 else 1.0
