"""Compile JSON schemas and Python types for llguidance, and validate what comes out."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jsonschema
import pydantic
import referencing

from hf_ext.grammar import engine

_WHITESPACE: dict[str, dict[str, Any]] = {
    "fixed": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False},
    "flexible": {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,20}"},
}


@dataclass(frozen=True)
class CompiledSchema:
    spec: engine.Spec  # known to compile
    parse: Callable[[str], Any]  # JSON text to its value; raises ValueError with the reason if it is invalid


def compile_schema(schema_or_type: Any, *, whitespace: str = "fixed") -> CompiledSchema:
    if whitespace not in _WHITESPACE:
        raise ValueError(f'whitespace must be "fixed" or "flexible", got {whitespace!r}.')
    parse: Callable[[str], Any]
    if schema_or_type is None or isinstance(schema_or_type, dict):
        schema = schema_or_type or {}
        validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())

        def parse(text: str) -> Any:
            value = json.loads(text)
            if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
                raise ValueError(f"{error.json_path}: {error.message}")
            return value
    else:
        adapter = pydantic.TypeAdapter(schema_or_type)
        schema, parse = adapter.json_schema(), adapter.validate_json
    spec = {"json_schema": {**schema, "x-guidance": _WHITESPACE[whitespace]}}
    engine.check(engine.serialise([spec]))
    return CompiledSchema(spec, parse)
