"""Find what a `$ref` points to. Only the schema itself is searched: never the network or the disk."""

from collections import Counter
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from hf_ext.grammar.errors import GrammarError

_ROOT = "https://schema.invalid/"  # stands in for a missing $id, as urljoin needs a base that it knows
_DATA = {"const", "default", "enum", "examples"}
_MAPS = {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}


def child_pointer(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


class References:
    def __init__(self, root: Any, draft: int) -> None:
        self._draft = draft
        self._bases: dict[int, str] = {}  # by the id() of a subschema
        self._targets: dict[str, tuple[Any, str]] = {_ROOT: (root, "#")}
        self._dynamic: Counter[str] = Counter()
        self._index(root, "#", _ROOT)

    def _index(self, value: Any, pointer: str, base: str, *, is_map: bool = False) -> None:
        if isinstance(value, dict) and not is_map:
            base = self._bases[id(value)] = self._name(value, pointer, base)
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(inner, dict | list) and (is_map or key not in _DATA):
                    self._index(inner, child_pointer(pointer, key), base, is_map=not is_map and key in _MAPS)

    def _name(self, schema: dict[str, Any], pointer: str, base: str) -> str:
        """Record the names that `schema` gives itself, and return the base of the references within it."""
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        name = schema.get("$id", schema.get("id") if self._draft == 4 else None)
        if isinstance(name, str) and (self._draft > 7 or "$ref" not in schema or pointer == "#"):
            base, fragment = _join(base, name)
            self._targets.setdefault(base, (schema, pointer))
            anchors.append(fragment)
        for anchor in anchors:
            if anchor and isinstance(anchor, str):
                self._targets.setdefault(f"{base}#{anchor}", (schema, pointer))
        if "$dynamicAnchor" in schema or schema.get("$recursiveAnchor") is True:
            self._dynamic[str(schema.get("$dynamicAnchor", ""))] += 1
        return base

    def resolve(self, schema: dict[str, Any], keyword: str, where: str) -> tuple[Any, str]:
        """The target of the reference `schema[keyword]`, and its pointer."""
        reference = schema[keyword]
        base, fragment = _join(self._bases.get(id(schema), _ROOT), reference)
        if keyword != "$ref" and self._dynamic[fragment] > 1:
            raise GrammarError(f"{keyword} at {where} has several possible targets. Name one with $ref.")
        if base not in self._targets:
            raise GrammarError(
                f"{keyword} at {where} points outside the schema, to {reference[:200]!r}. Nothing is fetched from "
                "the network or the disk: copy the target into $defs."
            )
        # Generators often give every subschema an id and still mean the whole file by "#/definitions/...".
        found = self._find(base, fragment) or (reference.startswith("#/") and self._find(_ROOT, fragment))
        if not found:
            raise GrammarError(f"{keyword} at {where} points to {reference[:200]!r}, which does not exist.")
        return found

    def _find(self, base: str, fragment: str) -> tuple[Any, str] | None:
        if fragment and not fragment.startswith("/"):
            return self._targets.get(f"{base}#{fragment}")
        value, pointer = self._targets[base]
        for step in unquote(fragment).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            elif isinstance(value, dict) and key in value:
                value = value[key]
            else:
                return None
            pointer = child_pointer(pointer, key)
        return value, pointer


def _join(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin would drop a base such as urn:example
        return base, reference[1:]
    uri, fragment = urldefrag(urljoin(base, reference))
    return uri, fragment
