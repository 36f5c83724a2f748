"""Judge finished output against the whole schema, whatever the grammar enforced."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
from jsonschema import ValidationError

from hf_ext.grammar.schema.formats import has_format
from hf_ext.grammar.schema.patterns import Pattern
from hf_ext.grammar.schema.subschemas import Schema, Subschema

Errors = Iterator[ValidationError]


def exact(number: float) -> Fraction:
    """The number as it was written: 0.07 is a multiple of 0.01, though their floats disagree."""
    return Fraction(repr(number))


def _multiple_of(validator: Any, step: float, value: Any, subschema: Subschema) -> Errors:
    if validator.is_type(value, "number") and exact(value) % exact(step):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _format(validator: Any, name: str, value: Any, subschema: Subschema) -> Errors:
    if isinstance(value, str) and not has_format(value, name):
        yield ValidationError(f"{value!r} is not a valid {name}")


# jsonschema's own three pattern keywords match with no time limit.
def _pattern(validator: Any, pattern: Pattern, value: Any, subschema: Subschema) -> Errors:
    if isinstance(value, str) and not pattern.matches(value):
        yield ValidationError(f"{value!r} does not match {pattern.source!r}")


def _pattern_properties(validator: Any, schemas: dict[Pattern, Schema], value: Any, subschema: Subschema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, schema in schemas.items():
            if pattern.matches(key):
                yield from validator.descend(value[key], schema, path=key)


def _additional_properties(validator: Any, schema: Schema, value: Any, subschema: Subschema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        if key in subschema.get("properties", ()) or any(
            known.matches(key) for known in subschema.get("patternProperties", ())
        ):
            continue
        if schema is False:
            yield ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], schema, path=key)


_Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator,
    {
        "additionalProperties": _additional_properties,
        "format": _format,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
    },
)


def is_valid(schema: Schema, value: Any) -> bool:
    return _Validator(schema).is_valid(value)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def parse(schema: Schema, text: str) -> Any:
    """The value of JSON `text`. Raises `ValueError` with the reason if it does not fit `schema`."""
    try:
        try:
            value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        except ValueError as error:
            raise ValueError(f"The output is not JSON: {error}") from None
        failure = jsonschema.exceptions.best_match(_Validator(schema).iter_errors(value))
    except RecursionError:
        raise ValueError("The output is nested too deeply to be validated.") from None
    if failure:
        raise ValueError(f"{failure.json_path}: {failure.message} ({failure.validator or 'false'})")
    return value
