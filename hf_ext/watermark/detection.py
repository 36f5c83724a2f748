"""Detect the watermark in a whole text, or locate it in a part."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import InitVar, dataclass, field
from numbers import Real
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext import display
from hf_ext.watermark.hypotheses import Hypothesis, ways_to_search, ways_to_test
from hf_ext.watermark.judge import Candidates, rank_candidates
from hf_ext.watermark.key_groups import KeyGroup, Label, group_keys
from hf_ext.watermark.null_law import log_best_of
from hf_ext.watermark.race import Race
from hf_ext.watermark.reading import JudgedPrompt, Reading, TextOrIds, read, read_prompt
from hf_ext.watermark.scheme import Scheme
from hf_ext.watermark.spans import Span, strongest
from hf_ext.watermark.standard import Standard
from hf_ext.watermark.tracing import find_passages

THRESHOLD = 0.01

_LEGEND = (("no evidence", 0.0), ("weak", 0.2), ("moderate", 0.5), ("strong evidence", 1.0))


@dataclass(frozen=True)
class Detection:
    """The evidence for a watermark in one text. A notebook shows the text, shaded by evidence.

    Attributes:
        score: The sum of `token_scores`.
        p_value: The chance that text written without the key scores this high, in any of the readings that were
            tried. For a ring: under any of its keys.
        log10_p_value: Its logarithm, which stays exact where `p_value` underflows to 0.
        num_scored_tokens: Tokens with a context not seen earlier in the text. With a tokenizer or a model, the first
            `context_width` are left out. With a tokenizer, so are JSON's syntax and stock text.
        is_watermarked: Whether `p_value` is within the threshold.
        too_short: No mark was found, but the text is too short, repetitive or (to the model) predictable
            for that to mean much.
        token_scores: The evidence of each token of the input; 0 for one that was not scored.
        label: Which watermark of a ring was found. None for a single watermark, or if none was found.

    Example:
        >>> from hf_ext import GumbelWatermark
        >>> mark = GumbelWatermark(8_675_309)  # keep a real key in a file: key_file=
        >>> found = mark.detect("A person wrote this short line.", tokenizer)
        >>> found.is_watermarked, found.too_short
        (False, True)
    """

    score: float
    p_value: float
    log10_p_value: float
    num_scored_tokens: int
    is_watermarked: bool
    too_short: bool
    token_scores: tuple[float, ...] = field(repr=False)
    label: Label | None = None
    # For display only, so not a field: each token's text, and the score that counts as no evidence.
    _view: InitVar[tuple[Callable[[], list[str]], float]] = (list, 0.0)

    def __post_init__(self, _view: tuple[Callable[[], list[str]], float]) -> None:
        object.__setattr__(self, "_view", _view)

    def _repr_html_(self) -> str:
        pieces, neutral = self._view  # type: ignore[attr-defined]
        strengths = ((score - neutral) / 3 for score in self.token_scores)
        return display.panel(verdict(self), zip(pieces(), strengths, strict=False), _LEGEND)


def verdict(found: Detection) -> str:
    if found.is_watermarked:
        outcome = "Watermarked" if found.label is None else f"Watermarked with the key of {found.label!r}"
    else:
        outcome = "Too little text to tell" if found.too_short else "No watermark found"
    p_value = f"{found.p_value:.2g}" if found.log10_p_value > -300 else f"1e{math.ceil(found.log10_p_value)}"
    return f"{outcome} (p = {p_value}, tokens scored: {found.num_scored_tokens:,})"


class _JudgedHypothesis(NamedTuple):
    """One way to read the input: its share of the threshold, a reading for each group, and the judge's races."""

    share: float
    readings: dict[KeyGroup, Reading]
    candidates: Candidates | None


class _Best(NamedTuple):
    """The watermark of a group that scores highest on one reading."""

    log_p: float
    label: Label | None
    reading: Reading
    scorer: Race | Standard
    scores: np.ndarray


def detect(
    groups: list[KeyGroup],
    text_or_ids: TextOrIds,
    tokenizer: PreTrainedTokenizerBase | None,
    model: PreTrainedModel | None,
    prompt: JudgedPrompt | None,
    threshold: float,
) -> Detection:
    _check_threshold(threshold)
    if prompt is not None and model is None:
        raise ValueError("Only a judge can use the prompt. Pass model= too, or leave out prompt=.")
    given = read(text_or_ids, tokenizer, groups[0].context_width)
    hypotheses = ways_to_test(text_or_ids, given, tokenizer)
    keys = sum(len(group.keys) for group in groups)
    results: list[tuple[float, _Best]] = []
    for share, readings, candidates in _judged(groups, hypotheses, tokenizer, model, prompt):
        own = (_best(group, reading, candidates) for group, reading in readings.items())
        best = min(own, key=lambda result: result.log_p)
        results.append((log_best_of(best.log_p, keys) - math.log(share), best))
    log_p, best = min(results, key=lambda result: result[0])
    log_p, likeliest = min(log_p, 0.0), results[0][1]
    found = bool(math.exp(log_p) <= threshold)
    if log_p == 0:  # no reading has any evidence, so none is better than the likeliest
        best = likeliest
    needed_nats = math.log(keys / hypotheses[0].share) - math.log(threshold)
    return Detection(
        score=float(best.scores.sum()),
        p_value=math.exp(log_p),
        log10_p_value=log_p / math.log(10),
        num_scored_tokens=len(best.scores),
        is_watermarked=found,
        too_short=not found and likeliest.scorer.expected_nats() < needed_nats,
        token_scores=tuple(_by_given_token(best, given).tolist()),
        label=best.label if found else None,
        _view=(given.pieces, best.scorer.neutral),
    )


