"""Lark terminals for the strings of XML tool calls, which stand without quotes or escapes."""

import json
from typing import Any

from llguidance import regex_to_lark

from hf_ext.grammar.errors import GrammarError

ANY = "/(?s:.*)/"
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[A-Za-z0-9]{1,30}(-[A-Za-z0-9]{1,30})?(\.[A-Za-z0-9]{1,30}(-[A-Za-z0-9]{1,30})?){0,3}"
_URI_TEXT = r"([\w.~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# Each matches only valid values, and all the usual ones.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w+-]{{1,30}}(\.[\w+-]{{1,30}})?@{_HOST}",
    "uri": rf"[a-z][a-z0-9+.-]*://{_HOST}(:\d{{1,5}})?([/?]{_URI_TEXT})?(#{_URI_TEXT})?",
}
_OTHER_STANDARD_FORMATS = {"duration", "idn-email", "idn-hostname", "ipv6", "iri", "iri-reference", "json-pointer"}
_OTHER_STANDARD_FORMATS |= {"regex", "relative-json-pointer", "uri-reference", "uri-template"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def string_patterns(schema: Any, root: dict[str, Any], key: str, depth: int = 0) -> list[str]:
    """Terminals that together match the strings which `schema` permits."""
    if isinstance(schema, bool):
        return [ANY] if schema else []
    kinds = schema.get("type", "string")
    if "string" not in ([kinds] if isinstance(kinds, str) else kinds):
        return []
    keywords = schema.keys() - ANNOTATIONS - {"type"}
    if keywords in ({"enum"}, {"const"}):
        return [literal(value) for value in schema.get("enum", [schema.get("const")]) if isinstance(value, str)]
    if keywords in ({"anyOf"}, {"oneOf"}):
        return [p for branch in schema[keywords.pop()] for p in string_patterns(branch, root, key, depth)]
    if keywords == {"$ref"} and schema["$ref"].count("/") == 2 and depth < 32:
        _, group, name = schema["$ref"].split("/")
        return string_patterns(root[group][name], root, key, depth + 1)
    if other := keywords & {"enum", "const", "anyOf", "oneOf", "allOf", "$ref", "not", "if"}:
        raise GrammarError(f"An XML call cannot combine {sorted(other)} in the string {key!r}. Simplify its schema.")
    if schema.get("format") in _OTHER_STANDARD_FORMATS:
        raise GrammarError(f"An XML call cannot enforce the format {schema['format']!r} of {key!r}. Use a pattern.")
    regexes = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    if schema.get("format") in _FORMATS:
        regexes.append(_FORMATS[schema["format"]])
    if pattern := schema.get("pattern"):  # which may match anywhere, unless it is anchored
        before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
        regexes.append(f"{before}({pattern.removeprefix('^').removesuffix('$')}){after}")
    return [" & ".join(f"/{regex_to_lark(regex, 'dw')}/" for regex in regexes)]
