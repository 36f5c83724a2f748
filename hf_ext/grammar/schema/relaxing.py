"""A schema without its bounds. What only this allows is what a bound has kept the model from writing."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.subschemas import Schema, Subschema
from hf_ext.grammar.schema.translate import translate
from hf_ext.grammar.style import Style

NUMBER_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf")
BOUNDS = (*NUMBER_BOUNDS, "minLength", "maxLength", "minItems", "maxItems", "uniqueItems")

# Under `not` and `if`, fewer bounds could allow less.
_APPLIED = ("allOf", "anyOf", "oneOf", "then", "else", "dependentSchemas")
_INNER = (*_APPLIED, "properties", "patternProperties", "additionalProperties", "items", "prefixItems")


class Extent(NamedTuple):
    """What a schema's bounds can do, and how much they expect."""

    can_forbid: bool  # a value that is otherwise well formed
    can_force: bool  # a token, where the model would otherwise have had a choice
    digits: int  # of the largest number that it names
    items: int  # the highest count of items that it names


def _inner(subschema: Subschema) -> Iterator[Subschema]:
    for value in map(subschema.get, _INNER):
        parts = value if isinstance(value, list) else value.values() if type(value) is dict else [value]
        yield from (part for part in parts if isinstance(part, Subschema))


def reachable(root: Schema) -> list[Subschema]:
    found = [root] if isinstance(root, Subschema) else []
    seen = set(found)
    for subschema in found:
        found += (new := [inner for inner in dict.fromkeys(_inner(subschema)) if inner not in seen])
        seen.update(new)
    return found


@functools.lru_cache(maxsize=128)
def extent_of(root: Schema) -> Extent:
    subschemas = reachable(root)
    quoted_lists = any("x-quote" in subschema for subschema in subschemas) and any(
        "items" in subschema for subschema in subschemas
    )
    can_force = quoted_lists or any(not subschema.keys().isdisjoint(BOUNDS) for subschema in subschemas)
    named = [
        value
        for subschema in subschemas
        for value in (*map(subschema.get, (*NUMBER_BOUNDS, "const")), *subschema.get("enum", ()))
    ]
    return Extent(
        can_force or any("integer" in subschema.get("type", ()) for subschema in subschemas),
        can_force,
        max((len(str(abs(int(value)))) for value in named if isinstance(value, int | float)), default=0),
        max((subschema.get(name, 0) for subschema in subschemas for name in ("minItems", "maxItems")), default=0),
    )


@functools.lru_cache(maxsize=128)
def relaxed_grammar(root: Schema, style: Style) -> Compiled | None:
    """Its integers take fractions too. None if it passes a limit of size."""
    copies = {subschema: Subschema(subschema.pointer) for subschema in reachable(root)}

    def relaxed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relaxed, value))
        if type(value) is dict:
            return {key: relaxed(inner) for key, inner in value.items()}
        return copies.get(value, value)

    for subschema, copy in copies.items():
        copy.update({key: relaxed(value) if key in _INNER else value for key, value in subschema.items()})
        for key in BOUNDS:
            copy.pop(key, None)
        if "type" in copy:
            copy["type"] = ["number" if kind == "integer" else kind for kind in copy["type"]]
        if "oneOf" in copy:  # whose branches may have differed only in their bounds
            copy["allOf"] = [*copy.get("allOf", ()), Subschema(subschema.pointer, {"anyOf": copy.pop("oneOf")})]
    try:
        return translate(relaxed(root), style).grammar
    except GrammarError:
        return None
