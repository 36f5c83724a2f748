"""Divide a schema into the fields that are searched for in the text, and the rest, which the model writes."""

import functools
import json
import operator
import re
from dataclasses import dataclass
from typing import Any

from hf_ext.grammar.schema import CompiledSchema, validation
from hf_ext.grammar.schema.keywords import kind_of
from hf_ext.grammar.schema.logic import Logic
from hf_ext.grammar.schema.shapes import Array, Claims, Number, Object, Shape, String, claims_of
from hf_ext.grammar.schema.spans import Path
from hf_ext.grammar.schema.subschemas import Subschema

# An object with any other keyword may tie its members together, so it is written whole.
_UNTIED = {"type", "properties", "required", "additionalProperties"}
_OTHER_REFERENCE = re.compile(r'"\$(?:ref": "(?!#/(?:\$defs|definitions)/[\w.\[\]-]+")|dynamicRef"|recursiveRef")')


@dataclass(frozen=True, eq=False)
class Field:
    """A string, a number or a list of either, at a fixed place in the answer."""

    path: Path
    description: str
    shape: String | Number  # of the value, or of each item
    array: Array | None
    nullable: bool
    omissible: bool

    @property
    def key(self) -> str:
        return ".".join(map(str, self.path)) or "answer"

    @property
    def name(self) -> str:
        """The key as plain words."""
        return re.sub(r"(?<=[a-z])(?=[A-Z])|[_.]", " ", self.key).lower()

    @property
    def may_be_absent(self) -> bool:
        return self.nullable or self.omissible or (self.array is not None and not self.array.least)


class Division:
    """A field that is no quote is both searched for and written, since its value may or may not stand in the text.

    Attributes:
        searched: The fields to search for.
        written: The schema without the searched quotes, or None if nothing else is left.
    """

    def __init__(self, schema: CompiledSchema, may_search: bool = True) -> None:
        self._document, self._logic = schema.schema, Logic()
        self._rules, self.root = schema.root, claims_of(schema.root)
        self.searched: list[Field] = []
        self.written: Any = self._document
        if may_search and isinstance(self._document, dict) and not _OTHER_REFERENCE.search(json.dumps(self._document)):
            rest = self._divide(self._document, self.root, (), omissible=False)
            definitions = {key: self._document[key] for key in ("$defs", "definitions") if key in self._document}
            self.written = rest | definitions if isinstance(rest, dict) else rest

    def shapes(self, claims: Claims, kind: str | None = None) -> list[Shape]:
        """Those of one JSON type, or else all but null."""
        union = self._logic.union(claims)
        return [shape for name in ([kind] if kind else union) if name != "null" for shape in union.get(name, ())]

    def shapes_at(self, path: Path) -> list[Shape]:
        shapes = self.shapes(self.root)
        for step in path:
            inner = [s.member(step) for s in shapes if isinstance(s, Object) and isinstance(step, str)]
            inner += [s.item(step) for s in shapes if isinstance(s, Array) and isinstance(step, int)]
            shapes = [shape for claims in inner for shape in self.shapes(claims)]
        return shapes

    def columns(
        self, claims: Claims | None = None, keys: tuple[str, ...] = (), above: tuple[Claims, ...] = ()
    ) -> list[tuple[str, ...]]:
        """The keys that lead to each cell of a record's row. A list is one cell, and so is a mapping."""
        claims = self.root if claims is None else claims
        shapes = self.shapes(claims)
        if len(shapes) != 1 or not isinstance(shape := shapes[0], Object) or not shape.named or claims in above:
            return [keys]
        return [
            found for key, _ in shape.named for found in self.columns(shape.member(key), (*keys, key), (*above, claims))
        ]

    def written_part(self, answer: Any, path: Path = ()) -> Any:
        """Without the quotes that are searched for."""
        if not isinstance(answer, dict):
            return answer
        quotes = {field.path for field in self.searched if field.shape.quote}
        parts = {
            key: self.written_part(inner, (*path, key)) for key, inner in answer.items() if (*path, key) not in quotes
        }
        return {key: part for key, part in parts.items() if part != {} or answer[key] == {}}

    def check(self, answer: Any) -> None:
        """Raises `ValueError` unless it fits the schema. None may stand for a key that is left out."""

        def filled(value: Any, claims: Claims) -> Any:
            shape = next(iter(self.shapes(claims, kind_of(value))), None)
            if isinstance(shape, Object):
                kept = (key for key in value if value[key] is not None or key in shape.required)
                return {key: filled(value[key], shape.member(key)) for key in kept}
            return [filled(item, shape.item(n)) for n, item in enumerate(value)] if isinstance(shape, Array) else value

        validation.parse(self._rules, json.dumps(filled(answer, self.root)))

    def is_nullable(self, claims: Claims) -> bool:
        return "null" in self._logic.union(claims)

    def _divide(self, raw: Any, claims: Claims, path: Path, omissible: bool) -> Any:
        """What is left to write of `raw`."""
        schema, shapes = self._resolved(raw), self.shapes(claims)
        if len(shapes) != 1 or not isinstance(schema, dict):
            return raw
        [shape], nullable = shapes, self.is_nullable(claims)
        if isinstance(shape, Object) and not (nullable or omissible) and _is_untied(claims) and "properties" in schema:
            parts = {
                key: self._divide(inner, shape.member(key), (*path, key), key not in shape.required)
                for key, inner in schema["properties"].items()
            }
            left = {key: inner for key, inner in parts.items() if inner is not None}
            required = [key for key in shape.required if key in left or key not in parts]
            closed: dict[str, Any] = {"type": "object", "properties": left, "required": required}
            closed |= {"additionalProperties": False} if set(required) <= set(left) else {}
            return closed if left or required or not parts else None
        array = shape if isinstance(shape, Array) and not (shape.prefix or shape.counts) else None
        items = self.shapes(array.rest) if array else shapes
        if len(items) != 1 or not isinstance(item := items[0], String | Number):
            return raw
        if not item.quote and isinstance(item, String) and item.matches:  # such as a date, which is to be rewritten
            return raw
        self.searched.append(Field(path, self._description(schema), item, array, nullable, omissible))
        return None if item.quote else raw

    def _resolved(self, raw: Any) -> Any:
        while isinstance(raw, dict) and "$ref" in raw:
            target = functools.reduce(operator.getitem, raw["$ref"].split("/")[1:], self._document)
            raw = (
                target | {key: raw[key] for key in raw.keys() & {"description"}} if isinstance(target, dict) else target
            )
        return raw

    def _description(self, schema: Any) -> str:
        if not isinstance(schema := self._resolved(schema), dict):
            return ""
        inner = (self._description(part) for part in [*schema.get("anyOf", ()), schema.get("items")])
        return " ".join(str(schema.get("description") or next(filter(None, inner), "")).split())


def _is_untied(claims: Claims) -> bool:
    return len(claims) == 1 and isinstance(rule := claims[0][0], Subschema) and rule.keys() <= _UNTIED
