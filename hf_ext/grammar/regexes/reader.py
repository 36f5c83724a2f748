"""What the readers of regular expressions and of GBNF have in common."""

import re

from hf_ext.grammar.tree import Node

COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Reader:
    """A place in a text, which moves past whatever is taken."""

    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0

    def peek(self, size: int = 1) -> str:
        return self.source[self.at : self.at + size]

    def skip(self, expected: str) -> bool:
        if found := self.peek(len(expected)) == expected:
            self.at += len(expected)
        return found

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.at):
            self.at = found.end()
        return found


class PatternReader(Reader):
    def alternatives(self) -> Node:
        """Read as far as a closing parenthesis or the end."""
        raise NotImplementedError

    def whole(self) -> Node:
        expression = self.alternatives()
        if self.peek():
            raise ValueError("a parenthesis is never opened")
        return expression


def counts_of(quantifier: re.Match[str]) -> tuple[int, int | None]:
    """The least and the most. The first four groups are a mark such as `*`, and the three parts of `{2,5}`."""
    mark, low, comma, high = quantifier.groups()[:4]
    if mark:
        return COUNTS[mark]
    if comma and not high:
        return int(low), None
    if int(high or low) < int(low):
        raise ValueError(f"the counts of {quantifier[0]} are out of order")
    return int(low), int(high or low)