def carries_mark(text: str, scheme: Scheme, tokenizer: PreTrainedTokenizerBase) -> bool:
    """What `GumbelWatermark.detect` says by default."""
    return detect(group_keys({None: scheme}), text, tokenizer, None, None, THRESHOLD).is_watermarked


def _best(group: KeyGroup, reading: Reading, candidates: Candidates | None) -> _Best:
    scorer = Standard(reading) if candidates is None and reading.surprises is None else Race(reading, candidates)

    def best_of(block: KeyGroup) -> tuple[Label | None, np.ndarray]:
        scores = scorer.scores(block)
        row = int(scores.sum(1).argmax())
        return block.labels[row], scores[row]

    label, scores = max(map(best_of, group.blocks(len(scorer.positions))), key=lambda pair: pair[1].sum())
    return _Best(scorer.log_p_value(group, float(scores.sum())), label, reading, scorer, scores)


def _by_given_token(best: _Best, given: Reading) -> np.ndarray:
    """A rewritten text has other tokens. Each one's score goes to the token of the input in which it ends."""
    tokens = best.scorer.positions
    if best.reading.ids is not given.ids and best.reading.offsets is not None and given.offsets is not None:
        ends = np.maximum.accumulate(given.offsets[:, 1])
        tokens = np.searchsorted(ends, best.reading.offsets[tokens, 1]).clip(max=len(ends) - 1)
    scores = np.zeros(len(given.ids) + sum(given.padding))
    np.add.at(scores, tokens + given.padding[0], best.scores)
    return scores


def locate(
    groups: list[KeyGroup],
    text_or_ids: TextOrIds,
    tokenizer: PreTrainedTokenizerBase | None,
    model: PreTrainedModel | None,
    threshold: float,
) -> list[Span]:
    _check_threshold(threshold)
    hypotheses = ways_to_search(text_or_ids, read(text_or_ids, tokenizer, groups[0].context_width), tokenizer)
    found: list[Span] = []
    for share, readings, candidates in _judged(groups, hypotheses, tokenizer, model, None):
        races = {group: Race(reading, candidates) for group, reading in readings.items()}
        taken = 0
        for passage in find_passages(races, threshold * share):
            start, end = readings[groups[0]].place(passage.start, passage.end)
            found.append(Span(max(start, taken), end, passage.p_value / share, passage.label))
            taken = end
    return strongest(found)


def _judged(
    groups: list[KeyGroup],
    hypotheses: list[Hypothesis],
    tokenizer: PreTrainedTokenizerBase | None,
    model: PreTrainedModel | None,
    prompt: JudgedPrompt | None,
) -> Iterator[_JudgedHypothesis]:
    """Each distinct text is judged once, for all groups and for all its hypotheses."""
    prompt_ids = None if prompt is None else read_prompt(prompt, tokenizer)
    widths = {group.context_width for group in groups}
    by_text: dict[int, list[tuple[float, dict[int, Reading]]]] = defaultdict(list)
    for share, reading in hypotheses:
        by_text[id(reading.ids)].append((share, {width: reading.with_width(width) for width in widths}))
    for number, alike in enumerate(by_text.values()):
        readings, candidates = [reading for _, by_width in alike for reading in by_width.values()], None
        if model is not None:
            positions = functools.reduce(np.union1d, (reading.markable for reading in readings))
            candidates = rank_candidates(readings[0].ids, positions, tokenizer, model, prompt_ids)
            if candidates is None and number == 0:  # a less likely reading may well be gibberish
                warnings.warn(
                    "The model predicts almost none of this text, so it was not used. "
                    "Does it belong with the tokenizer?",
                    stacklevel=4,
                )
        for share, by_width in alike:
            yield _JudgedHypothesis(share, {group: by_width[group.context_width] for group in groups}, candidates)


def _check_threshold(threshold: object) -> None:
    if not isinstance(threshold, Real):
        raise TypeError(f"p_value_threshold must be a number, got {type(threshold).__name__}.")
    if not 0 < float(threshold) < 1:
        raise ValueError(f"p_value_threshold must be strictly between 0 and 1, got {threshold}.")
