"""Where JSON text stands: as it is written, and for each value once it is whole."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from hf_ext.grammar.schema.spans import Path

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*+\\?"?|\[\s*\]|\{\s*\}|[][{},:]|[^][{},:\s]+', re.DOTALL)
_MARK = re.compile(rb'[][{}",\\]')


class Nesting(NamedTuple):
    """The state after some text."""

    brackets: bytes = b""  # those still open
    in_string: bool = False
    escaped: bool = False

    @property
    def between_items(self) -> bool:
        return self.brackets.endswith(b"[") and not self.in_string

    def after(self, data: bytes, commas: list[bytes] | None = None) -> "Nesting":
        """For each comma between items or members, the brackets that are open there are added to `commas`."""
        brackets, in_string, escaped = self
        if not escaped and not _MARK.search(data):
            return self
        for byte in data:
            if in_string:
                in_string, escaped = escaped or byte != ord('"'), not escaped and byte == ord("\\")
            elif byte == ord('"'):
                in_string = True
            elif byte in b"[{":
                brackets += bytes([byte])
            elif byte in b"]}":
                brackets = brackets[:-1]
            elif byte == ord(",") and commas is not None:
                commas.append(brackets)
        return Nesting(brackets, in_string, escaped)


class LeafBytes(NamedTuple):
    """A scalar, or an empty array or object, with its offsets in bytes."""

    path: Path
    start: int
    end: int


def leaves(text: bytes) -> Iterator[LeafBytes]:
    """`text` is JSON, or a beginning of it."""
    path: list[int | str | None] = []  # None in an object before a key
    for lexeme in _LEXEME.finditer(text):
        word = lexeme[0]
        if word in (b"[", b"{"):
            path.append(0 if word == b"[" else None)
        elif word in (b"]", b"}"):
            del path[-1:]
        elif word == b"," and path:
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            try:
                path[-1] = str(json.loads(word))
            except ValueError:  # the text ends inside a key
                return
        elif word != b":":
            yield LeafBytes(tuple(step for step in path if step is not None), *lexeme.span())
