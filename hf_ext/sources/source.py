"""Where a text mentions a value."""

import functools
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from hf_ext.sources.numerals import Numeral, find_numerals, json_number
from hf_ext.sources.words import chunks


class Stretch(NamedTuple):
    """`text[start:end]`."""

    start: int
    end: int

    def overlaps(self, other: "Stretch") -> bool:
        return self.start < other.end and other.start < self.end


class Source:
    def __init__(self, text: str) -> None:
        self.text = text
        self._edges: dict[bool, set[int]] = {}
        self._strings: dict[str, list[Stretch]] = {}

    @functools.cached_property
    def numerals(self) -> list[Numeral]:
        return find_numerals(self.text)

    @functools.cached_property
    def numbers(self) -> dict[int | float, list[Stretch]]:
        """Every value that a numeral may mean, with its mentions."""
        found = defaultdict(list)
        for start, end, readings in self.numerals:
            for value in dict.fromkeys(map(json_number, readings)):
                found[value].append(Stretch(start, end))
        return dict(found)

    def mentions(self, value: str | float) -> list[Stretch]:
        """A string's mentions are whole words, with any whitespace for its own. Failing that, they may split codes."""
        if not isinstance(value, str):
            return self.numbers.get(value, [])
        if value not in self._strings:
            pattern = r"\s+".join(map(re.escape, value.split()))
            found = [Stretch(*match.span(1)) for match in re.finditer(f"(?=({pattern}))", self.text) if pattern]
            self._strings[value] = self._whole(found, split_codes=False) or self._whole(found, split_codes=True)
        return self._strings[value]

    def _whole(self, stretches: list[Stretch], split_codes: bool) -> list[Stretch]:
        if split_codes not in self._edges:
            self._edges[split_codes] = {0, *itertools.accumulate(map(len, chunks(self.text, split_codes)))}
        return list(filter(self._edges[split_codes].issuperset, stretches))
