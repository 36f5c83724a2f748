"""Arrange labelled keys so that a kernel can score many at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from hf_ext.watermark.scheme import Scheme

Label = str | int

_BLOCK = 1 << 15  # pairs of a watermark and a position that are scored together


class _KeyArray(np.ndarray):
    """Neither it nor its rows and columns show their values, as they would among the variables of a traceback."""

    def __repr__(self) -> str:
        return "<secret keys>"

    __str__ = __repr__


@dataclass(frozen=True, eq=False)
class KeyGroup:
    """Watermarks whose scores have one law on unmarked text, as they differ only in their keys.

    Attributes:
        keys: uint64, with a row for each label and a column for each of `weights`.
        weights: The share of tokens that each column's key marks.
    """

    labels: list[Label | None] = field(repr=False)
    keys: np.ndarray = field(repr=False)
    weights: tuple[float, ...]
    context_width: int

    def blocks(self, positions: int) -> Iterator["KeyGroup"]:
        """Parts whose scores at so many positions take bounded memory, or one watermark's worth."""
        size = max(1, _BLOCK // max(positions, 1))
        return (self.part(first, first + size) for first in range(0, len(self.keys), size))

    def part(self, first: int, end: int) -> "KeyGroup":
        return KeyGroup(self.labels[first:end], self.keys[first:end], self.weights, self.context_width)


def group_keys(schemes: Mapping[Label | None, Scheme]) -> list[KeyGroup]:
    members: dict[tuple[tuple[float, ...], int], dict[Label | None, tuple[int, ...]]] = defaultdict(dict)
    for label, scheme in schemes.items():
        keys, weights = zip(*scheme.weighted_keys, strict=True)
        members[weights, scheme.context_width][label] = keys
    return [
        KeyGroup(list(keys), np.array(list(keys.values()), np.uint64).view(_KeyArray), *law)
        for law, keys in members.items()
    ]
