"""Find the JSON in a text, tell its values from the rest, and lay it out anew.

The JSON may stand among prose or in a code block, there may be several records, and the last may be cut short.
"""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from hf_ext.watermark.rewriting import Edit, Guess, Rewritten

_OPENING = re.compile(r"[\[{]")
# Python's quotation marks and constants count too, and so do a word processor's quotation marks.
_STRING = "|".join(rf"[{marks}](?:[^{marks}\\]++|\\.)*+(?:[{marks}]|\\?\Z)" for marks in ('"', "'", "“”"))
_LEXEME = re.compile(
    rf"""\s*+(?:
        (?P<open>[\[{{]) | (?P<close>[\]}}]) | (?P<comma>,) | (?P<colon>:)
        | (?P<constant>true|false|null|True|False|None)
        | (?P<key>(?:{_STRING})(?=\s*+:))
        | (?P<string>{_STRING})
        | (?P<number>-?[0-9][0-9.eE+-]*+)
    )""",
    re.VERBOSE | re.DOTALL,
)
_VALUES = {"open", "string", "number", "constant"}
_AFTER_VALUE = {"comma", "close"}
_MAY_FOLLOW = {"open": {*_VALUES, "key", "close"}, "comma": {*_VALUES, "key"}, "key": {"colon"}, "colon": _VALUES}
_ESCAPE = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}|\\.", re.IGNORECASE)
_DEEPEST_INDENT = 32  # levels; without a bound, a text of brackets would grow with the square of its length

# Our grammars write json.dumps' own spacing. A model with no grammar mostly indents.
_INDENTS = {None: 0.6, 2: 0.2, 4: 0.08}

Kind = Literal["open", "close", "comma", "colon", "constant", "key", "string", "number"]


class Lexeme(NamedTuple):
    kind: Kind
    start: int
    end: int


def records(text: str) -> Iterator[list[Lexeme]]:
    """Each object or array that has a key or several values. Prose has brackets around less, as in [1]."""
    at = 0
    while opening := _OPENING.search(text, at):
        lexemes, depth, at = [Lexeme("open", *opening.span())], 1, opening.end()
        while depth and (found := _LEXEME.match(text, at)):
            kind: Kind = found.lastgroup  # type: ignore[assignment]
            if kind not in _MAY_FOLLOW.get(lexemes[-1].kind, _AFTER_VALUE):
                break
            lexemes.append(Lexeme(kind, *found.span(kind)))
            depth, at = depth + (kind == "open") - (kind == "close"), found.end()
        if any(lexeme.kind in ("key", "comma") for lexeme in lexemes):
            yield lexemes


def count_keys(text: str) -> int:
    return sum(lexeme.kind == "key" for lexemes in records(text) for lexeme in lexemes)


def syntax_and_values(text: str) -> tuple[np.ndarray, np.ndarray]:
    """Which characters are JSON's own or a schema's, and which are those of its strings and numbers."""
    inside, values = np.zeros((2, len(text)), bool)
    for lexemes in records(text):
        inside[lexemes[0].start : lexemes[-1].end] = True
        for kind, start, end in lexemes:
            if kind == "number":
                values[start:end] = True
            elif kind == "string":
                values[start + 1 : end - 1] = True
    return inside & ~values, values


def unescape(text: Rewritten) -> list[Guess]:
    """Undo `ensure_ascii` and the escapes of other serializers, which a model has no need of."""
    return [Guess(0.9, text.sub(_ESCAPE, lambda found: _shortest(found[0])))]


def _shortest(escape: str) -> str:
    try:
        return json.dumps(json.loads(f'"{escape}"'), ensure_ascii=False)[1:-1].encode().decode()
    except ValueError:  # it is no escape, or half of a surrogate pair
        return escape


def lay_out(text: Rewritten) -> list[Guess]:
    found = list(records(text.text))
    return [
        Guess(chance, text.edited(edit for lexemes in found for edit in _spacing(lexemes, indent)))
        for indent, chance in _INDENTS.items()
    ]


def _spacing(lexemes: list[Lexeme], indent: int | None) -> Iterator[Edit]:
    """The whitespace between lexemes, as `json.dumps` writes it."""
    depth = 0
    for before, after in pairwise(lexemes):
        depth += (before.kind == "open") - (after.kind == "close")
        at_a_bracket = (before.kind == "open") != (after.kind == "close")
        if indent is not None and (at_a_bracket or before.kind == "comma"):
            space = "\n" + " " * (indent * min(depth, _DEEPEST_INDENT))
        else:
            space = " " if before.kind in ("comma", "colon") else ""
        yield Edit(before.end, after.start, space)
