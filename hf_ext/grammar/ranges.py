"""Sets of characters, as sorted ranges of code points that include both ends."""

import sys
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]

SURROGATES = (0xD800, 0xDFFF)


def merge(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def invert(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [-1, *(edge for span in merge(ranges) for edge in span), sys.maxunicode + 1]
    return tuple((a + 1, b - 1) for a, b in zip(edges[::2], edges[1::2], strict=True) if a + 1 < b)


def without(ranges: Iterable[tuple[int, int]], others: Iterable[tuple[int, int]]) -> Ranges:
    return invert([*invert(ranges), *others])


def contains(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)
