"""Decode the text files that users bring."""

import io
import json
from pathlib import Path
from typing import TextIO

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def as_text(data: io.BufferedReader, encoding: str | None, newline: str | None = None) -> TextIO:
    """A byte-order mark names the encoding. Without one it is `encoding`, or else UTF-8.

    A byte that does not fit becomes a lone surrogate, so that `is_text` can find it once its line is known.
    """
    found = json.detect_encoding(data.peek(4)[:4])
    return io.TextIOWrapper(data, found if found in _MARKED else encoding or "utf-8", "surrogateescape", newline)


def open_text(path: Path | str, encoding: str | None, newline: str | None = None) -> TextIO:
    return as_text(open(path, "rb"), encoding, newline)


def is_utf8(text: str) -> bool:
    """Whether the text has no lone surrogate."""
    try:
        text.encode()
    except UnicodeError:
        return False
    return True


def is_text(text: str) -> bool:
    """UTF-16 without its mark can be valid UTF-8, but is full of zeros."""
    return is_utf8(text) and "\0" not in text


def undecodable(encoding: str | None) -> str:
    if encoding is not None:
        return f"not {encoding} text. Check --encoding."
    return "not UTF-8 text. Name its encoding with --encoding, such as cp1252 for Excel in western Europe or America."
