"""How values are written: as JSON, as Python literals, or with a model's own quotation marks."""

import json
from dataclasses import dataclass
from typing import Literal

from hf_ext.grammar import tree
from hf_ext.grammar.tree import ANY, ANY_TEXT, Both, Node, Not, Regex, Text, choice, concat

BARE_KEY_PATTERN = r"""[^\x00-\x20"'<>(){}\[\],:=]+"""
# Where a colon, an angle bracket or a quotation mark ends the key, it may have several words, as in `Price (USD)`.
PHRASE_KEY_PATTERN = BARE_KEY_PATTERN[:-1] + r'([^\x00-\x1f"<>{}\[\],:=]*[^\x00-\x20"<>{}\[\],:=])?'


@dataclass(frozen=True)
class Quotes:
    """One way to write a string.

    Without escapes, a string ends at its first `closer`. Given `followers`, it ends at the first `closer` that one of
    those characters follows. `other_closer` would end it too, so it cannot hold that. With no `closer`, it is a bare
    key, which matches `key_pattern`.
    """

    opener: str
    closer: str
    escapes: Literal["json", "python", "none"] = "none"
    followers: tuple[str, ...] = ()
    other_closer: str = ""
    key_pattern: str = BARE_KEY_PATTERN

    def escape(self, text: str) -> str:
        if self.escapes == "none":
            return text
        return "".join(
            f"\\{char}" if char == self.closer else char if char == '"' else json.dumps(char, ensure_ascii=False)[1:-1]
            for char in text
        )

    def spell(self, text: str) -> str | None:
        """`text` with its quotes, or None if it would end too soon between them."""
        if self.escapes == "json":
            return json.dumps(text, ensure_ascii=False)
        closed = self.escape(text) + self.closer
        if self.escapes == "none" and self.closer:
            if self.followers and any(self.closer + char in closed for char in self.followers):
                return None
            if not self.followers and closed.find(self.closer) < len(text):
                return None
            if self.other_closer and self.other_closer in closed[:-1]:
                return None
        if not self.closer and ":" in text:
            return None
        return self.opener + closed

    def enclose(self, body: Node) -> Node:
        """The quoted strings whose text matches `body`."""
        opener, closer = tree.text(self.opener), tree.text(self.closer)
        if self.escapes != "none":
            return concat([opener, body, closer])
        if not self.closer:
            return Both((body, Regex(self.key_pattern)))
        ends = choice([closer, Text(self.other_closer)]) if self.other_closer else closer
        after = choice(map(Text, self.followers)) if self.followers else ANY
        return concat([opener, Both((concat([body, closer]), Not(concat([ANY_TEXT, ends, after, ANY_TEXT]))))])


JSON_QUOTES = Quotes('"', '"', "json")
PYTHON_QUOTES = (Quotes('"', '"', "python"), Quotes("'", "'", "python"))
BARE_KEY = Quotes("", "")
PHRASE_KEY = Quotes("", "", key_pattern=PHRASE_KEY_PATTERN)


@dataclass(frozen=True)
class Style:
    """The defaults are JSON as `json.dumps` writes it, with keys in the schema's order."""

    whitespace: str = "fixed"
    strings: tuple[Quotes, ...] = (JSON_QUOTES,)
    keys: tuple[Quotes, ...] = (JSON_QUOTES,)
    python_constants: bool = False  # whether True, False and None may stand for true, false and null
    any_order: bool = False
    tuples: bool = False  # whether an array may also stand in round brackets

    def scalar(self, value: object) -> list[str]:
        """Every way to write a value that is neither an array nor an object."""
        if isinstance(value, str):
            return spellings(value, self.strings)
        is_constant = value is None or isinstance(value, bool)
        return [json.dumps(value), repr(value)] if is_constant and self.python_constants else [json.dumps(value)]


def spellings(text: str, quotes: tuple[Quotes, ...]) -> list[str]:
    return [spelled for way in quotes if (spelled := way.spell(text))]
