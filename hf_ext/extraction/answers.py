"""Read the answers that users give, as examples or to score against, into JSON data of the schema's types."""

import dataclasses
import enum
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pydantic
from pydantic_core import PydanticSerializationError, to_jsonable_python

from hf_ext.extraction.fields import Division
from hf_ext.grammar.schema.shapes import NO_VALUE, Array, Claims, Number, Object, String, Values
from hf_ext.sources.numerals import Numeral, find_numerals, json_number

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_answer(answer: object, division: Division) -> Any:
    """Cells of a table are text, and may be empty or NaN. A list in one is JSON, or parted by semicolons or lines."""
    try:
        data = to_jsonable_python(unpacked(answer), inf_nan_mode="null", fallback=_plain)
    except PydanticSerializationError as error:
        raise TypeError(f"It must be an instance of the schema, or a dict: {error}") from None
    return _conformed(data, division.root, division, "The answer")


def unpacked(value: Any) -> Any:
    """An instance as dicts and lists, under the keys that its schema has. Pydantic would dump it under others."""
    if isinstance(value, pydantic.RootModel):
        return unpacked(value.root)
    if isinstance(value, pydantic.BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        fields = getattr(type(value), "__pydantic_fields__", dict.fromkeys(names))
        members = {_key(name, info): getattr(value, name) for name, info in fields.items()}
        return unpacked(members | (getattr(value, "model_extra", None) or {}))
    if isinstance(value, Mapping):
        return {key: unpacked(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(unpacked, value))
    return value.value if isinstance(value, enum.Enum) else value


def _key(name: str, info: Any) -> str:
    alias = getattr(info, "validation_alias", None)
    return next((choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)), name)


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' empty cells
        return None
    raise TypeError(f"it holds a {type(value).__name__}.")


def _conformed(value: Any, claims: Claims, division: Division, name: str) -> Any:
    shapes = division.shapes(claims)
    is_blank = value is None or value != value or (isinstance(value, str) and not value.strip())
    if (
        value == ""
        and not division.is_nullable(claims)
        and any(isinstance(s, String) and s.accepts("") for s in shapes)
    ):
        return value
    if is_blank:
        return [] if shapes and all(isinstance(s, Array) for s in shapes) and not division.is_nullable(claims) else None
    if any(isinstance(s, Number) for s in shapes) and all(
        isinstance(s, Number) or getattr(s, "matches", ()) for s in shapes
    ):
        shapes = (
            [next(s for s in shapes if isinstance(s, Number))] if find_numerals(str(value)) else shapes
        )  # a Decimal
    only = shapes[0] if len(shapes) == 1 else None
    if isinstance(value, str) and isinstance(only, Array | Object):
        value = _parsed(value, isinstance(only, Array))
    if isinstance(only, Object):
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be an object, got {value!r:.80}.")
        return _members(value, only, division)
    if isinstance(only, Array):
        items = value if isinstance(value, list) else [value]
        return [_conformed(item, only.item(index), division, name) for index, item in enumerate(items)]
    if isinstance(only, Number) and isinstance(value, str):
        if not (numerals := find_numerals(value)) or not _is_one(numerals):
            raise ValueError(f"{name} must be one number, got {value!r:.80}.")
        return json_number(max(numerals, key=lambda numeral: numeral.end - numeral.start).readings[0])
    if isinstance(only, String) and type(value) in (int, float):
        return str(json_number(Decimal(repr(value))))
    if isinstance(only, Values) and isinstance(value, str) and not only.accepts(value):
        flag = _FLAGS.get(value.strip().lower())
        return next((v for v in only.values if v is flag or str(v).lower() == value.strip().lower()), value)
    return value


def _parsed(cell: str, is_list: bool) -> Any:
    try:
        parsed = json.loads(cell)
    except ValueError:
        parsed = None
    if isinstance(parsed, list | dict) or not is_list:
        return cell if parsed is None else parsed
    return [item.strip() for item in re.split(r"[;\n]", cell) if item.strip()]


def _members(value: dict[str, Any], shape: Object, division: Division) -> dict[str, Any]:
    """A key may be a path with dots, as a column of `to_pandas()` is."""
    named, nested = dict(shape.named), dict[str, Any]()
    for key, inner in value.items():
        outer, _, rest = key.partition(".")
        if key in named or outer not in named:
            nested[key] = inner
        else:
            nested.setdefault(outer, {})[rest] = inner
    for key in nested:
        if key not in named and (named or shape.member(key) == NO_VALUE):
            raise ValueError(f"The schema has no field {key[:80]!r}. Its fields are: {', '.join(named)}.")
    keys = [*named, *(key for key in nested if key not in named)]
    return {key: _conformed(nested.get(key), shape.member(key), division, repr(key)) for key in keys}


def _is_one(numerals: list[Numeral]) -> bool:
    """`1 234` has three: itself and its parts."""
    return (numerals[0].start, max(numeral.end for numeral in numerals)) in (numeral[:2] for numeral in numerals)
