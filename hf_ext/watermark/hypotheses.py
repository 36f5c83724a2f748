"""The ways to read an input, each with its share of the threshold.

A token's evidence depends on the tokens before it, so a curled quotation mark or a new line break erases several
tokens' worth. Each step here guesses what the text was before one kind of handling, and says how likely that is. A
reading's p-value is divided by its share, and the shares add up to at most 1 (a weighted Bonferroni correction). They
depend on the text alone, so a bad guess costs power and never makes a p-value wrong. Prose with no sign of handling has
one reading, and pays nothing.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_ext.watermark import characters, json_text, lines, markdown
from hf_ext.watermark.reading import Reading, TextOrIds, read
from hf_ext.watermark.rewriting import Guess, Rewritten
from hf_ext.watermark.stock import scorable
from hf_ext.watermark.surprise import surprises

# The outermost handling comes first.
_STEPS = (
    json_text.unescape,
    characters.plain_characters,
    lines.unquote,
    characters.straighten,
    characters.widen,
    lines.unwrap,
    lines.part_paragraphs,
    markdown.restore_markers,
    markdown.restore_bold,
    json_text.lay_out,
)
_MOST_GUESSES = 6  # each costs a judge's forward pass
_LEAST_AS_GIVEN = 0.1  # so that no run of wrong guesses costs an untouched text more than a factor of ten
_WITH_STOCK_TEXT = 0.01  # the share that finds a strong mark in text of nothing but capitals, dates and amounts
_KEPT_OF_PROSE = 0.6  # prose and Markdown have at least this share of unusual runs
_NEAR = 0.92  # a reading that has so many of another's runs would gain less from that one than it pays for it


class Hypothesis(NamedTuple):
    share: float
    reading: Reading


class _Version(NamedTuple):
    """A text that the input may have been. `offsets` point into it, and the reading's into the input."""

    chance: float
    reading: Reading
    text: str
    offsets: np.ndarray


def ways_to_test(text_or_ids: TextOrIds, given: Reading, tokenizer: PreTrainedTokenizerBase | None) -> list[Hypothesis]:
    """For `detect`, the likeliest first. Without a tokenizer all ids are scored, as in vLLM."""
    if tokenizer is None:
        return [Hypothesis(1.0, given)]
    found = [way for version in _versions(text_or_ids, given, tokenizer) for way in _selections(version)]
    return _without_near_copies(sorted(found, key=lambda way: -way.share))


def ways_to_search(
    text_or_ids: TextOrIds, given: Reading, tokenizer: PreTrainedTokenizerBase | None
) -> list[Hypothesis]:
    """For `locate`. Stock text counts too: it shows where a passage ends, and the search's bound leaves room for it."""
    if tokenizer is None:
        return [Hypothesis(1.0, given)]
    versions = sorted(_versions(text_or_ids, given, tokenizer), key=lambda version: -version.chance)
    return [Hypothesis(chance, reading.only(scorable(text, at).chosen)) for chance, reading, text, at in versions]


def _versions(text_or_ids: TextOrIds, given: Reading, tokenizer: PreTrainedTokenizerBase) -> Iterator[_Version]:
    if not isinstance(text_or_ids, str):  # ids were never handled
        pieces = given.pieces()[given.padding[0] :][: len(given.ids)]
        text, cuts = "".join(pieces), np.cumsum([0, *map(len, pieces)])
        ends = np.maximum(cuts[1:], cuts[:-1] + 1).clip(max=len(text))  # a token may end within a character
        yield _Version(1.0, given, text, np.stack([cuts[:-1], ends], axis=1))
        return
    for chance, guess in _guesses(text_or_ids):
        reading = given if guess.text == text_or_ids else read(guess.text, tokenizer, given.contexts.shape[1])
        assert reading.offsets is not None
        yield _Version(chance, replace(reading, offsets=guess.origins[reading.offsets]), guess.text, reading.offsets)


def _guesses(text: str) -> list[Guess]:
    """The text as given is always among them, since it may be just what the model wrote."""
    guesses = [Guess(1.0, Rewritten.of(text))]
    for step in _STEPS:
        merged: dict[str, Guess] = {}
        for chance, before in guesses:
            undone = _sparing_json(before, step(before))
            for part, after in [Guess(1 - sum(guess.chance for guess in undone), before), *undone]:
                known = merged.get(after.text, Guess(0.0, after))
                merged[after.text] = Guess(known.chance + chance * part, known.text)
        given = merged.pop(text)
        guesses = [given, *sorted(merged.values(), key=lambda guess: -guess.chance)[: _MOST_GUESSES - 1]]
    given, *others = guesses
    rest = sum(guess.chance for guess in others)
    own = max(given.chance / (given.chance + rest), _LEAST_AS_GIVEN)
    return [Guess(own, given.text), *(Guess((1 - own) * chance / rest, other) for chance, other in others)]


def _sparing_json(before: Rewritten, guesses: list[Guess]) -> list[Guess]:
    """A guess that breaks JSON took it for prose, and would have its keys scored."""
    changed = [guess for guess in guesses if guess.text.text != before.text]
    keys = json_text.count_keys(before.text) if changed else 0
    return [guess for guess in changed if not keys or json_text.count_keys(guess.text.text) >= keys]


def _selections(version: _Version) -> list[Hypothesis]:
    """The version without its stock text, and with it for a small share."""
    share, reading, text, offsets = version
    reading = replace(reading, surprises=surprises(text, offsets, reading.ids))
    chosen, unusual = map(reading.only, scorable(text, offsets))
    if len(unusual.positions) == len(reading.markable):
        return [Hypothesis(share, unusual)]
    # The more of a text is known to be stock, the more of the rest is stock too. So a form has to show more evidence.
    kept = len(unusual.positions) / len(reading.markable)
    trust = max(_WITH_STOCK_TEXT, min(kept / _KEPT_OF_PROSE, 1 - _WITH_STOCK_TEXT))
    if len(unusual.positions) == len(chosen.positions):
        return [Hypothesis(share * (trust + _WITH_STOCK_TEXT), unusual)]
    return [Hypothesis(share * trust, unusual), Hypothesis(share * _WITH_STOCK_TEXT, chosen)]


def _without_near_copies(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    """A reading that scores nearly the same as a likelier one gives it its share."""
    if len(hypotheses) == 1:
        return hypotheses
    kept: list[tuple[Hypothesis, np.ndarray]] = []
    for share, reading in hypotheses:
        runs = _runs(reading)
        for place, (other, others) in enumerate(kept):
            if np.count_nonzero(np.isin(runs, others)) >= _NEAR * len(runs):
                kept[place] = Hypothesis(other.share + share, other.reading), others
                break
        else:
            kept.append((Hypothesis(share, reading), runs))
    return [hypothesis for hypothesis, _ in kept]


def _runs(reading: Reading) -> np.ndarray:
    """A hash of each scored token with its context."""
    hashes = reading.ids[reading.positions]
    for column in reading.contexts[reading.positions].T:
        hashes = hashes * 1_000_003 + column
    return hashes
