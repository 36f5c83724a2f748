"""Tell when a number or a list has fallen into a loop that would run to the length limit."""

import re

from hf_ext.grammar.schema.relaxing import Extent
from hf_ext.sequence.nesting import Nesting

# A number of 64 bits has 20 digits, and one of 128 bits has 39.
_LOOPING_DIGITS, _MOST_DIGITS = 24, 40
_DIGIT_LOOP = re.compile(rb"([0-9]{1,10})\1+")
_NUMBER = re.compile(rb"(?<![0-9.eE+])([0-9]+)(?:\.([0-9]+))?\Z")
_LONGEST_NUMBER = 400

_LOOPING_BYTES, _LOOPING_BYTES_WITHOUT_STRINGS = 200, 1000  # a run of zeros or flags may well be data
_LEAST_REPEATS, _LONGEST_BLOCK = 6, 2000


def digits_run_away(text: bytes, extent: Extent) -> bool:
    """`text` ends in a number."""
    if not text[-20:].isdigit() or not (number := _NUMBER.search(text[-_LONGEST_NUMBER:])):
        return False
    whole, places = number.groups()
    digits = len((whole + places).lstrip(b"0")) if places else len(whole)
    if not places and digits <= extent.digits:
        return False
    loops = digits >= _LOOPING_DIGITS and _DIGIT_LOOP.match(text[:-31:-1])
    return len(places or whole) >= _MOST_DIGITS or bool(loops and loops.end() >= 20)


def only_loses_precision(text: bytes) -> bool:
    """Whether the number that `text` ends in would be the same float with more digits."""
    number = _NUMBER.search(text[-_LONGEST_NUMBER:])
    return bool(number and number[2])


def looping_list(text: bytes, nesting: Nesting, extent: Extent) -> bytes | None:
    """If `text` ends in the same items over and over, the brackets that are open in their list."""
    if len(text) <= _LOOPING_BYTES or b"[" not in nesting.brackets:
        return None
    tail = len(text) - _LOOPING_BYTES
    if (earlier := text.rfind(text[tail:], max(0, tail - _LONGEST_BLOCK), len(text) - 1)) < 0:
        return None
    block, commas = text[earlier - tail :], list[bytes]()
    repeats = max(_LEAST_REPEATS, extent.items, 0 if b'"' in block else _LOOPING_BYTES_WITHOUT_STRINGS // len(block))
    if len(block) * repeats > len(text) or not text.endswith(block * repeats):
        return None
    if nesting.after(block, commas) != nesting or not commas:
        return None
    outermost = min(commas, key=len)
    return outermost if outermost.endswith(b"[") else None
