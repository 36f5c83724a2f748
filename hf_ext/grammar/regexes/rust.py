"""Read a pattern of Rust's regex crate. llguidance and pydantic use it, but do not tell what it found."""

import re
import sys

from hf_ext.grammar.ranges import Ranges, invert, merge, without
from hf_ext.grammar.regexes import characters
from hf_ext.grammar.regexes.reader import PatternReader, counts_of
from hf_ext.grammar.tree import ANY, Look, Node, chars, choice, concat, repeat

_FLAGS = re.compile(r"\(\?([imsxuUR]*)(?:-([imsxuUR]+))?([:)])")
_OPENER = re.compile(r"\((?:\?P?<[\w.\[\]]+>|(?!\?))")
_COUNT = re.compile(r"(?:([*+?])|\{\s*([0-9]{1,10})\s*(?:(,)\s*([0-9]{1,10})?\s*)?\})(\??)")
_BLANK = re.compile(r"(?:\s|#.*)*+")
_ASSERTION = re.compile(r"[$^]|\\[AzbB](?!\{[a-z])")
_WORD_EDGE = re.compile(r"\\(?:b\{(start|end)(-half)?\}|([<>]))")
_CODE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[xuU]\{([0-9a-fA-F]+)\})")
_NAMED_CLASS = re.compile(r"\\(?:[dswDSW]|[pP](?:\{[^{}]+\}|[A-Za-z]))")
_POSIX = re.compile(r"\[:(\^?)(alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit):\]")
_OPERATOR = re.compile(r"&&|--|~~")
_RANGE = re.compile(r"-(?![-\]])")
_CHARACTER = re.compile(r"[^\\]|\\[^0-9A-Za-z<>\x80-\U0010ffff]|\\[aftnrv]")
_CONTROLS = {r"\a": "\a", r"\f": "\f", r"\t": "\t", r"\n": "\n", r"\r": "\r", r"\v": "\v"}
_TURKISH_IS = (0x130, 0x131)  # Python takes these for cases of "i", and Rust does not


def read_rust(pattern: str) -> Node:
    """Raises `ValueError` with the reason."""
    return _Reader(pattern).whole()


class _Reader(PatternReader):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._flags = {"u"}

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.peek()
        return super().take(pattern)

    def peek(self, size: int = 1) -> str:
        if "x" in self._flags:
            super().take(_BLANK)
        return super().peek(size)

    def alternatives(self) -> Node:
        options: list[list[Node]] = [[]]
        while self.peek() not in ("", ")"):
            if self.skip("|"):
                options.append([])
            elif self.peek() not in "*+?{":
                options[-1].append(self._atom())
            elif options[-1] and (found := self.take(_COUNT)):
                options[-1][-1] = self._repeated(options[-1][-1], found)
            else:
                raise ValueError(f"{self.peek()} repeats nothing")
        return choice(map(concat, options))

    def _repeated(self, body: Node, found: re.Match[str]) -> Node:
        return repeat(body, *counts_of(found), lazy=bool(found[5]) != ("U" in self._flags))

    def _atom(self) -> Node:
        outer = self._flags
        if flags := self.take(_FLAGS):
            self._flags = (outer | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":
                return concat([])
        if flags or self.take(_OPENER):
            group = self.alternatives()
            if not self.skip(")"):
                raise ValueError("a parenthesis is never closed")
            self._flags = outer
            return group
        if self.peek() == "(":
            raise ValueError("Rust has no such group")
        if found := self.take(_ASSERTION):
            return self._assertion(found[0])
        if found := self.take(_WORD_EDGE):
            word, starts = chars(self._named(r"\w")), found[1] == "start" or found[3] == "<"
            outside = Look(word, behind=starts, negated=True)
            return outside if found[2] else concat([outside, Look(word, behind=not starts, negated=False)])
        if self.skip("."):
            return ANY if "s" in outer else chars([(10, 10), *[(13, 13)] * ("R" in outer)], negated=True)
        return chars(self._class() if self.skip("[") else self._member(in_class=False))

    def _assertion(self, source: str) -> Node:
        if source in (r"\b", r"\B"):
            return characters.word_boundary(self._named(r"\w"), negated=source == r"\B")
        if source in "^$" and "m" in self._flags:
            if "R" in self._flags:
                raise ValueError("the flag R is not supported with m. Write \\r?$ in its place")
            return characters.LINE_START if source == "^" else characters.LINE_END
        return characters.TEXT_START if source in ("^", r"\A") else characters.TEXT_END

    def _class(self) -> Ranges:
        negated = self.skip("^")
        leading = [(ord("]"), ord("]"))] * self.skip("]")
        while self.skip("-"):
            leading.append((ord("-"), ord("-")))
        ranges = merge([*leading, *self._union()])
        while operator := self.take(_OPERATOR):
            other = self._union()
            ranges, extra = without(ranges, invert(other) if operator[0] == "&&" else other), without(other, ranges)
            if operator[0] == "~~":
                ranges = merge([*ranges, *extra])
        self.skip("]")
        return invert(ranges) if negated else ranges

    def _union(self) -> Ranges:
        ranges: list[tuple[int, int]] = []
        while self.peek() != "]" and not _OPERATOR.match(self.source, self.at):
            if posix := self.take(_POSIX):
                members = self._cased(characters.class_ranges(f"[[:{posix[2]}:]]", "rust-regex"))
                ranges += invert(members) if posix[1] else members
            else:
                ranges += self._class() if self.skip("[") else self._member(in_class=True)
        return merge(ranges)

    def _member(self, in_class: bool) -> Ranges:
        if named := self.take(_NAMED_CLASS):
            return self._named(named[0])
        low = high = self._character()
        if in_class and self.take(_RANGE) and (high := self._character()) < low:
            raise ValueError("a character range is out of order")
        return self._cased(((low, high),))

    def _named(self, source: str) -> Ranges:
        positive = source[:2].lower() + source[2:]
        ranges = characters.class_ranges(positive if "u" in self._flags else f"(?-u:{positive})", "rust-regex")
        ranges = self._cased(ranges) if source[1] in "pP" else ranges
        return ranges if positive == source else invert(ranges)

    def _character(self) -> int:
        if found := self.take(_CODE):
            if (code := int(found[found.lastindex or 0], 16)) > (sys.maxunicode if "u" in self._flags else 127):
                raise ValueError(f"{found[0]} is no character")
            return code
        if not (found := self.take(_CHARACTER)):
            raise ValueError("it has an unknown escape, or ends too early")
        return ord(_CONTROLS.get(found[0], found[0][-1]))

    def _cased(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        others = characters.either_case(without(ranges, (_TURKISH_IS,)), 0 if "u" in self._flags else re.ASCII)
        return merge([*ranges, *without(others, (_TURKISH_IS,))])
