"""Settle which field gets which span, over all the windows of a document.

A small model copies the most prominent span into any field, and often into several. So the likeliest candidates
choose first, and a span that is taken is lost to the others.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from hf_ext.extraction.fields import Field
from hf_ext.extraction.values import Leaf, Tree, comparable
from hf_ext.grammar.schema.shapes import String
from hf_ext.grammar.schema.spans import Mentioned, place_quotes
from hf_ext.sources import Stretch

_PRESENT = 0.3  # the least probability of a value that may be absent; F1 is highest near half of its own value
_SHARES = 0.7  # from here on, a value may lie inside another field's, as a city does in an address
_DOUBT = 0.8  # how much of a candidate's probability remains once the competition has gone against it
_SUREST_ABSENCE = 0.99  # the search can miss a value altogether
_OUT_OF_BOUNDS = 0.5  # a value that a bound forbids wins only if it is twice as likely as the best that fits


@dataclass(frozen=True)
class Candidate:
    field: Field
    value: str | float
    probability: float
    mentions: list[Stretch]  # in the document, within the window
    window: int


def settle(fields: list[Field], candidates: list[Candidate], document: str) -> dict[Field, Tree | None]:
    """Each field's value. None for one that must be there and has no candidate at all."""
    taken = {field: bytearray(len(document)) for field in fields}
    won: dict[Field, dict[Hashable, tuple[Candidate, list[Stretch]]]] = {field: {} for field in fields}
    ranked = sorted(
        candidates, key=lambda c: -c.probability * (1 if c.field.shape.accepts(c.value) else _OUT_OF_BOUNDS)
    )
    for is_first_round in (True, False):  # in the second, a field that needs more values takes what it can
        for candidate in ranked:
            field, own, key = candidate.field, won[candidate.field], comparable(candidate.value)
            if is_first_round and key in own and field.array is not None:
                _claim(taken[field], candidate.mentions)
                own[key][1].extend(candidate.mentions)
            if key in own or len(own) >= _room(field, is_first_round):
                continue
            rivals = [taken[field]] if candidate.probability >= _SHARES or not is_first_round else taken.values()
            free = [at for at in candidate.mentions if not any(any(marks[at.start : at.end]) for marks in rivals)]
            if free and not _is_copy(candidate, won) and (candidate.probability >= _PRESENT or not is_first_round):
                own[key] = candidate, free
                _claim(taken[field], candidate.mentions)
    return _trees(won, _absences(candidates), document)


def _absences(candidates: list[Candidate]) -> dict[Field, float]:
    """The chance that a field has no value, in the window that leaves most doubt. Spans that others took count too."""
    by_window: dict[tuple[Field, int], float] = defaultdict(lambda: 1.0)
    for candidate in candidates:
        by_window[candidate.field, candidate.window] *= 1 - _DOUBT * candidate.probability
    absences: dict[Field, float] = defaultdict(lambda: _SUREST_ABSENCE)
    for (field, _), chance in by_window.items():
        absences[field] = min(absences[field], _SUREST_ABSENCE * chance)
    return absences


def _room(field: Field, is_first_round: bool) -> float:
    if is_first_round:
        return 1 if field.array is None else math.inf
    return 0 if field.may_be_absent else 1 if field.array is None else field.array.least


def _is_copy(candidate: Candidate, won: dict[Field, dict[Hashable, tuple[Candidate, list[Stretch]]]]) -> bool:
    """Whether a field that can do without it would get the only mention of another field's value."""
    key = comparable(candidate.value)
    return candidate.field.may_be_absent and len(candidate.mentions) == 1 and any(key in own for own in won.values())


def _claim(marks: bytearray, mentions: list[Stretch]) -> None:
    for start, end in mentions:
        marks[start:end] = b"\1" * (end - start)


def _trees(
    won: dict[Field, dict[Hashable, tuple[Candidate, list[Stretch]]]], absence: dict[Field, float], document: str
) -> dict[Field, Tree | None]:
    def leaf(candidate: Candidate, span: Stretch) -> Leaf:
        is_string = isinstance(candidate.field.shape, String)
        return Leaf(document[span.start : span.end] if is_string else candidate.value, candidate.probability, span)

    singles = [Mentioned(f.path, mentions) for f, own in won.items() if f.array is None for _, mentions in own.values()]
    places = place_quotes(singles, document)
    trees: dict[Field, Tree | None] = {}
    for field, own in won.items():
        if not own:
            empty: Any = None if field.array is None or field.array.least else []
            omitted = empty is None and not field.nullable
            trees[field] = Leaf(empty, absence[field], omitted=omitted) if field.may_be_absent else None
        elif field.array is None:
            [(candidate, _)] = own.values()
            trees[field] = leaf(candidate, places[field.path])
        else:
            items = sorted(
                ((min(mentions), candidate) for candidate, mentions in own.values()), key=lambda pair: pair[0]
            )
            trees[field] = [leaf(candidate, span) for span, candidate in items]
    return trees
