"""Sets of JSON values that a grammar can spell, and their intersections.

A shape holds values of one JSON type. It names the schemas of its items and members, and does not expand
them, so recursive schemas have finitely many shapes.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from hf_ext.grammar.schema.formats import has_format
from hf_ext.grammar.schema.patterns import Pattern
from hf_ext.grammar.schema.subschemas import Schema, Subschema
from hf_ext.grammar.schema.validation import exact, is_valid

T = TypeVar("T")

Claim = tuple[Schema, bool]  # a value fits this schema, or with False, does not
Claims = tuple[Claim, ...]  # all of these claims
NO_VALUE: Claims = ((False, True),)


def claims_of(schema: Schema, fits: bool = True) -> Claims:
    while isinstance(schema, Subschema) and len(schema) == 1 and len(schema.get("allOf", ())) == 1:
        schema = schema["allOf"][0]  # every reference to a definition shares its grammar
    if isinstance(schema, Subschema) and schema:
        return ((schema, fits),)
    return () if (schema is not False) == fits else NO_VALUE


def joined(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def both(first: Claims, second: Claims) -> Claims:
    claims = joined(first, second)
    if len(claims) > 1 and (NO_VALUE[0] in claims or len(dict(claims)) < len(claims)):
        return NO_VALUE
    return claims


class OtherKeys(Subschema):
    """The keys that are none of `names` and match none of `patterns`."""

    def __init__(self, pointer: str, names: Iterable[str], patterns: Iterable[Pattern]) -> None:
        self.names, self.patterns = frozenset(names), tuple(patterns)
        known = [Subschema(pointer, {"enum": sorted(self.names)})]
        known += [Subschema(f"{pointer}/patternProperties", {"pattern": pattern}) for pattern in self.patterns]
        super().__init__(pointer, {"not": Subschema(pointer, {"anyOf": known})})


def holds(claim: Claim, value: Any) -> bool:
    schema, fits = claim
    if isinstance(schema, OtherKeys) and isinstance(
        value, str
    ):  # asked of every declared key, so it skips the validator
        return fits != (value in schema.names or any(pattern.matches(value) for pattern in schema.patterns))
    return is_valid(schema, value) == fits


def _all_hold(claims: Claims, value: Any) -> bool:
    return all(holds(claim, value) for claim in claims)


class Unenforced(NamedTuple):
    """A keyword that the grammar does not enforce."""

    where: str
    reason: str


@dataclass(frozen=True)
class Shape:
    unenforced: tuple[Unenforced, ...] = ()

    def meet(self, other: Any) -> "Shape | None":
        """The values in both, or None if there are plainly none."""
        raise NotImplementedError

    def accepts(self, value: Any) -> bool:
        raise NotImplementedError


def identity(value: Any) -> str:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key!r}:{identity(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(identity, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


@dataclass(frozen=True)
class Values(Shape):
    texts: tuple[str, ...] = ()  # as JSON, so that the shape can be hashed

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Values":
        return cls(texts=tuple({identity(value): json.dumps(value, ensure_ascii=False) for value in values}.values()))

    @functools.cached_property
    def values(self) -> list[Any]:
        return json.loads(f"[{','.join(self.texts)}]")

    @functools.cached_property
    def _identities(self) -> set[str]:
        return set(map(identity, self.values))

    def accepts(self, value: Any) -> bool:
        return identity(value) in self._identities

    def meet(self, other: Shape) -> "Values | None":
        texts = tuple(text for text, value in zip(self.texts, self.values, strict=True) if other.accepts(value))
        unenforced = joined(self.unenforced, other.unenforced)
        if isinstance(other, String | Number) and other.quote:
            unenforced = joined(
                unenforced, (Unenforced(other.quote, "a quote cannot also be one of an enum's values"),)
            )
        return Values(unenforced, texts) if texts else None


@dataclass(frozen=True)
class Number(Shape):
    low: tuple[float, bool] = (-math.inf, False)  # with whether it is excluded
    high: tuple[float, bool] = (math.inf, True)  # with whether it is included, so that min() picks the tighter
    integer: bool = False
    step: Fraction | None = None
    step_where: str = ""
    off_steps: tuple[tuple[Fraction, str], ...] = ()  # it is a multiple of none of these
    quote: str = ""  # where `x-quote` stands, if the source must have the number

    def _within(self, value: float | Fraction) -> bool:
        return self.low <= (value, False) and (value, True) <= self.high

    def accepts(self, value: Any) -> bool:
        on_step = self.step is None or exact(value) % self.step == 0
        return self._within(value) and on_step and all(exact(value) % step for step, _ in self.off_steps)

    def meet(self, other: "Number") -> "Number | None":
        step = self.step or other.step
        if self.step and other.step:
            step = self.step * (other.step / self.step).numerator
        low, high = max(self.low, other.low), min(self.high, other.high)
        off_steps = joined(self.off_steps, other.off_steps)
        if low[0] > high[0] or (low[0] == high[0] and (low[1] or not high[1])):
            return None
        if step and any(step % off == 0 for off, _ in off_steps):
            return None
        where = self.step_where or other.step_where
        integer, quote = self.integer or other.integer, self.quote or other.quote
        return Number(joined(self.unenforced, other.unenforced), low, high, integer, step, where, off_steps, quote)


@dataclass(frozen=True)
class Sized(Shape):
    least: int = 0
    most: float = math.inf

    def _meet(self, other: "Sized", **fields: Any) -> Any:
        least, most = max(self.least, other.least), min(self.most, other.most)
        return type(self)(joined(self.unenforced, other.unenforced), least, most, **fields) if least <= most else None


class Match(NamedTuple):
    test: Pattern | str  # a pattern, or the name of a format
    fits: bool
    where: str

    def accepts(self, text: str) -> bool:
        found = self.test.matches(text) if isinstance(self.test, Pattern) else has_format(text, self.test)
        return found == self.fits


@dataclass(frozen=True)
class String(Sized):
    matches: tuple[Match, ...] = ()
    excluded: frozenset[str] = frozenset()
    quote: str = ""  # where `x-quote` stands, if the string must be a span of the source

    def accepts(self, value: Any) -> bool:
        plain = self.least <= len(value) <= self.most and value not in self.excluded
        return plain and all(match.accepts(value) for match in self.matches)

    def meet(self, other: "String") -> "String | None":
        matches = {match[:2]: match for match in other.matches + self.matches}
        if any((test, not fits) in matches for test, fits in matches):
            return None
        excluded, quote = self.excluded | other.excluded, self.quote or other.quote
        return self._meet(other, matches=tuple(matches.values()), excluded=excluded, quote=quote)


class Count(NamedTuple):
    """From index `start` on, between `least` and `most` items fit `schema` (or do not)."""

    schema: Schema
    fits: bool
    start: int
    least: int
    most: float
    where: str


@dataclass(frozen=True)
class Array(Sized):
    prefix: tuple[Claims, ...] = ()
    rest: Claims = ()
    counts: tuple[Count, ...] = ()
    unique: tuple[tuple[bool, str], ...] = ()  # (False, where) asks for a repeated item

    def item(self, index: int) -> Claims:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def accepts(self, value: Any) -> bool:
        distinct = len(set(map(identity, value))) == len(value)
        return (
            self.least <= len(value) <= self.most
            and all(wanted == distinct for wanted, _ in self.unique)
            and all(_all_hold(self.item(index), item) for index, item in enumerate(value))
            and all(
                least <= sum(holds((schema, fits), item) for item in value[start:]) <= most
                for schema, fits, start, least, most, _ in self.counts
            )
        )

    def meet(self, other: "Array") -> "Array | None":
        unique = joined(self.unique, other.unique)
        if len(dict(unique)) > 1:
            return None
        prefix = tuple(both(self.item(i), other.item(i)) for i in range(max(len(self.prefix), len(other.prefix))))
        counts = joined(self.counts, other.counts)
        return self._meet(other, prefix=prefix, rest=both(self.rest, other.rest), counts=counts, unique=unique)


class Members(NamedTuple):
    """The members whose key fits `keys`, and what is claimed of their values."""

    keys: Claim
    value: Claims
    where: str


@dataclass(frozen=True)
class Object(Sized):
    named: tuple[tuple[str, Claims], ...] = ()
    required: tuple[str, ...] = ()
    every: tuple[Members, ...] = ()
    some: tuple[Members, ...] = ()  # at least one such member exists
    implies: tuple[tuple[str, str], ...] = ()  # pairs of declared keys: the first needs the second
    # Declared keys, in up to three orders where schemas are combined: as written, outer first and outer last.
    orders: tuple[tuple[str, ...], ...] = dataclasses.field(default=((), (), ()), compare=False)
    size_where: str = dataclasses.field(default="", compare=False)
    implies_where: str = dataclasses.field(default="", compare=False)

    @functools.cached_property
    def _named(self) -> dict[str, Claims]:
        return dict(self.named)

    def member(self, key: str) -> Claims:
        claims = self._named.get(key, ())
        for members in self.every:
            if holds(members.keys, key):
                claims = both(claims, members.value)
        return claims

    def accepts(self, value: Any) -> bool:
        return (
            self.least <= len(value) <= self.most
            and all(key in value for key in self.required)
            and all(needed in value for key, needed in self.implies if key in value)
            and all(_all_hold(self.member(key), inner) for key, inner in value.items())
            and all(any(holds(keys, k) and _all_hold(claims, value[k]) for k in value) for keys, claims, _ in self.some)
        )

    def meet(self, other: "Object") -> "Object | None":
        named = dict(self.named)
        for key, claims in other.named:
            named[key] = both(named.get(key, ()), claims)
        required = joined(self.required, other.required)
        if len(required) > min(self.most, other.most) or any(named.get(key) == NO_VALUE for key in required):
            return None
        return self._meet(
            other,
            named=tuple(named.items()),
            required=required,
            every=joined(self.every, other.every),
            some=joined(self.some, other.some),
            implies=joined(self.implies, other.implies),
            implies_where=self.implies_where or other.implies_where,
            orders=tuple(map(joined, self.orders, other.orders)),
            size_where=other.size_where if other.least > self.least else self.size_where or other.size_where,
        )


Union = dict[str, tuple[Shape, ...]]  # by JSON type; a type with no values is left out

ANYTHING: Union = {
    "null": (Values.of([None]),),
    "boolean": (Values.of([True, False]),),
    "number": (Number(),),
    "string": (String(),),
    "array": (Array(),),
    "object": (Object(),),
}


def meet(first: Shape, second: Shape) -> Shape | None:
    return second.meet(first) if isinstance(second, Values) and not isinstance(first, Values) else first.meet(second)
