"""A schema without its bounds. What only this allows is what a bound has kept the model from writing."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.notation import Notation
from hf_ext.grammar.schema.rules import Rule, Schema
from hf_ext.grammar.schema.translate import translate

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


def subschemas(rule: Rule) -> Iterator[Rule]:
    for value in map(rule.get, _INNER):
        parts = value if isinstance(value, list) else value.values() if type(value) is dict else [value]
        yield from (part for part in parts if isinstance(part, Rule))


def reachable(root: Schema) -> list[Rule]:
    found = [root] if isinstance(root, Rule) else []
    seen = set(found)
    for rule in found:
        found += (new := [inner for inner in dict.fromkeys(subschemas(rule)) if inner not in seen])
        seen.update(new)
    return found


@functools.lru_cache(maxsize=128)
def extent_of(root: Schema) -> Extent:
    rules = reachable(root)
    quoted_lists = any("x-quote" in rule for rule in rules) and any("items" in rule for rule in rules)
    can_force = quoted_lists or any(not rule.keys().isdisjoint(BOUNDS) for rule in rules)
    named = [value for rule in rules for value in (*map(rule.get, (*NUMBER_BOUNDS, "const")), *rule.get("enum", ()))]
    return Extent(
        can_force or any("integer" in rule.get("type", ()) for rule in rules),
        can_force,
        max((len(str(abs(int(value)))) for value in named if isinstance(value, int | float)), default=0),
        max((rule.get(name, 0) for rule in rules for name in ("minItems", "maxItems")), default=0),
    )


@functools.lru_cache(maxsize=128)
def relaxed_lark(root: Schema, notation: Notation) -> str | None:
    """Its integers take fractions too. Its quotes are still to be bound. None if it passes a limit of size."""
    copies = {rule: Rule(rule.pointer) for rule in reachable(root)}

    def relaxed(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(relaxed, value))
        if type(value) is dict:
            return {key: relaxed(inner) for key, inner in value.items()}
        return copies.get(value, value)

    for rule, copy in copies.items():
        copy.update({key: relaxed(value) if key in _INNER else value for key, value in rule.items()})
        for key in BOUNDS:
            copy.pop(key, None)
        if "type" in copy:
            copy["type"] = ["number" if kind == "integer" else kind for kind in copy["type"]]
        if "oneOf" in copy:  # whose branches may have differed only in their bounds
            copy["allOf"] = [*copy.get("allOf", ()), Rule(rule.pointer, {"anyOf": copy.pop("oneOf")})]
    try:
        return translate(relaxed(root), notation).lark
    except GrammarError:
        return None
