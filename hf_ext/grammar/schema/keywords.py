"""The shapes that pass, and the shapes that fail, each keyword that looks at a value directly."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from hf_ext.grammar.schema.shapes import (
    ANYTHING,
    NO_VALUE,
    Array,
    Count,
    Match,
    Members,
    Number,
    Object,
    OtherKeys,
    Shape,
    String,
    Union,
    Values,
    claims_of,
)
from hf_ext.grammar.schema.subschemas import Subschema
from hf_ext.grammar.schema.validation import exact

_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_KIND_OF_SHAPE = {Number: "number", String: "string", Array: "array", Object: "object"}
_SIZED: dict[str, type[String | Array | Object]] = {"Length": String, "Items": Array, "Properties": Object}
_SIZES = {end + what for end in ("min", "max") for what in _SIZED}
_ONE = Fraction(1)


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "object")


def passing(subschema: Subschema, keyword: str) -> Union | None:
    """None if the keyword restricts nothing by itself."""
    value = subschema[keyword]
    if keyword == "type":
        union = {kind: ANYTHING[kind] for kind in value if kind != "integer"}
        return {"number": (Number(integer=True, step=_ONE),), **union} if "integer" in value else union
    if keyword in ("enum", "const"):
        return {kind: (Values.of(values),) for kind, values in _by_kind(subschema, keyword).items()}
    if keyword == "x-quote" and value:  # it has no failing shapes: to `not` and `oneOf`, it is an annotation
        where = subschema.where(keyword)
        return {**ANYTHING, "string": (String(least=1, quote=where),), "number": (Number(quote=where),)}
    shape = _passing_shape(subschema, keyword, value, subschema.where(keyword))
    return {**ANYTHING, _KIND_OF_SHAPE[type(shape)]: (shape,)} if shape else None


def failing(subschema: Subschema, keyword: str) -> Union:
    """For `enum` and `const`, this still holds their arrays and objects: see `compound_values`."""
    value, where = subschema[keyword], subschema.where(keyword)
    if keyword == "type":
        union = {kind: shapes for kind, shapes in ANYTHING.items() if kind not in value}
        if "integer" in value and "number" in union:
            union["number"] = (Number(off_steps=((_ONE, where),)),)
        return union
    if keyword in ("enum", "const"):
        others = {kind: _other_values(kind, values) for kind, values in _by_kind(subschema, keyword).items()}
        return {kind: shapes for kind, shapes in (ANYTHING | others).items() if shapes}
    shapes = tuple(_failing_shapes(subschema, keyword, value, where))
    return {_KIND_OF_SHAPE[type(shapes[0])]: shapes} if shapes else {}


def compound_values(subschema: Subschema, keyword: str) -> list[Subschema]:
    """A subschema for each array and object of an `enum` or `const`, which can be negated part by part."""

    def const(value: Any) -> Subschema:
        return Subschema(subschema.pointer, {"const": value})

    values = _by_kind(subschema, keyword)
    spelled = [
        {"type": ["array"], "minItems": len(v), "maxItems": len(v), "prefixItems": [*map(const, v)]}
        for v in values.get("array", ())
    ] + [
        {"type": ["object"], "required": [*v], "maxProperties": len(v), "properties": {k: const(v[k]) for k in v}}
        for v in values.get("object", ())
    ]
    return [Subschema(subschema.pointer, keywords) for keywords in spelled]


def _by_kind(subschema: Subschema, keyword: str) -> dict[str, list[Any]]:
    kinds: dict[str, list[Any]] = {}
    for value in subschema["enum"] if keyword == "enum" else [subschema["const"]]:
        kinds.setdefault(kind_of(value), []).append(value)
    return kinds


def _other_values(kind: str, values: list[Any]) -> tuple[Shape, ...]:
    if kind == "null":
        return ()
    if kind == "boolean":
        return tuple(Values.of([other]) for other in (True, False) if other not in values)
    if kind == "string":
        return (String(excluded=frozenset(values)),)
    if kind == "number":
        edges = sorted(set(values))
        lows = [Number.low, *((edge, True) for edge in edges)]
        highs = [*((edge, False) for edge in edges), Number.high]
        return tuple(Number(low=low, high=high) for low, high in zip(lows, highs, strict=True))
    return ANYTHING[kind]


def _sized(keyword: str, where: str, **bounds: Any) -> Shape:
    shape = _SIZED[keyword[3:]]
    return Object(size_where=where, **bounds) if shape is Object else shape(**bounds)


def _members(subschema: Subschema, keyword: str, fits: bool) -> tuple[Members, ...]:
    value, where = subschema[keyword], subschema.where(keyword)
    if keyword == "propertyNames":
        return (Members((value, False), NO_VALUE if fits else (), where),)
    if keyword == "patternProperties":
        pairs = [(Subschema(where, {"pattern": pattern}), schema) for pattern, schema in value.items()]
    else:
        pairs = [
            (
                OtherKeys(subschema.pointer, subschema.get("properties", ()), subschema.get("patternProperties", ())),
                value,
            )
        ]
    return tuple(Members((keys, True), claims_of(schema, fits), where) for keys, schema in pairs if claims_of(schema))


def _contains(subschema: Subschema) -> Count:
    least, most = subschema.get("minContains", 1), subschema.get("maxContains", math.inf)
    return Count(subschema["contains"], True, 0, least, most, subschema.where("contains"))


def _passing_shape(subschema: Subschema, keyword: str, value: Any, where: str) -> Shape | None:
    match keyword:
        case "properties":
            return Object(named=tuple((key, claims_of(schema)) for key, schema in value.items()))
        case "required":
            return Object(required=tuple(value))
        case "additionalProperties" | "patternProperties" | "propertyNames":
            return Object(every=_members(subschema, keyword, True))
        case "items":
            return Array(prefix=((),) * len(subschema.get("prefixItems", ())), rest=claims_of(value))
        case "prefixItems":
            return Array(prefix=tuple(map(claims_of, value)))
        case "contains":
            return Array(counts=(_contains(subschema),))
        case "uniqueItems" if value:
            return Array(unique=((True, where),))
        case "pattern" | "format":
            return String(matches=(Match(value, True, where),))
        case "minimum" | "exclusiveMinimum":
            return Number(low=(value, keyword != "minimum"))
        case "maximum" | "exclusiveMaximum":
            return Number(high=(value, keyword == "maximum"))
        case "multipleOf":
            return Number(step=exact(value), step_where=where)
        case _ if keyword in _SIZES:
            return _sized(keyword, where, **{"least" if keyword.startswith("min") else "most": value})
    return None


def _failing_shapes(subschema: Subschema, keyword: str, value: Any, where: str) -> Iterator[Shape]:
    match keyword:
        case "properties":
            for key, schema in value.items():
                if claims_of(schema):
                    yield Object(named=((key, claims_of(schema, False)),), required=(key,))
        case "required":
            yield from (Object(named=((key, NO_VALUE),)) for key in value)
        case "additionalProperties" | "patternProperties" | "propertyNames":
            yield from (Object(some=(members,)) for members in _members(subschema, keyword, False))
        case "items" if claims_of(value):
            yield Array(counts=(Count(value, False, len(subschema.get("prefixItems", ())), 1, math.inf, where),))
        case "prefixItems":
            for index, schema in enumerate(value):
                yield Array(least=index + 1, prefix=((),) * index + (claims_of(schema, False),))
        case "contains":
            count = _contains(subschema)
            if count.least:
                yield Array(counts=(count._replace(least=0, most=count.least - 1),))
            if count.most < math.inf:
                yield Array(counts=(count._replace(least=int(count.most) + 1, most=math.inf),))
        case "uniqueItems" if value:
            yield Array(least=2, unique=((False, where),))
        case "pattern" | "format":
            yield String(matches=(Match(value, False, where),))
        case "minimum" | "exclusiveMinimum":
            yield Number(high=(value, keyword != "minimum"))
        case "maximum" | "exclusiveMaximum":
            yield Number(low=(value, keyword == "maximum"))
        case "multipleOf":
            yield Number(off_steps=((exact(value), where),))
        case _ if keyword in _SIZES and keyword.startswith("max"):
            yield _sized(keyword, where, least=value + 1)
        case _ if keyword in _SIZES and value:
            yield _sized(keyword, where, most=value - 1)
