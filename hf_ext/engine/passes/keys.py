"""Which keys each token of a pass attends to, and where they lie."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from hf_ext.devices import Index
from hf_ext.engine.memory.layout import Reach
from hf_ext.engine.memory.tree import Run
from hf_ext.engine.passes.batch import Batch, Feed


@dataclass(eq=False)
class KeyStretch:
    """The positions from `first` up to `stop`, of one run or of several in a row. Position p is entry `base + p`."""

    first: int
    stop: int
    base: int
    readers: list[Feed]


class KeyPiece(NamedTuple):
    """The part of a stretch that one feed sees."""

    first: int
    stop: int
    base: int


def select(tensor: torch.Tensor, which: slice | Index) -> torch.Tensor:
    return tensor[which] if isinstance(which, slice) else tensor.index_select(0, which.on(tensor.device))


def as_selection(indices: np.ndarray) -> slice | Index:
    """A slice where possible, since that reads in place."""
    in_order = indices[-1] - indices[0] == len(indices) - 1 and (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if in_order else Index(indices)


class Keys:
    """For the layers of one reach. If they are `gathered`, entries count among `self.entries` and not in the pool."""

    def __init__(self, batch: Batch, reach: Reach, gathered: bool = False) -> None:
        self.batch, self.reach = batch, reach
        by_run: dict[Run, KeyStretch] = {}
        for feed in batch.feeds.values():
            run, seen = feed.run, reach.first_seen(feed.begin)
            while run.parent is not None and run.end > seen:
                if run not in by_run:
                    by_run[run] = KeyStretch(run.end, batch.reached(run), run.extents[reach].base, [])
                by_run[run].first = min(by_run[run].first, max(run.start, seen))
                by_run[run].readers.append(feed)
                run = run.parent
        self.stretches: list[KeyStretch] = []  # each after those of its ancestors
        for run in sorted(by_run, key=lambda run: run.start):
            own, above = by_run[run], by_run.get(run.parent or run, by_run[run])
            if above is not own and (above.base, above.stop, above.readers) == (own.base, own.first, own.readers):
                above.stop, by_run[run] = own.stop, above
            else:
                self.stretches.append(own)
        if gathered:
            self.entries, size = as_selection(self._entries()), 0
            for stretch in self.stretches:
                stretch.base, size = size - stretch.first, size + stretch.stop - stretch.first

    def _entries(self) -> np.ndarray:
        return np.concatenate([np.arange(s.first, s.stop) + s.base for s in self.stretches])

    @functools.cached_property
    def written(self) -> slice | Index:
        """The pool's entries for the pass's own tokens."""
        bases = [run.extents[self.reach].base for run in self.batch.feeds]
        return as_selection(self.batch.positions + self.batch.per_token(bases))

    def pieces(self, stretches: Iterable[KeyStretch]) -> dict[Feed, list[KeyPiece]]:
        """What each feed sees of these stretches, in order. A feed that sees nothing is left out."""
        found: dict[Feed, list[KeyPiece]] = {feed: [] for feed in self.batch.feeds.values()}
        for stretch in stretches:
            for feed in stretch.readers:
                first, stop = max(stretch.first, self.reach.first_seen(feed.begin)), min(stretch.stop, feed.end)
                if first < stop:
                    found[feed].append(KeyPiece(first, stop, stretch.base))
        return {feed: pieces for feed, pieces in found.items() if pieces}

    def tokens_of(self, feeds: Iterable[Feed]) -> np.ndarray:
        """Their indices in the pass."""
        offsets = self.batch.offsets
        return np.concatenate([np.arange(offsets[feed], offsets[feed] + feed.size) for feed in feeds])


def count_keys(pieces: list[KeyPiece]) -> int:
    return sum(piece.stop - piece.first for piece in pieces)
