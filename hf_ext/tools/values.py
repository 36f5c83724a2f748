"""Read one value in a style: JSON, Python literals, or JSON with a model's own quotation marks."""

import json
import math
import re
from typing import Any

from hf_ext.grammar.style import Quotes, Style

_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHON_CONSTANTS = _CONSTANTS | {"True": True, "False": False, "None": None}
_CLOSERS = {"[": "]", "{": "}", "(": ")"}
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_BLANK = re.compile(r"[ \t\r\n]*")
_ESCAPED = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+(?={quote})", re.DOTALL) for quote in "\"'"}
_PYTHON_ONLY = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON = {"\\'": "'", "\\x": "\\u00", '"': '\\"'}


class BadToolCall(ValueError):
    """The text is no complete call of a known tool."""


def read_value(text: str, at: int, style: Style) -> tuple[Any, int]:
    """Return the value that begins at index `at`, and the index after it."""
    for quotes in style.strings:
        if text.startswith(quotes.opener, at):
            return read_string(text, at, quotes)
    if text.startswith(("[", "{"), at) or (style.tuples and text.startswith("(", at)):
        return _read_collection(text, at, style)
    if number := _NUMBER.match(text, at):
        if number.lastindex and not math.isfinite(float(number[0])):
            raise BadToolCall(f"{number[0]} is not a finite number")
        return json.loads(number[0]), number.end()
    for word, value in (_PYTHON_CONSTANTS if style.python_constants else _CONSTANTS).items():
        if text.startswith(word, at):
            return value, at + len(word)
    raise BadToolCall("a value is missing")


def read_string(text: str, at: int, quotes: Quotes) -> tuple[str, int]:
    """Return the string whose opening quote stands at index `at`, and the index after its closing one."""
    start = at + len(quotes.opener)
    if quotes.escapes == "none":
        return read_bare_string(text, start, (quotes,))
    if found := _ESCAPED[quotes.closer].match(text, start):
        body = found[0]
        if quotes.escapes == "python":
            body = _PYTHON_ONLY.sub(lambda escape: _AS_JSON.get(escape[0], escape[0]), body)
        try:
            return json.loads(f'"{body}"', strict=False), found.end() + 1
        except ValueError:
            raise BadToolCall("a string has an invalid escape") from None
    raise BadToolCall("a string is not closed")


def read_bare_string(text: str, start: int, ways: tuple[Quotes, ...]) -> tuple[str, int]:
    """Return the text without escapes from `start` to the first of these closers, and the index after that."""
    found = [(text.find(way.closer + char, start), way.closer) for way in ways for char in way.followers or [""]]
    if not (ends := [(end, closer) for end, closer in found if end >= 0]):
        raise BadToolCall("a string is not closed")
    end, closer = min(ends)
    return text[start:end], end + len(closer)


def add_member(members: dict[str, Any], key: str, value: Any) -> None:
    if key in members:
        raise BadToolCall(f"the key {key!r} is repeated")
    members[key] = value


def _skip_blank(text: str, at: int) -> int:
    blank = _BLANK.match(text, at)
    return blank.end() if blank else at


def _expect(text: str, at: int, mark: str) -> int:
    at = _skip_blank(text, at)
    if not text.startswith(mark, at):
        raise BadToolCall(f"{mark!r} is missing")
    return _skip_blank(text, at + 1)


def _read_key(text: str, at: int, style: Style) -> tuple[str, int]:
    for quotes in sorted(style.keys, key=lambda quotes: not quotes.opener):
        if quotes.opener and text.startswith(quotes.opener, at):
            return read_string(text, at, quotes)
        if not quotes.opener and (end := text.find(":", at)) > at:
            return text[at:end].rstrip(), end
    raise BadToolCall("a key is missing")


def _read_collection(text: str, at: int, style: Style) -> tuple[Any, int]:
    is_array, closer = text[at] != "{", _CLOSERS[text[at]]
    items: list[Any] = []
    members: dict[str, Any] = {}
    at = _skip_blank(text, at + 1)
    while not text.startswith(closer, at):
        if items or members:
            at = _expect(text, at, ",")
            if closer == ")" and text.startswith(closer, at):  # as in (1,)
                break
        if is_array:
            value, at = read_value(text, at, style)
            items.append(value)
        else:
            key, at = _read_key(text, at, style)
            value, at = read_value(text, _expect(text, at, ":"), style)
            add_member(members, key, value)
        at = _skip_blank(text, at)
    return items if is_array else members, at + 1
