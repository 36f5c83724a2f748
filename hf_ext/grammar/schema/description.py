"""Describe a schema's fields to a model, as an outline of the JSON. docs/answers.md says why in that form."""

import json
from typing import Any
from weakref import WeakKeyDictionary

from hf_ext.grammar.schema.compiled import CompiledSchema
from hf_ext.grammar.schema.subschemas import Schema, Subschema

_FORMATS = {"date": "YYYY-MM-DD", "time": "HH:MM:SSZ", "date-time": "YYYY-MM-DDTHH:MM:SSZ", "duration": "like P1DT2H"}
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "above {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "below {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
}
_COMPOUND = ("properties", "additionalProperties", "items", "prefixItems", "anyOf", "oneOf")
_MAX_OPTIONS, _MAX_PATTERN = 100, 60
_DESCRIPTIONS: WeakKeyDictionary[Subschema, str] = WeakKeyDictionary()


def describe_fields(schema: CompiledSchema) -> str:
    if not isinstance(root := schema.root, Subschema) or not root:
        return "Answer in JSON."
    if root not in _DESCRIPTIONS:
        _DESCRIPTIONS[root] = f"Answer in this JSON format:\n{_Outliner(schema.schema).outline(root, 'the answer')}"
    return _DESCRIPTIONS[root]


def has_descriptions(document: Any) -> bool:
    """Whether a schema describes anything in words. A property that is named "description" does not count."""
    if isinstance(document, dict):
        return isinstance(document.get("description"), str) or any(map(has_descriptions, document.values()))
    return isinstance(document, list) and any(map(has_descriptions, document))


def _with_references(subschema: Subschema) -> list[Subschema]:
    inner = (part for part in subschema.get("allOf", ()) if isinstance(part, Subschema))
    return [subschema, *(found for part in inner for found in _with_references(part))]


def _has_form(schema: Schema) -> bool:
    """A branch that only requires keys adds nothing to an outline."""
    return isinstance(schema, Subschema) and any(
        subschema.keys() - {"required", "allOf"} for subschema in _with_references(schema)
    )


class _Outliner:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._outlined: dict[
            Subschema, str
        ] = {}  # each compound value is spelled out once, under the first key that has it

    def outline(self, schema: Schema, key: str, notes: tuple[str, ...] = ()) -> str:
        """Such as `{"day": <When it was sent, YYYY-MM-DD>}`. `notes` come from the schema that this is a branch of."""
        subschemas = _with_references(schema) if isinstance(schema, Subschema) else []
        keywords = {name: value for subschema in reversed(subschemas) for name, value in subschema.items()}
        description = self._annotation(subschemas, "description")
        notes = tuple(filter(None, (description, *self._limits(subschemas, keywords), *notes)))
        if values := [keywords["const"]] if "const" in keywords else keywords.get("enum"):
            shown = [json.dumps(value, ensure_ascii=False) for value in values[:_MAX_OPTIONS]]
            return _noted(" | ".join(shown + ["..."] * (len(values) > _MAX_OPTIONS)), notes)
        branches = keywords.get("anyOf") or keywords.get("oneOf") or []
        kinds = [] if branches and "type" not in keywords else keywords.get("type", ["any value"])
        if compound := [subschema for subschema in subschemas if not subschema.keys().isdisjoint(_COMPOUND)]:
            if (earlier := self._outlined.get(compound[-1])) is not None:
                return f"<{', '.join([*notes, f'like {earlier}'])}>"
            self._outlined[compound[-1]] = key
        if members := self._members(subschemas):
            options = [_noted(f"{{{', '.join(members)}}}", notes)]
        elif "items" in keywords or "prefixItems" in keywords:
            items = [self.outline(item, key) for item in keywords.get("prefixItems", ())]
            items += [self.outline(keywords["items"], key), "..."] if keywords.get("items") else []
            options = [_noted(f"[{', '.join(items)}]", notes)]
        else:
            kind = " or ".join(kind for kind in kinds if kind != "null")
            # The grammar settles the type, so a description does better without it.
            words = notes if description else (kind, *notes)
            options = [f"<{', '.join(words)}>"] if kind else []
        options += ["null"] * ("null" in kinds)
        branches = [branch for branch in branches if not options or _has_form(branch)]
        options += [self.outline(branch, key, () if options or at else notes) for at, branch in enumerate(branches)]
        return " | ".join(dict.fromkeys(options))

    def _members(self, subschemas: list[Subschema]) -> list[str]:
        required = {key for subschema in subschemas for key in subschema.get("required", ())}
        named = {
            key: inner
            for subschema in subschemas
            for key, inner in subschema.get("properties", {}).items()
            if inner is not False
        }
        members = [
            f"{json.dumps(key, ensure_ascii=False)}: {self.outline(inner, key, ('optional',) * (key not in required))}"
            for key, inner in named.items()
        ]
        others = (
            inner for subschema in subschemas if isinstance(inner := subschema.get("additionalProperties"), Subschema)
        )
        return members + [f"<key>: {self.outline(inner, 'that')}, ..." for inner in others]

    def _limits(self, subschemas: list[Subschema], keywords: dict[str, Any]) -> list[str]:
        format_ = self._annotation(subschemas, "format")
        pattern = keywords["pattern"].source if "pattern" in keywords and not format_ else ""
        bounds = (text.format(keywords[name]) for name, text in _BOUNDS.items() if name in keywords)
        return [_FORMATS.get(format_, format_), f"matching {pattern}" * (0 < len(pattern) <= _MAX_PATTERN), *bounds]

    def _annotation(self, subschemas: list[Subschema], name: str) -> str:
        """Subschemas leave annotations out, so they are read from the document."""
        for subschema in subschemas:
            value = self._document
            for step in subschema.pointer.split("/")[1:]:
                value = value[int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~")]
            if value.get(name):
                return " ".join(str(value[name]).split())
        return ""


def _noted(text: str, notes: tuple[str, ...]) -> str:
    return f"{text} <{', '.join(notes)}>" if notes else text
