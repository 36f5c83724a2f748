"""Values in a form that is hashable, and equal where JSON Schema calls them equal.

A string is its UTF-8 bytes, an array is a tuple, and an object is a frozenset of pairs. A constant is its first letter,
because to Python `True` is 1.
"""

import bisect
import functools
import json
import math
import re
import sys
from collections.abc import Collection, Hashable

Value = Hashable

_CONSTANTS = {word.encode(): word[0].lower() for word in ("true", "false", "null", "True", "False", "None")}
_NUMBER = re.compile(rb"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MANTISSA = re.compile(rb"-?([0-9]*)\.?([0-9]*)")
_ESCAPE = re.compile(rb"\\([^ux]|x..|u[dD][89abAB]..\\u....|u(?![dD][89abAB])....)", re.DOTALL)
_SURE_DIGITS = 14  # the numbers that round to one float begin like one of its two neighbours, for so many digits
_LONGEST_INTEGER = 400
LONGEST_ESCAPE = 12


def read_word(word: bytes) -> Value | None:
    """The value of a number or constant, or None if it is neither."""
    if found := _NUMBER.fullmatch(word):
        return float(word) if found.lastindex or len(word) > _LONGEST_INTEGER else int(word)
    return _CONSTANTS.get(word)


def read_escape(escape: bytes) -> bytes | None:
    """The character of an escape of JSON or Python, or None until it is whole."""
    if not _ESCAPE.fullmatch(escape):
        return None
    try:
        return str(json.loads(b'"%b"' % escape.replace(b"\\x", b"\\u00"))).encode(errors="surrogatepass")
    except ValueError:
        return escape[1:]  # such as \'


class ValueSet(frozenset[Value]):
    """Its numbers and constants are also kept in the order of their spellings, so that a long array stays quick."""

    _words: tuple[str, ...] = ()
    has_containers = False

    @staticmethod
    def of(values: Collection[Value]) -> "ValueSet":
        return values if isinstance(values, ValueSet) else functools.reduce(ValueSet.plus, values, _EMPTY)

    def plus(self, value: Value) -> "ValueSet":
        larger, words = ValueSet(self | {value}), list(self._words)
        for word in _spellings(value):
            bisect.insort(words, word)
        larger._words, larger.has_containers = tuple(words), self.has_containers or isinstance(value, tuple | frozenset)
        return larger

    def has_one_from(self, word: bytes) -> bool:
        """Whether a number or constant which begins with `word` might turn out to be one of these values."""
        if word[:1].isalpha():
            return word[:1].decode().lower() in self
        whole, places = _MANTISSA.match(word).groups()  # type: ignore[union-attr]
        digits = (whole + places).lstrip(b"0")[:_SURE_DIGITS].decode()
        start = ("-" if word.startswith(b"-") else "+") + digits
        at = bisect.bisect_left(self._words, start)
        may_be_zero = not digits or places.startswith(b"0" * 200)
        return (may_be_zero and 0 in self) or (at < len(self._words) and self._words[at].startswith(start))


_EMPTY = ValueSet()


def _spellings(value: Value) -> list[str]:
    if not isinstance(value, int | float) or not value:
        return []
    return [("-" if value < 0 else "+") + digits for digits in _leading_digits(abs(value))]


def _leading_digits(number: float) -> set[str]:
    number = min(number, sys.float_info.max)
    nearby = (math.nextafter(number, 0), number, math.nextafter(number, math.inf))
    return {f"{near:.30e}".replace(".", "")[:_SURE_DIGITS] for near in nearby}
