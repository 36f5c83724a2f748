"""Split Unicode into the classes that some expressions tell apart, so that a set of characters is an int."""

import itertools
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from hf_ext.grammar.ranges import SURROGATES, Ranges
from hf_ext.grammar.tree import Chars, Node, Text, chars, walk

# The characters past ASCII, in blocks whose UTF-8 begins with the same byte.
_BLOCK_EDGES = [*range(0x80, 0x801, 0x40), *range(0x1000, 0x10001, 0x1000), 0x40000, 0x80000, 0xC0000, 0x100000]
_BLOCKS = [(low, end - 1) for low, end in itertools.pairwise([*_BLOCK_EDGES, sys.maxunicode + 1])]


def bits(mask: int) -> Iterator[int]:
    """The positions of the bits that are set."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class Alphabet:
    """Each bit of a mask is one class. `everything` is the mask of all characters."""

    def __init__(self, expressions: Iterable[Node]) -> None:
        nodes = [node for expression in expressions for node in walk(expression)]
        letters = set().union(*(node.text for node in nodes if isinstance(node, Text)))
        sets = {node.ranges for node in nodes if isinstance(node, Chars)} | {((ord(c), ord(c)),) for c in letters}
        edges = sorted({edge for ranges in sets for low, high in ranges for edge in (low, high + 1)})
        mixed = [(low, high) for low, high in _BLOCKS if bisect_left(edges, low + 1) < bisect_left(edges, high + 1)]
        toggles: dict[int, int] = defaultdict(int, {0: 0, sys.maxunicode + 1: 0})
        for index, ranges in enumerate([(SURROGATES,), *sorted(sets), *((block,) for block in mixed)]):
            for low, high in ranges:
                toggles[low] ^= 1 << index
                toggles[high + 1] ^= 1 << index
        self._edges = sorted(toggles)
        members: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by the sets that hold them
        inside = 0
        for low, end in itertools.pairwise(self._edges):
            inside ^= toggles[low]
            if not inside & 1:
                members[inside].append((low, end - 1))
        self._classes = list(members.values())
        self._mask_at = {low: 1 << index for index, spans in enumerate(self._classes) for low, _ in spans}
        self._masks: dict[Ranges, int] = {}
        self._chars: dict[int, Chars] = {}
        self._blocks = [self.mask((block,)) for block in mixed]
        self.everything = (1 << len(self._classes)) - 1

    def mask(self, ranges: Ranges) -> int:
        """For a set of characters from the expressions."""
        if ranges not in self._masks:
            mask = 0
            for low, high in ranges:
                for edge in self._edges[bisect_left(self._edges, low) : bisect_left(self._edges, high + 1)]:
                    mask |= self._mask_at.get(edge, 0)
            self._masks[ranges] = mask
        return self._masks[ranges]

    def chars(self, mask: int) -> Chars:
        if mask not in self._chars:
            self._chars[mask] = chars([span for index in bits(mask) for span in self._classes[index]])
        return self._chars[mask]

    def by_first_byte(self, mask: int) -> int:
        """These characters, and all that begin with the same byte as one of them."""
        for block in self._blocks:
            if mask & block:
                mask |= block
        return mask
