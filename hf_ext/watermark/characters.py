"""Undo what editors, mail programs and web pages do to single characters."""

import re
import unicodedata

import regex

from hf_ext.watermark.json_text import syntax_and_values
from hf_ext.watermark.rewriting import Edit, Guess, Rewritten

_LINE_END = re.compile("\r+\n?|[\x85\u2028\u2029]")
_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u205f]")
_INVISIBLE = re.compile("[\xad\u034f\u180e\u200b\u200e\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff]+")
# Joiners are part of the spelling in emoji, and in the scripts from Arabic to Myanmar.
_STRAY_JOINER = re.compile("(?<![\u0600-\u109f\u2600-\u2bff\ufe0f\U0001f000-\U0001faff])[\u200c\u200d]+")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")
_GRAPHEME = regex.compile(r"\X")

_TYPOGRAPHY = re.compile(r"[‘’“”…‐‑‒–]|(?<!\S)—(?!\S)")  # models write unspaced em dashes themselves
_TYPED = {"‘": "'", "’": "'", "“": '"', "”": '"', "…": "..."}
_NARROWED = re.compile("(?<=[\u3040-\u30ff\u3400-\u9fff])[,:;?!()](?! )")
_TO_FULL_WIDTH = 0xFEE0


def plain_characters(text: Rewritten) -> list[Guess]:
    """LF line ends, ordinary spaces, nothing invisible, and composed letters."""
    text = text.sub(_LINE_END, "\n").sub(_SPACE, " ").sub(_INVISIBLE, "").sub(_STRAY_JOINER, "")
    if not unicodedata.is_normalized("NFC", text.text):
        graphemes = (found for found in _GRAPHEME.finditer(text.text) if _BEYOND_ASCII.search(found[0]))
        text = text.edited(Edit(one.start(), one.end(), unicodedata.normalize("NFC", one[0])) for one in graphemes)
    return [Guess(0.9, text)]


def straighten(text: Rewritten) -> list[Guess]:
    """Quotation marks, dashes and dots as a keyboard has them. Some models write the others themselves."""
    if not _TYPOGRAPHY.search(text.text):
        return []
    _, in_values = syntax_and_values(text.text)

    def typed(found: re.Match[str]) -> str:
        plain = _TYPED.get(found[0], "-")
        return '\\"' if plain == '"' and in_values[found.start()] else plain

    # A program that curls quotation marks misses none.
    is_mixed = re.search(r"\w'\w", text.text) and "’" in text.text
    return [Guess(0.3 if is_mixed else 0.7, text.sub(_TYPOGRAPHY, typed))]


def widen(text: Rewritten) -> list[Guess]:
    """The forms NFKC and NFKD turn Chinese and Japanese punctuation into ASCII."""
    return [Guess(0.8, text.sub(_NARROWED, lambda found: chr(ord(found[0]) + _TO_FULL_WIDTH)))]
