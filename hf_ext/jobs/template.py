"""`--template`: text with columns' names in braces."""

import re
from collections.abc import Mapping

from hf_ext.filled import Filled

_MARK = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
BRACES = "In --template, {name} is a column, and {{ and }} are braces."


class Template:
    """Unlike in `str.format`, a name may hold spaces, dots and colons, and is never more than a name."""

    def __init__(self, text: str) -> None:
        self._text = text
        marks = list(_MARK.finditer(text))
        for mark in marks:
            if len(mark[0]) == 1:
                raise ValueError(f"--template has a stray {mark[0]} at character {mark.start() + 1}. {BRACES}")
        self.columns = list(dict.fromkeys(mark[1] for mark in marks if mark[1]))

    def escapes(self, column: str) -> bool:
        """Whether the column's name stands only in doubled braces, as it would in Jinja."""
        return column not in self.columns and re.search(rf"\{{\{{ *{re.escape(column)} *\}}\}}", self._text) is not None

    def fill(self, texts: Mapping[str, str]) -> Filled:
        """One pass, so that braces in the texts stay as they are."""
        parts, end = [], 0
        for mark in _MARK.finditer(self._text):
            parts += [
                (self._text[end : mark.start()], False),
                (texts[mark[1]], True) if mark[1] else (mark[0][0], False),
            ]
            end = mark.end()
        return Filled.of([*parts, (self._text[end:], False)])
