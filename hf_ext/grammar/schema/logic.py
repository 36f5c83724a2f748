"""Resolve `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into a plain union of shapes.

Negation is pushed down to single keywords, so whatever is later left unenforced can only admit more values.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from hf_ext.grammar.limits import StepCounter
from hf_ext.grammar.schema import keywords
from hf_ext.grammar.schema.cases import TooManyCases, limit_cases
from hf_ext.grammar.schema.rivals import rivals
from hf_ext.grammar.schema.shapes import (
    ANYTHING,
    NO_VALUE,
    Array,
    Claims,
    Object,
    Shape,
    String,
    Unenforced,
    Union,
    Values,
    both,
    claims_of,
    holds,
    joined,
    meet,
)
from hf_ext.grammar.schema.subschemas import Schema, Subschema
from hf_ext.grammar.schema.unevaluated import restate

_BRANCHES = ("allOf", "anyOf", "oneOf")
_CONDITIONS = ("if", "dependentSchemas", "not", "unevaluatedProperties", "unevaluatedItems")
_MAX_STEPS = 1_500_000
_TOO_COMPLEX = (
    f"The schema is too complex: compiling it passed the limit of {_MAX_STEPS:,} steps. "
    "Split it, or use fewer combinations of oneOf, not and if."
)
_LOOK_DEPTH = 6  # how far into members we look to prove a case empty


class Logic:
    def __init__(self) -> None:
        self.steps = StepCounter(_MAX_STEPS, refusal=_TOO_COMPLEX)
        self._unions: dict[Claims, Union] = {}
        self._open: set[Claims] = set()
        self._empty: dict[Claims, bool] = {}
        self._depth = 0
        # These make subschemas of their own. Making each once keeps the number of claims finite.
        self._passing = functools.cache(keywords.passing)
        self._failing = functools.cache(keywords.failing)
        self._compound_values = functools.cache(keywords.compound_values)
        self._restate = functools.cache(restate)

    def union(self, claims: Claims) -> Union:
        """Exactly the values for which all of `claims` hold, or more where a shape lists an unenforced keyword."""
        if claims not in self._unions:
            self._open.add(claims)
            union = ANYTHING
            for schema, fits in sorted(claims, key=lambda claim: not claim[1]):
                try:
                    union = self._keep(union, schema) if fits else self._drop(union, schema)
                except TooManyCases as error:
                    union = _with_unenforced(union, Unenforced(getattr(schema, "pointer", "#"), error.reason))
            self._open.discard(claims)
            self._unions[claims] = union
        return self._unions[claims]

    def _keep(self, union: Union, schema: Schema) -> Union:
        """The part of `union` that fits `schema`."""
        if isinstance(schema, bool) or not union:
            return union if schema is not False else {}
        self.steps.spend(len(schema) + 1)
        for keyword in schema:
            if (passing := self._passing(schema, keyword)) is not None:
                union = self._meet(union, passing)
        for keyword in schema:
            if keyword in _BRANCHES:
                union = self._apply(union, schema, keyword, True)
            elif keyword == "properties":  # keys are declared in the order of the keywords that name them
                union = _declare(union, tuple(schema[keyword]), finished=False)
        if "properties" in schema and any(keyword in schema for keyword in _BRANCHES):
            union = _declare(union, tuple(schema["properties"]), finished=True)
        for keyword in _CONDITIONS:
            if keyword in schema:
                union = self._apply(union, schema, keyword, True)
        return union

    def _drop(self, union: Union, schema: Schema) -> Union:
        """The part of `union` that does not fit `schema`."""
        if isinstance(schema, bool):
            return {} if schema else union
        return _merge(self._drop_shape({kind: (shape,)}, schema) for kind in union for shape in union[kind])

    def _drop_shape(self, one: Union, subschema: Subschema) -> Union:
        ((kind, (shape,)),) = one.items()
        if isinstance(shape, Values):
            self.steps.spend(10 * len(shape.texts))
            left = [value for value in shape.values if holds((subschema, False), value)]
            return {kind: (dataclasses.replace(Values.of(left), unenforced=shape.unenforced),)} if left else {}
        if not self._prune(self._keep(one, subschema)):
            return one
        failures = []
        for keyword in subschema:
            if keyword in _BRANCHES or keyword in _CONDITIONS:
                failure = self._apply(one, subschema, keyword, False)
            else:
                failure = self._prune(self._meet(one, self._failing(subschema, keyword)))
                for value in self._compound_values(subschema, keyword) if keyword in ("enum", "const") else ():
                    failure = self._drop(failure, value)
            if shape in failure.get(kind, ()):
                return one
            failures.append(failure)
        return _merge(failures)

    def _apply(self, union: Union, subschema: Subschema, keyword: str, fits: bool) -> Union:
        """The part of `union` that passes one keyword with subschemas, or fails it."""
        try:
            return self._passes(union, subschema, keyword) if fits else _merge(self._fails(union, subschema, keyword))
        except TooManyCases as error:
            skipped = Unenforced(subschema.where(keyword), error.reason)
            if keyword == "oneOf" and fits:  # the branches themselves can still be enforced
                union = _merge((self._keep(union, branch) for branch in subschema[keyword]), limited=False)
            return _with_unenforced(union, skipped)

    def _passes(self, union: Union, subschema: Subschema, keyword: str) -> Union:
        value = subschema[keyword]
        match keyword:
            case "allOf":
                return functools.reduce(self._keep, value, union)
            case "anyOf":
                return self._prune(_merge(self._keep(union, branch) for branch in value))
            case "oneOf":
                kept = [self._prune(self._keep(union, branch)) for branch in value]
                return _merge(
                    functools.reduce(self._drop, (value[index] for index in indices), own)
                    for own, indices in zip(kept, rivals(kept, self._listed), strict=True)
                )
            case "not":
                return self._drop(union, value)
            case "if" if "then" in subschema or "else" in subschema:
                passed = self._keep(self._keep(union, value), subschema.get("then", True))
                return self._prune(_merge([passed, self._keep(self._drop(union, value), subschema.get("else", True))]))
            case "if":
                return union
            case "dependentSchemas":
                for key, schema in value.items():
                    plain = isinstance(schema, Subschema) and schema.keys() == {"required"}
                    if plain and subschema.get("properties", {}).keys() >= {key, *schema["required"]}:
                        # The grammar remembers these as it goes. As cases, ten would make a thousand.
                        implies = tuple((key, needed) for needed in schema["required"])
                        shape = Object(implies=implies, implies_where=subschema.where(keyword))
                        union = self._meet(union, {**ANYTHING, "object": (shape,)})
                        continue
                    absent = self._meet(union, {**ANYTHING, "object": (Object(named=((key, NO_VALUE),)),)})
                    union = self._prune(_merge([absent, self._keep(self._having(union, key), schema)]))
                return union
        return self._keep(union, self._restate(subschema, keyword))

    def _fails(self, union: Union, subschema: Subschema, keyword: str) -> Iterator[Union]:
        value = subschema[keyword]
        match keyword:
            case "allOf":
                yield from (self._drop(union, part) for part in value)
            case "anyOf":
                yield functools.reduce(self._drop, value, union)
            case "oneOf":
                yield functools.reduce(self._drop, value, union)
                for index, branch in enumerate(value):
                    kept = self._keep(union, branch)
                    yield from (self._prune(self._keep(kept, other)) for other in value[:index])
            case "not":
                yield self._prune(self._keep(union, value))
            case "if":
                yield self._drop(self._prune(self._keep(union, value)), subschema.get("then", True))
                yield self._drop(self._drop(union, value), subschema.get("else", True))
            case "dependentSchemas":
                yield from (self._drop(self._having(union, key), schema) for key, schema in value.items())
            case _:
                yield self._drop(union, self._restate(subschema, keyword))

    def _listed(self, claims: Claims) -> list[Any] | None:
        """The values of `claims`, if they are known to be a list."""
        self._is_empty(claims)  # works out its union, unless that would recurse
        shapes = [shape for shapes in self._unions.get(claims, ANYTHING).values() for shape in shapes]
        listed = [shape for shape in shapes if isinstance(shape, Values)]
        return [value for shape in listed for value in shape.values] if len(listed) == len(shapes) else None

    def _having(self, union: Union, key: str) -> Union:
        return self._meet(union, {"object": (Object(required=(key,)),)})

    def _meet(self, first: Union, second: Union) -> Union:
        union = {}
        for kind, shapes in first.items():
            others = second.get(kind, ())
            if others is ANYTHING[kind] or shapes is ANYTHING[kind]:
                met = shapes if others is ANYTHING[kind] else others
            else:
                self.steps.spend(sum(map(_weight, shapes)) * len(others) + sum(map(_weight, others)) * len(shapes))
                met = tuple(found for shape in shapes for other in others if (found := meet(shape, other)))
            if met:
                union[kind] = met
        return union

    def _prune(self, union: Union) -> Union:
        kept = {kind: tuple(shape for shape in shapes if not self._is_void(shape)) for kind, shapes in union.items()}
        return {kind: shapes for kind, shapes in kept.items() if shapes}

    def _is_void(self, shape: Shape) -> bool:
        """Whether the shape is sure to hold no value. Missing one costs only time."""
        if isinstance(shape, Object):
            self.steps.spend(_weight(shape))
            return any(self._is_empty(shape.member(key)) for key in shape.required) or any(
                self._is_empty(both(value, every.value))
                for keys, value, _ in shape.some
                for every in shape.every
                if every.keys == keys
            )
        if isinstance(shape, Array):
            slots = [*shape.prefix, shape.rest]
            return any(map(self._is_empty, slots[: shape.least])) or any(
                all(self._is_empty(both(slot, claims_of(count.schema, count.fits))) for slot in slots)
                for count in shape.counts
                if count.least
            )
        return False

    def _is_empty(self, claims: Claims) -> bool:
        if claims not in self._empty:
            if claims in self._open or self._depth > _LOOK_DEPTH:
                return claims == NO_VALUE
            self._empty[claims] = False  # the answer that a recursive schema gets about itself
            self._depth += 1
            try:
                self._empty[claims] = not self._prune(self.union(claims))
            finally:
                self._depth -= 1
        return self._empty[claims]


def _weight(shape: Shape) -> int:
    if isinstance(shape, Object):
        return 2 + (len(shape.named) + len(shape.required)) // 4
    if isinstance(shape, Values):
        return 1 + len(shape.texts) // 2
    return 1 + (len(shape.excluded) // 64 if isinstance(shape, String) else 0)


def _with_unenforced(union: Union, skipped: Unenforced) -> Union:
    return {
        kind: tuple(dataclasses.replace(shape, unenforced=joined(shape.unenforced, (skipped,))) for shape in shapes)
        for kind, shapes in union.items()
    }


def _merge(unions: Iterable[Union], *, limited: bool = True) -> Union:
    merged: dict[str, dict[Shape, None]] = {}
    for union in unions:
        for kind, shapes in union.items():
            merged.setdefault(kind, {}).update(dict.fromkeys(shapes))
            if limited and kind in ("array", "object"):
                limit_cases(len(merged[kind]))
    return {kind: tuple(shapes) for kind, shapes in merged.items()}


def _declare(union: Union, keys: tuple[str, ...], *, finished: bool) -> Union:
    """Add a subschema's own keys to the orders. Once its branches are in too, move them to the front and the back."""

    def declared(shape: Shape) -> Shape:
        if not isinstance(shape, Object):
            return shape
        written, first, last = shape.orders
        if finished:
            own = set(keys)
            orders = (written, joined(keys, first), tuple(key for key in last if key not in own) + keys)
        else:
            orders = (joined(written, keys), joined(first, keys), joined(last, keys))
        return dataclasses.replace(shape, orders=orders)

    return {**union, "object": tuple(map(declared, union["object"]))} if "object" in union else union
