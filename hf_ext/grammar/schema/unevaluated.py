"""Restate `unevaluatedProperties` and `unevaluatedItems` with keywords that need no annotations."""

import itertools
from typing import NamedTuple

from hf_ext.grammar.schema.cases import limit_cases
from hf_ext.grammar.schema.patterns import Pattern
from hf_ext.grammar.schema.subschemas import Schema, Subschema


class _Case(NamedTuple):
    """Where the value fits all of `given`, at least these keys or items have been evaluated."""

    given: tuple[Schema, ...] = ()
    names: tuple[str, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    prefix: int = 0
    contained: tuple[Schema, ...] = ()
    everything: bool = False

    def plus(self, other: "_Case") -> "_Case":
        return _Case(
            self.given + other.given,
            self.names + other.names,
            self.patterns + other.patterns,
            max(self.prefix, other.prefix),
            self.contained + other.contained,
            self.everything or other.everything,
        )


def restate(subschema: Subschema, keyword: str) -> Subschema:
    """A subschema that agrees with `subschema[keyword]` on every value that passes the rest of `subschema`.

    Evaluating more only helps a value, so a case need not rule out the branches that it leaves out.
    """
    options = []
    for case in _cases(subschema, keyword, outermost=True):
        if case.everything:
            keywords = {}
        elif keyword == "unevaluatedProperties":
            keywords = {
                "properties": dict.fromkeys(case.names, True),
                "patternProperties": dict.fromkeys(case.patterns, True),
                "additionalProperties": subschema[keyword],
            }
        else:
            rest = Subschema(subschema.pointer, {"anyOf": [subschema[keyword], *case.contained]})
            keywords = {"prefixItems": [True] * case.prefix, "items": rest}
        option = Subschema(subschema.pointer, {"allOf": list(case.given), **keywords})
        option.spelled = dict.fromkeys(keywords, keyword)
        options.append(option)
    restated = Subschema(subschema.pointer, {"anyOf": options})
    restated.spelled = {"anyOf": keyword}
    return restated


def _cases(schema: Schema, keyword: str, *, outermost: bool = False) -> list[_Case]:
    if isinstance(schema, bool):
        return [_Case()]
    of_keys = keyword == "unevaluatedProperties"
    if ("additionalProperties" if of_keys else "items") in schema or (keyword in schema and not outermost):
        return [_Case(everything=True)]
    if of_keys:
        own = _Case(names=tuple(schema.get("properties", ())), patterns=tuple(schema.get("patternProperties", ())))
    else:
        contained = (schema["contains"],) if "contains" in schema else ()
        own = _Case(prefix=len(schema.get("prefixItems", ())), contained=contained)

    def given(condition: Schema, inner: Schema) -> list[_Case]:
        return [_Case((condition,)).plus(case) for case in _cases(inner, keyword) if case != _Case()]

    choices = [_cases(inner, keyword) for inner in schema.get("allOf", ())]
    choices += [[_Case(), *given(inner, inner)] for inner in schema.get("anyOf", ())]
    choices.append([_Case(), *(case for inner in schema.get("oneOf", ()) for case in given(inner, inner))])
    for key, inner in schema.get("dependentSchemas", {}).items():
        choices.append([_Case(), *given(Subschema(schema.pointer, {"required": [key]}), inner)])
    if "if" in schema:
        passed = Subschema(schema.pointer, {"allOf": [schema["if"], schema.get("then", True)]})
        failed = Subschema(schema.pointer, {"not": schema["if"]})
        choices.append([_Case(), *given(schema["if"], passed), *given(failed, schema.get("else", True))])
    cases = [own]
    for choice in choices:
        limit_cases(len(cases) * len(choice))
        cases = [case.plus(other) for case, other in itertools.product(cases, choice)]
    return cases
