"""The text of one window: its words, its lines, and the spans that a field can take."""

import functools
import itertools
import json
import math
import unicodedata
from dataclasses import replace

from hf_ext.grammar.schema.shapes import Number, String
from hf_ext.sources import Source, Stretch
from hf_ext.sources.numerals import json_number
from hf_ext.sources.words import chunks

_LONGEST_MATCH = 48  # chunks in a span that has to fit a pattern


def is_content(char: str) -> bool:
    """A letter, a digit, or a symbol such as €."""
    return unicodedata.category(char)[0] in "LNS"


class Passage:
    """A text that the model reads.

    Attributes:
        words: And punctuation marks.
        lines: For each, the index of its first word and that after its last.
        is_cased: Whether capitals tell anything, as they do not in a text that has only those, or none.
    """

    def __init__(self, text: str) -> None:
        self.text, self._source = text, Source(text)
        self.words = words = self._chunks(split_codes=False)
        firsts = [n for n in range(len(words)) if not n or "\n" in text[words[n - 1].end : words[n].start]]
        self.lines = list(itertools.pairwise([*firsts, len(words)]))
        self.is_laid_out = len(self.lines) > 2
        self.is_cased = any(map(str.isupper, text)) and any(map(str.islower, text))
        self.listed = functools.cache(self._listed)

    def _chunks(self, split_codes: bool) -> list[Stretch]:
        edges = itertools.pairwise([0, *itertools.accumulate(map(len, chunks(self.text, split_codes)))])
        return [Stretch(start, end) for start, end in edges if not self.text[start].isspace()]

    def written(self, span: Stretch) -> str:
        """As the model writes it inside a JSON string."""
        return json.dumps(" ".join(self.text[span.start : span.end].split()), ensure_ascii=False)[1:-1]

    def says_anything(self, span: Stretch) -> bool:
        return any(map(is_content, self.text[span.start : span.end]))

    def begins_line(self, offset: int) -> bool:
        return not self.text[self.text.rfind("\n", 0, offset) + 1 : offset].strip()

    def ends_line(self, offset: int) -> bool:
        return not self.text[offset:].partition("\n")[0].strip()

    def value(self, span: Stretch, shape: String | Number) -> str | float:
        """Of a numeral's readings, the first that fits."""
        if isinstance(shape, String):
            return self.text[span.start : span.end]
        readings = next(numeral.readings for numeral in self._source.numerals if numeral[:2] == span)
        value = next((value for value in readings if shape.accepts(json_number(value))), readings[0])
        return json_number(value) if shape.integer or value.as_tuple().exponent == 0 else float(value)

    def mentions(self, span: Stretch, shape: String | Number | None = None) -> list[Stretch]:
        """Where the same value stands, this span included."""
        value = self.text[span.start : span.end] if shape is None else self.value(span, shape)
        others = self._source.mentions(value)
        if isinstance(shape, String) and shape.accepts(value):
            others = [other for other in others if shape.accepts(self.text[other.start : other.end])]
        return sorted({span, *others})

    def _listed(self, shape: String | Number) -> list[Stretch] | None:
        """All the spans of this kind, or None if any words will do. Bounds are left for the end, to be reported."""
        if isinstance(shape, Number):
            return [Stretch(start, end) for start, end, _ in self._source.numerals]
        if not shape.matches:
            return None
        unbounded, parts = replace(shape, least=1, most=math.inf), self._chunks(split_codes=True)
        spans = (Stretch(a.start, b.end) for i, a in enumerate(parts) for b in parts[i : i + _LONGEST_MATCH])
        return [span for span in spans if unbounded.accepts(self.text[span.start : span.end])]
