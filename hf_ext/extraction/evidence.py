"""Weigh what speaks for and against a span, as the log-odds that it is its field's value.

`weights.json` has those of a logistic regression, for each kind of field with and without examples.
`benchmarks/accuracy/fit.py` writes it.
"""

import functools
import json
import math
import re
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from hf_ext.extraction.asking import Speller
from hf_ext.extraction.candidates import Proposal
from hf_ext.extraction.fields import Field
from hf_ext.extraction.kinds import Kinds, share
from hf_ext.extraction.passage import Passage
from hf_ext.grammar.schema.shapes import Number
from hf_ext.sources import Stretch

_WORD_BEFORE, _WORD_AFTER = re.compile(r"(?<=\S )(\w+) \Z"), re.compile(r" (\w+)")
_SENTENCE_START = re.compile(r"(^|[.!?]\s)\W*\Z")
_LABEL = re.compile(r"[^\W\d]\W*:(?!//)")
_ENOUGH_EXAMPLES = 3  # to trust their lengths


class Evidence(NamedTuple):
    bias: float = 1
    # The log-probabilities of writing the span as the field's value.
    quoting: float = 0
    quoting_doubt: float = 0  # one less the probability itself, which tells likely from near certain
    first_word: float = 0
    opening: float = 0  # a value at all, where it may be absent
    goes_on: float = 0  # the list has not ended
    against_rivals: float = 0  # its share of all fields' claims on these words
    # What the model takes it for. A gain is over what the model says with no text.
    kind_share: float = 0
    kind_doubt: float = 0
    kind_gain_share: float = 0
    one_of_gain: float = 0
    # Its form. Lengths and counts are logarithms.
    odd_case: float = 0  # how unusual the model finds its first letter's case in this field
    words: float = 0
    splits_name: float = 0
    capital_by_position: float = 0  # a common word, such as "She", that begins a sentence
    name_with_extras: float = 0  # as "the city of Oslo" is
    holds_label: float = 0  # as "Tel: 123" does
    begins_line: float = 0
    mentions: float = 0  # of an amount, up to four; a short number recurs by chance
    shorter_than_examples: float = 0
    longer_than_examples: float = 0
    # Where the field has several parts.
    parts_words: float = 0
    parts_stay: float = 0


class Expectation(NamedTuple):
    """What is known of a field before any document."""

    kinds: Kinds  # with no text
    case: dict[str, float]  # the log-probability of each `case_of` a value
    example_lengths: list[int]


def case_of(text: str) -> str:
    return "upper" if text[:1].isupper() else "lower" if text[:1].islower() else "other"


def weights_name(field: Field, has_examples: bool) -> str:
    kind = "item" if field.array is not None else "optional" if field.may_be_absent else "required"
    return kind + " with examples" * has_examples


@functools.cache
def _weights(name: str) -> Evidence:
    return Evidence(**json.loads(files(__package__).joinpath("weights.json").read_bytes())[name])


def weigh(evidence: Evidence, field: Field, has_examples: bool) -> float:
    return float(np.dot(evidence, _weights(weights_name(field, has_examples))))


def gather(
    speller: Speller, passage: Passage, field: Field, proposal: Proposal, rivals: list[Proposal], expected: Expectation
) -> Evidence:
    """All but the kinds. `rivals` are the other fields' proposals."""
    span, quoting, is_number = proposal.span, proposal.quoting, isinstance(field.shape, Number)
    text = passage.text[span.start : span.end]
    claims = [other.quoting.score + other.goes_on for other in [proposal, *rivals] if other.span.overlaps(span)]
    words, lengths = text.split(), [math.log(length) for length in expected.example_lengths]
    trust = min(1, len(lengths) / _ENOUGH_EXAMPLES)
    has_capital = any(word[0].isupper() for word in words[span.start == 0 :])
    return Evidence(
        quoting=quoting.score,
        quoting_doubt=-math.expm1(quoting.score),
        first_word=quoting.first,
        opening=proposal.opens * field.may_be_absent,
        goes_on=proposal.goes_on,
        against_rivals=claims[0] - float(np.logaddexp.reduce(claims)),
        odd_case=(expected.case[case_of(text)] - max(expected.case.values())) * passage.is_cased,
        words=math.log(len(words)),
        splits_name=_splits_name(passage, span),
        capital_by_position=_is_common(speller, text) and bool(_SENTENCE_START.search(passage.text[: span.start])),
        name_with_extras=has_capital and (text[0].islower() or words[-1][0].islower()),
        holds_label=passage.is_laid_out and bool(_LABEL.search(text)),
        begins_line=passage.is_laid_out and not is_number and passage.begins_line(span.start),
        mentions=math.log(min(4, len(passage.mentions(span)))) if is_number and len(text) > 3 else 0,
        shorter_than_examples=trust * max(0, min(lengths, default=0) - math.log(len(text))),
        longer_than_examples=trust * max(0, math.log(len(text)) - max(lengths, default=0)),
        parts_words=math.log(len(words)) * proposal.has_parts,
        parts_stay=quoting.stay * proposal.has_parts,
    )


def with_kinds(evidence: Evidence, field: Field, kinds: Kinds, expected: Expectation) -> Evidence:
    gains = {other: score - expected.kinds.refers_to[other] for other, score in kinds.refers_to.items()}
    return evidence._replace(
        kind_share=share(kinds.refers_to, field),
        kind_doubt=-math.expm1(share(kinds.refers_to, field)),
        kind_gain_share=share(gains, field),
        one_of_gain=kinds.one_of[field] - expected.kinds.one_of[field],
    )


def _is_common(speller: Speller, word: str) -> bool:
    """Whether a capitalised word is more usual in lower case. A tokenizer learns its commonest words first."""
    lower, upper = speller.tokens(f" {word.lower()}"), speller.tokens(f" {word}")
    return word.istitle() and len(lower) == 1 and (len(upper) > 1 or lower < upper)


def _splits_name(passage: Passage, span: Stretch) -> int:
    """At how many of its ends the span parts two capitalised words."""
    (start, end), text = span, passage.text
    before, after = _WORD_BEFORE.search(text, max(0, start - 40), start), _WORD_AFTER.match(text, end)
    last = text[start:end].split()[-1]
    pairs = [(before and before[1], text[start]), (last if last[-1].isalpha() else None, after and after[1])]
    return passage.is_cased * sum(bool(a and b and a[0].isupper() and b[0].isupper()) for a, b in pairs)
