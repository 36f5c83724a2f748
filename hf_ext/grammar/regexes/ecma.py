"""Read a pattern of ECMA-262, the dialect of JSON Schema."""

import re
from collections.abc import Iterable

from hf_ext.grammar.ranges import Ranges, invert, merge
from hf_ext.grammar.regexes import characters
from hf_ext.grammar.regexes.backtracking import Unenforceable, back_reference, capture
from hf_ext.grammar.regexes.reader import PatternReader, counts_of
from hf_ext.grammar.tree import Chars, Look, Node, Repeat, choice, concat, repeat

_SPACES = [ord(space) for space in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"]
_CLASSES = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": merge([(9, 13), (0x2000, 0x200A), *((space, space) for space in _SPACES)]),
}
_DOT = Chars(invert([(10, 10), (13, 13), (0x2028, 0x2029)]))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8}
_ASSERTION = re.compile(r"[$^]|\\[AZzbB]")
_BACKREFERENCE = re.compile(r"\\([1-9][0-9]*)|\\k<(\w+)>")
_OPENER = re.compile(r"\((?:\?(?:(?P<look><?[=!])|(?P<plain>:)|P?<(?P<name>\w+)>))?")
_COUNT = re.compile(r"(?:([*+?])|\{([0-9]+)(?:(,)([0-9]+)?)?\})\??")
_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]{1,5}|10[0-9a-fA-F]{4})\}")
_CONTROL = re.compile(r"c([A-Za-z])")
_PROPERTY = re.compile(r"[pP](?:\{[\w=]+\}|[A-Z])")


def read_ecma(pattern: str, backtracks: bool = False) -> Node:
    """Raises `ValueError` with the reason. With `backtracks`, groups and back-references are kept, and not refused."""
    return _Reader(pattern, backtracks).whole()


class _Reader(PatternReader):
    def __init__(self, source: str, backtracks: bool) -> None:
        super().__init__(source.removeprefix("(?i)"))  # not ECMA-262, but common
        self._ignores_case, self._backtracks = self.source != source, backtracks
        self._groups = 0

    def _next(self) -> str:
        if not (char := self.peek()):
            raise ValueError("it ends too early")
        self.at += 1
        return char

    def alternatives(self) -> Node:
        options: list[list[Node]] = [[]]
        while self.peek() not in ("", ")"):
            if self.skip("|"):
                options.append([])
            else:
                atom, count = self._atom(), self.take(_COUNT)
                repeated = Repeat if self._backtracks else repeat  # a group must stay even where it is repeated 0 times
                options[-1].append(repeated(atom, *counts_of(count)) if count else atom)
        return choice(map(concat, options))

    def _atom(self) -> Node:
        if found := self.take(_COUNT):
            raise ValueError(f"{found[0]} has nothing to repeat")
        if found := self.take(_ASSERTION):
            if found[0] in (r"\b", r"\B"):
                return characters.word_boundary(_CLASSES["w"], negated=found[0] == r"\B")
            return characters.TEXT_START if found[0] in ("^", r"\A") else characters.TEXT_END
        if found := self.take(_BACKREFERENCE):
            if not self._backtracks:
                raise Unenforceable("a backreference")
            return back_reference(found[1] or found[2])
        if found := self.take(_OPENER):
            return self._group(found)
        if self.skip("."):
            return _DOT
        if not self.skip("["):
            return Chars(self._cased(self._character()))
        negated = self.skip("^")
        ranges: list[tuple[int, int]] = []
        while not self.skip("]"):
            ranges += self._class_member()
        return Chars(invert(self._cased(ranges)) if negated else self._cased(ranges))

    def _group(self, opener: re.Match[str]) -> Node:
        captures = self._backtracks and not (opener["look"] or opener["plain"])
        self._groups += captures
        number, body = self._groups, self.alternatives()
        self._next()
        if look := opener["look"]:
            return Look(body, behind=look.startswith("<"), negated=look.endswith("!"))
        if captures and opener["name"]:
            body = capture(opener["name"], body)
        return capture(number, body) if captures else body

    def _class_member(self) -> Ranges:
        first = self._character()
        if self.source.startswith("-]", self.at) or not self.skip("-"):
            return first
        last = self._character()
        if any(len(end) != 1 or end[0][0] != end[0][1] for end in (first, last)):
            return (*first, (45, 45), *last)  # as in [\w-.], where the hyphen is itself
        if first > last:
            raise ValueError("a character range is out of order")
        return ((first[0][0], last[0][0]),)

    def _character(self) -> Ranges:
        if not self.skip("\\"):
            code = ord(self._next())
        elif found := self.take(_PAIR):
            code = ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        elif found := self.take(_CODE):
            code = int(found[found.lastindex or 0], 16)
        elif found := self.take(_CONTROL):
            code = ord(found[1]) % 32
        elif found := self.take(_PROPERTY):
            return characters.class_ranges("\\" + found[0], "ecma-262")
        elif (letter := self._next()).lower() in _CLASSES:
            return _CLASSES[letter] if letter.islower() else invert(_CLASSES[letter.lower()])
        elif letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
            raise ValueError(f"\\{letter} is not an escape")
        else:
            code = _CONTROLS.get(letter, ord(letter))
        return ((code, code),)

    def _cased(self, ranges: Iterable[tuple[int, int]]) -> Ranges:
        ranges = merge(ranges)
        if not self._ignores_case:
            return ranges
        letters = [chr(code) for low, high in ranges for code in range(low, min(high, 0x2000) + 1)]
        others = [ord(other) for letter in letters if len(other := letter.swapcase()) == 1]
        return merge([*ranges, *((other, other) for other in others)])
