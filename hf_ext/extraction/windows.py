"""Cut a document into overlapping windows, between sentences or lines where it can."""

import re
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from hf_ext.sources import Stretch

_BREAKS = [re.compile(gap) for gap in (r"(?<=[.!?])\s+(?![a-z])|\s*\n\s*|(?<=[。！？])", r"\s+", r"\b")]


class Window(NamedTuple):
    """Its neighbours hold what lies before `own.start` and after `own.end`."""

    start: int
    end: int
    own: Stretch

    def may_cut(self, span: Stretch) -> bool:
        """Whether `span` touches an edge, past which it may go on, and a neighbour has all of it."""
        at_start = span.start == self.start and span.end <= self.own.start
        return at_start or (span.end == self.end and span.start >= self.own.end)


def cut_windows(text: str, token_starts: list[int], size: int) -> list[Window]:
    """Each has at most `size` tokens, and shares about an eighth of that with the next."""
    start, last = len(text) - len(text.lstrip()), len(text.rstrip())
    stretches = []
    while (limit := (first := bisect_right(token_starts, start) - 1) + size) < len(token_starts):
        if token_starts[limit] >= last:
            break
        end = _break_near(
            text, token_starts[limit], token_starts[first + size // 2], max(token_starts[limit], start + 1)
        )
        stretches.append(Stretch(start, start + len(text[start:end].rstrip())))
        shared = bisect_left(token_starts, end)
        aim, earliest, latest = (token_starts[max(first, shared - size // part)] for part in (8, 4, 12))
        start = max(start + 1, _break_near(text, aim, earliest, latest))
        start += len(re.compile(r"\s*").match(text, start)[0])  # type: ignore[index]
    stretches.append(Stretch(start, last))
    ends, starts = [0, *(end for _, end in stretches)], [*(start for start, _ in stretches[1:]), len(text)]
    return [
        Window(*stretch, Stretch(ends[n], starts[n]))
        for n, stretch in enumerate(stretches)
        if stretch.start < stretch.end
    ]


def _break_near(text: str, aim: int, earliest: int, latest: int) -> int:
    """The start of a sentence, or else of a word, or else `aim` itself."""
    for pattern in _BREAKS:
        found = [gap.end() for gap in pattern.finditer(text, earliest, latest + 1) if earliest < gap.end() <= latest]
        if found:
            return min(found, key=lambda offset: abs(offset - aim))
    return aim
