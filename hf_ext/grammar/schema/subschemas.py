"""Read a schema of any draft into checked subschemas with 2020-12's spellings and no references."""

import functools
import json
import re
from typing import Any, get_args

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.regexes.characters import Dialect
from hf_ext.grammar.schema import formats
from hf_ext.grammar.schema.patterns import DIALECT_KEYWORD, Pattern, read_pattern
from hf_ext.grammar.schema.references import References, child_pointer

MAX_LEAST = 100_000  # for minLength, minItems and the like
MAX_APPLIED = 50_000  # subschemas that apply to one value, which validation visits one by one
MAX_CHAIN = 64  # of those, how many may lead from one to the next

TYPES = ("null", "boolean", "number", "string", "array", "object", "integer")
_DRAFTS = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "draft/2019-09": 2019}
_SINCE = {
    **dict.fromkeys(["const", "contains", "propertyNames"], 6),
    **dict.fromkeys(["if", "then", "else"], 7),
    **dict.fromkeys(["dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"], 2019),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], 2019),
    **dict.fromkeys(["prefixItems", "$dynamicRef"], 2020),
}
_SUBSCHEMAS = {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
_SUBSCHEMAS |= {"unevaluatedItems", "unevaluatedProperties"}
_COUNTS = {end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_EXCLUSIVE = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}


class Subschema(dict[str, Any]):
    """A subschema's keywords. A reference is an `allOf` that holds its target, so subschemas may form cycles."""

    def __init__(self, pointer: str, keywords: dict[str, Any] | None = None) -> None:
        super().__init__(keywords or {})
        self.pointer = pointer
        self.spelled: dict[str, str] = {}  # keywords that the user wrote under another name

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __repr__(self) -> str:
        return f"the schema at {self.pointer}"

    def where(self, keyword: str) -> str:
        return f"{self.pointer}/{self.spelled.get(keyword, keyword)}"


Schema = Subschema | bool


def read(document: Any) -> Schema:
    """Raises `GrammarError` if a part of the schema that can apply to a value is invalid."""
    return _Reader(document).read()


class _Reader:
    def __init__(self, document: Any) -> None:
        self.document = document
        declared = str(document.get("$schema")) if isinstance(document, dict) else ""
        self.draft = next((draft for name, draft in _DRAFTS.items() if name in declared), 2020)
        self.subschemas: dict[int, Subschema] = {}
        self.pending: list[tuple[dict[str, Any], Subschema]] = []

    @functools.cached_property
    def references(self) -> References:
        return References(self.document, self.draft)

    def read(self) -> Schema:
        root = self.schema(self.document, "#")
        while self.pending:
            raw, subschema = self.pending.pop()
            for keyword in ["$ref"] if self.draft <= 7 and "$ref" in raw else raw:
                if _SINCE.get(keyword, 0) <= self.draft:
                    self.keyword(raw, keyword, subschema)
        sizes: dict[Subschema, tuple[int, int] | None] = {}
        for subschema in self.subschemas.values():
            _measure(subschema, sizes, 0)
        return root

    def schema(self, raw: Any, pointer: str) -> Schema:
        if isinstance(raw, bool):
            return raw
        _expect(isinstance(raw, dict), raw, pointer, "a schema: an object or a boolean")
        if id(raw) not in self.subschemas:
            self.subschemas[id(raw)] = Subschema(pointer)
            self.pending.append((raw, self.subschemas[id(raw)]))
        return self.subschemas[id(raw)]

    def schemas(self, raw: Any, where: str) -> list[Schema]:
        _expect(isinstance(raw, list), raw, where, "a list of schemas")
        return [self.schema(inner, f"{where}/{index}") for index, inner in enumerate(raw)]

    def keyword(self, raw: dict[str, Any], keyword: str, subschema: Subschema) -> None:
        value, where = raw[keyword], f"{subschema.pointer}/{keyword}"
        name = keyword
        if keyword == "type":
            value = value if isinstance(value, list) else [value]
            _expect(bool(value) and all(kind in TYPES for kind in value), raw[keyword], where, f"among {TYPES}")
        elif keyword in ("properties", "patternProperties"):
            _expect(isinstance(value, dict), value, where, "an object of schemas")
            value = {key: self.schema(inner, child_pointer(where, key)) for key, inner in value.items()}
            if keyword == "patternProperties":
                value = self.by_pattern(value, where, raw)
        elif keyword == "required":
            value = _names(value, where)
        elif keyword == "prefixItems" or (keyword == "items" and isinstance(value, list)):
            name, value = "prefixItems", self.schemas(value, where)
        elif keyword in _SUBSCHEMAS:
            value = self.schema(value, where)
        elif keyword == "additionalItems" and isinstance(raw.get("items"), list):
            name, value = "items", self.schema(value, where)
        elif keyword in ("allOf", "anyOf", "oneOf"):
            _expect(value != [], value, where, "a list of at least one schema")
            value = subschema.get(keyword, []) + self.schemas(value, where)
        elif keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            _expect(isinstance(value, str), value, where, "a string")
            target = self.schema(*self.references.resolve(raw, keyword, where))
            name, value = "allOf", [*subschema.get("allOf", []), target]
        elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            name, value = "dependentSchemas", self.dependencies(value, where, subschema.get("dependentSchemas", {}))
        elif keyword in _COUNTS:
            _expect(_is_number(value) and value >= 0 and value % 1 == 0, value, where, "a whole number, 0 or more")
            _expect(keyword.startswith("max") or value <= MAX_LEAST, value, where, f"within the limit of {MAX_LEAST:,}")
            value = int(value)
        elif keyword in _EXCLUSIVE.values() and isinstance(value, bool):
            return  # draft 4's flag, read with its bound
        elif keyword in _EXCLUSIVE or keyword in _EXCLUSIVE.values():
            _expect(_is_number(value), value, where, "a number")
            name = _EXCLUSIVE[keyword] if raw.get(_EXCLUSIVE.get(keyword, "")) is True else keyword
        elif keyword == "multipleOf":
            _expect(_is_number(value) and value > 0, value, where, "a number above 0")
        elif keyword == "pattern":
            value = _pattern(value, where, raw)
        elif keyword == "format":
            _expect(isinstance(value, str), value, where, "a string")
            if value not in formats.PATTERNS and value not in formats.CHECKS:
                return
        elif keyword == "enum":
            _expect(isinstance(value, list), value, where, "a list")
        elif keyword in ("uniqueItems", "x-quote"):
            _expect(isinstance(value, bool), value, where, "true or false")
            if (
                keyword == "x-quote"
                and value
                and not re.search("string|number|integer", str(raw.get("type", "string")))
            ):
                raise GrammarError(f"{where} needs a string or a number. For a list, put it in its items.")
        elif self.draft == 3 and keyword in ("disallow", "divisibleBy", "extends"):
            raise GrammarError(f"{keyword} at {where} belongs to draft 3. Convert the schema to draft 4 or later.")
        elif keyword != "const":
            return  # an annotation
        subschema[name] = value
        if name != keyword:
            subschema.spelled[name] = keyword

    def by_pattern(self, schemas: dict[str, Schema], where: str, raw: dict[str, Any]) -> dict[Pattern, Schema]:
        merged: dict[Pattern, Schema] = {}
        for source, schema in schemas.items():
            pattern = _pattern(source, child_pointer(where, source), raw)  # two spellings may be one pattern
            merged[pattern] = Subschema(where, {"allOf": [merged[pattern], schema]}) if pattern in merged else schema
        return merged

    def dependencies(self, raw: Any, where: str, found: dict[str, Schema]) -> dict[str, Schema]:
        _expect(isinstance(raw, dict), raw, where, "an object")
        for key, inner in raw.items():
            pointer = child_pointer(where, key)
            if isinstance(inner, list):
                schema: Schema = Subschema(pointer, {"required": _names(inner, pointer)})
            else:
                schema = self.schema(inner, pointer)
            found[key] = Subschema(pointer, {"allOf": [found[key], schema]}) if key in found else schema
        return found


def _expect(holds: bool, value: Any, where: str, wanted: str) -> None:
    if not holds:
        shown = re.sub(r"(?<=^.{80}).+", "...", json.dumps(value))
        raise GrammarError(f"The schema is invalid: {where} must be {wanted}, got {shown}.")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= 1.7976931348623157e308


def _names(value: Any, where: str) -> list[str]:
    _expect(isinstance(value, list) and all(isinstance(name, str) for name in value), value, where, "a list of keys")
    return list(dict.fromkeys(value))


def _pattern(source: Any, where: str, raw: dict[str, Any]) -> Pattern:
    _expect(isinstance(source, str), source, where, "a string")
    dialect = raw.get(DIALECT_KEYWORD, "ecma-262")
    _expect(
        dialect in get_args(Dialect), dialect, f"the {DIALECT_KEYWORD} of {where[:300]}", f"among {get_args(Dialect)}"
    )
    try:
        return read_pattern(source, dialect)
    except ValueError as error:
        raise GrammarError(f"The pattern at {where[:300]} is not a usable regular expression: {error}.") from None


def _measure(subschema: Subschema, sizes: dict[Subschema, tuple[int, int] | None], depth: int) -> tuple[int, int]:
    """How many subschemas apply to the same value as `subschema`, and their longest chain. Refuses loops and bombs."""
    if subschema in sizes:
        if (known := sizes[subschema]) is None:
            raise GrammarError(
                f"The schema at {subschema.pointer} leads back to itself through $ref without describing a value. "
                "Recursion must pass through a property or an item."
            )
        return known
    sizes[subschema] = None
    applied = [*subschema.get("allOf", ()), *subschema.get("anyOf", ()), *subschema.get("oneOf", ())]
    applied += [*subschema.get("dependentSchemas", {}).values(), *map(subschema.get, ("not", "if", "then", "else"))]
    count, chain = 1, 1
    for inner in applied:
        if isinstance(inner, Subschema):
            more, longer = _measure(inner, sizes, depth + 1) if depth < MAX_CHAIN else (0, MAX_CHAIN)
            count, chain = count + more, max(chain, longer + 1)
    if count > MAX_APPLIED or chain > MAX_CHAIN:
        raise GrammarError(
            f"The schema at {subschema.pointer} combines too much through $ref, allOf and the like. The limits are "
            f"{MAX_APPLIED:,} subschemas for one value, in chains of {MAX_CHAIN}: flatten it."
        )
    sizes[subschema] = (count, chain)
    return count, chain
