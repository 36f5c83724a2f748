"""Read llama.cpp's GBNF."""

import re
import sys
from typing import NoReturn

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.regexes.reader import Reader, counts_of
from hf_ext.grammar.tree import ANY, EMPTY, Name, Node, Rules, Token, chars, choice, concat, repeat, text

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_BAR = re.compile(rf"{_SPACE_OR_LINES.pattern}\|")
_NAME = re.compile(r"[\w-]+")  # llama.cpp refuses "_" and letters past ASCII, which are common and harmless
_TOKEN = re.compile(r"!?<(?:\[[0-9]{1,10}\]|(?!\[)[^>]*)>")
_COUNT = re.compile(r"([*+?])|\{\s*([0-9]{1,20})\s*(?:(,)\s*([0-9]{1,20})?\s*)?\}")
_PLAIN = re.compile(r'[^"\\]+')
_CODE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{char: char for char in '\\"[]-'}}


def read_gbnf(source: str) -> Rules:
    """The rules, with a "start" that leads to `root`. A rule of that name in the source becomes "start "."""
    return _Reader(source.removeprefix("\ufeff")).rules()


def _renamed(name: str) -> str:
    return "start " if name == "start" else name


class _Reader(Reader):
    def __init__(self, source: str) -> None:
        super().__init__(source)
        self._uses: dict[str, int] = {}  # where each name is first used

    def _fail(self, problem: str) -> NoReturn:
        line, excerpt = self.source.count("\n", 0, self.at) + 1, self.source[self.at : self.at + 20]
        place = f"at {excerpt!r}" if excerpt else "at the end"
        raise GrammarError(f"The GBNF grammar is invalid on line {line}, {place}: {problem}.")

    def rules(self) -> Rules:
        rules: dict[str, Node] = {"start": Name("root")}
        while self.take(_SPACE_OR_LINES) and self.peek():
            name = self.take(_NAME) or self._fail("expected a rule's name")
            self.take(_SPACE)
            if not self.skip("::="):
                self._fail("expected ::=. To continue a rule on the next line, put parentheses around it")
            rules[_renamed(name[0])] = self._alternatives(_SPACE)  # as in llama.cpp, the last definition holds
            if self.peek() not in "\r\n":
                self._fail("expected the end of the line")
        for used, at in self._uses.items():
            if _renamed(used) not in rules:
                self.at = at
                self._fail(f"the rule {used} is not defined")
        if "root" not in rules:
            raise GrammarError("The GBNF grammar is invalid: it has no rule named root, where the text begins.")
        return rules

    def _alternatives(self, space: re.Pattern[str]) -> Node:
        options: list[Node] = []
        while not options or self.take(_BAR):
            self.take(_SPACE_OR_LINES)
            parts = []
            while (part := self._atom()) is not None:
                while self.take(space) and (counts := self._counts()):
                    part = repeat(part, *counts)
                parts.append(part)
            options.append(concat(parts))
        return choice(options)

    def _counts(self) -> tuple[int, int | None] | None:
        if not (found := self.take(_COUNT)):
            return self._fail("expected a count such as {2}, {2,} or {0,5}") if self.peek() == "{" else None
        try:
            return counts_of(found)
        except ValueError as error:
            self._fail(str(error))

    def _atom(self) -> Node | None:
        if self.skip('"'):
            pieces = []
            while not self.skip('"'):
                pieces.append(plain[0] if (plain := self.take(_PLAIN)) else self._character())
            return text("".join(pieces))
        if self.skip("["):
            return self._class()
        if self.skip("."):
            return ANY
        if self.skip("("):
            group = self._alternatives(_SPACE_OR_LINES)
            return group if self.skip(")") else self._fail("expected )")
        if name := self.take(_NAME):
            self._uses.setdefault(name[0], name.start())
            return Name(_renamed(name[0]))
        if self.peek() in ("<", "!"):
            token = self.take(_TOKEN) or self._fail("expected a token such as <think>, <[7]> or !<think>")
            return Token(token[0])
        return None

    def _class(self) -> Node:
        negated, ranges = self.skip("^"), []
        while not self.skip("]"):
            low = high = ord(self._character())
            if self.peek(2) != "-]" and self.skip("-"):
                high = ord(self._character())
            ranges.append((low, high))
        # llama.cpp reads [] and [^] as no element at all, and a range that is out of order as empty.
        return chars([(low, high) for low, high in ranges if low <= high], negated) if ranges else EMPTY

    def _character(self) -> str:
        if code := self.take(_CODE):
            # A range up to \UFFFFFFFF is a way to say "all the rest".
            return chr(min(int(code[0][2:], 16), sys.maxunicode))
        if not (char := self.peek()):
            self._fail("a string or a character class is never closed")
        if char != "\\":
            self.at += 1
            return char
        if (escaped := self.peek(2)[1:]) not in _ESCAPES:
            self._fail(r"GBNF's only escapes are \xHH, \uHHHH, \UHHHHHHHH, \t, \r, \n, \\, \", \[, \] and \-")
        self.at += 2
        return _ESCAPES[escaped]
