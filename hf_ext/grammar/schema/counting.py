"""How many distinct values a schema offers. Keys and unique items cannot repeat, so there must be enough of them."""

import json
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from hf_ext.grammar import matchers
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.shapes import Array, Claims, Number, Object, Shape, String, Values, identity
from hf_ext.grammar.schema.strings import string_body

_DEPTH = 4


class Tally(NamedTuple):
    least: int  # there are at least so many
    exact: bool = False  # and no more


def takes_any_string(shape: Shape) -> bool:
    """Whether every text begins some string of this shape."""
    return isinstance(shape, String) and not (shape.matches or shape.quote) and shape.most == math.inf


def few_strings(shape: Shape, enough: int) -> list[str] | None:
    """The strings of a shape, or None if there are at least `enough`."""
    if isinstance(shape, Values):
        return shape.values if len(shape.values) < enough else None
    assert isinstance(shape, String)
    if shape.most and not shape.matches:
        return None
    body = string_body(shape, [])
    texts = matchers.few_texts(body, enough) if body else []
    return texts and [json.loads(text) for text in texts]


class Counter:
    """Counts no further than `enough`. `has_spans` says whether the source holds so many quotes of a shape."""

    def __init__(self, logic: Logic, enough: int, has_spans: Callable[[String | Number, int], bool]) -> None:
        self._logic, self._enough, self._has_spans = logic, enough, has_spans

    def values(self, claims: Claims, depth: int = 0) -> Tally:
        total, exact = 0, True
        for shapes in self._logic.union(claims).values():
            listed = {identity(value) for shape in shapes if isinstance(shape, Values) for value in shape.values}
            tallies = [Tally(len(listed), True)] if listed else []
            tallies += [self._shape(shape, depth) for shape in shapes if not isinstance(shape, Values)]
            total += max(tallies, default=Tally(0)).least  # shapes of one type may overlap
            exact = exact and len(tallies) == 1 and tallies[0].exact
        return Tally(self._enough) if total >= self._enough else Tally(total, exact)

    def _shape(self, shape: Shape, depth: int) -> Tally:
        if isinstance(shape, String | Number) and shape.quote:
            return Tally(self._enough) if self._has_spans(shape, self._enough) else Tally(0, True)
        if isinstance(shape, Number):
            return self._numbers(shape)
        if isinstance(shape, String):
            strings = few_strings(shape, self._enough)
            return Tally(self._enough) if strings is None else Tally(len(strings), True)
        if depth == _DEPTH:
            return Tally(1)
        return Tally(self._arrays(shape, depth + 1) if isinstance(shape, Array) else self._objects(shape, depth + 1))

    def _numbers(self, shape: Number) -> Tally:
        (low, _), (high, _) = shape.low, shape.high
        if shape.step is None:
            return Tally(self._enough) if low < high else Tally(int(shape.accepts(low)), True)
        if high - low > 8 * self._enough * shape.step:
            return Tally(self._enough)
        steps = range(Fraction(repr(low)) // shape.step, Fraction(repr(high)) // shape.step + 1)
        values = (index * shape.step for index in steps)
        return Tally(sum(shape.accepts(int(v) if v.denominator == 1 else float(v)) for v in values), True)

    def _arrays(self, shape: Array, depth: int) -> int:
        if shape.counts:
            return 1
        length = int(min(shape.most, max(shape.least, len(shape.prefix)) + self._enough))
        choices = {claims: self.values(claims, depth).least for claims in map(shape.item, range(length))}
        total, product = int(shape.least == 0), 1
        for index in range(length):
            product = min(product * max(0, choices[shape.item(index)] - index * bool(shape.unique)), self._enough)
            total += product * (index + 1 >= shape.least)
        return total

    def _objects(self, shape: Shape, depth: int) -> int:
        assert isinstance(shape, Object)
        free_to_add = shape.most == math.inf and not shape.implies
        if free_to_add and not shape.every:
            return self._enough
        plain = free_to_add and not shape.some and shape.least <= len(shape.required)
        total = 1
        for key in dict.fromkeys([*shape.required, *(dict(shape.named) if plain else ())]):
            if total < self._enough:
                total *= self.values(shape.member(key), depth).least + (key not in shape.required)
        if free_to_add and total < self._enough:
            keys = (f"key {index}" for index in range(self._enough.bit_length()))
            total *= math.prod(1 + self.values(shape.member(key), depth).least for key in keys)
        return total
