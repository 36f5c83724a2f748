"""Read a hand-written schema as it was meant. To JSON Schema, a slip is an unknown keyword and allows anything."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from jsonschema import Draft3Validator, Draft7Validator, Draft201909Validator, Draft202012Validator

from hf_ext.grammar.errors import GrammarError

_DRAFTS = (Draft3Validator, Draft7Validator, Draft201909Validator, Draft202012Validator)
_CONSTRAINTS = {keyword for draft in _DRAFTS for keyword in draft.VALIDATORS}
_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "deprecated", "readOnly", "writeOnly"}
_TYPE_NAME = re.compile(
    r"(?i)(string|str|text|number|float|integer|int|boolean|bool|array|list|object|dict|date)\b.{0,30}"
)

# As Python and pydantic spell them.
_RESPELLED = {re.sub("[A-Z]", r"_\g<0>", name).lower(): name for name in _CONSTRAINTS if not name.islower()}
_RESPELLED |= {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_RESPELLED |= {"x_quote": "x-quote"}
_OF_LISTS = {"minLength": "minItems", "maxLength": "maxItems"}

_DESCRIBES = {"description", "properties", "type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
_STRUCTURE = ("properties", "patternProperties", "additionalProperties", "$ref", "allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INNER = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def read_as_meant(schema: Any) -> Any:
    """`schema` is JSON data of bounded depth, and is changed in place."""
    if isinstance(schema, dict):
        _check_constrains(schema)
        _mend(schema, is_plain=True)
    return schema


def _check_constrains(schema: dict[str, Any]) -> None:
    advice = 'Describe an object as {"type": "object", "properties": {"name": {"type": "string"}}}.'
    known = {*_CONSTRAINTS, *_RESPELLED, *_ANNOTATIONS}
    unknown = [key for key in schema if key not in known and not key.startswith(("$", "x-"))]
    has_structure = schema.get("type") == "object" or not schema.keys().isdisjoint(_STRUCTURE)
    # A field may well be called items, format or type.
    is_odd = len(unknown) > ("type" in schema) or (len(schema) > 1 and schema.keys() <= _ANNOTATIONS)
    if is_odd and not has_structure and all(map(_names_a_type, schema.values())):
        raise GrammarError(f"The schema lists its fields at the top, where they would not be enforced. {advice}")
    keywords = schema.keys() & {*_CONSTRAINTS, *_RESPELLED}
    if unknown and (not keywords or (keywords == {"type"} and has_structure and _names_a_type(schema[unknown[0]]))):
        message = f"The schema allows any fields, because JSON Schema has no keyword {unknown[0]!r}. {advice}"
        warnings.warn(message, stacklevel=4)


def _names_a_type(value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(value) and (_names_a_type(value.get("type")) or all(map(_names_a_type, value.values())))
    if isinstance(value, list):
        return bool(value) and _names_a_type(value[0])
    return isinstance(value, str) and _TYPE_NAME.fullmatch(value) is not None


def _describes_a_record(schema: dict[str, Any]) -> bool:
    """Whether it describes each of its fields, and says nothing else."""
    if not isinstance(fields := schema.get("properties"), dict) or not fields:
        return False
    typed = (isinstance(field, dict) and field.keys() & _DESCRIBES for field in fields.values())
    return all(typed) and schema.keys() & _CONSTRAINTS <= {"type", "properties", "required", "additionalProperties"}


def _mend(schema: Any, is_plain: bool) -> None:
    """`is_plain` says that only records and lists lead here. Elsewhere, a missing type may well be meant."""
    if not isinstance(schema, dict):
        return
    for written in [key for key in schema if key in _RESPELLED]:
        name = _RESPELLED[written]
        name = _OF_LISTS.get(name, name) if schema.get("type") == "array" else name
        if name not in schema and not isinstance(schema[written], str | None):
            schema[name] = schema.pop(written)
    is_record = _describes_a_record(schema)
    if is_plain and is_record:
        schema.setdefault("type", "object")
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            value = list(value.values())
        leads_on = is_record and key == "properties" if key != "items" else schema.get("type") == "array"
        for inner in (value if isinstance(value, list) else [value]) if key in (*_BY_NAME, *_INNER) else ():
            _mend(inner, is_plain and leads_on)
