"""The tokens of one pass."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from hf_ext.engine.memory.layout import Reach
from hf_ext.engine.memory.pool import Need
from hf_ext.engine.memory.tree import Branch, Run, State, Tree

_LEAST_ROOM = 32  # tokens that a growing run gets beyond its need


@dataclass(eq=False)
class Feed:
    """A run's positions from `begin` up to `end`."""

    run: Run
    begin: int
    end: int
    grows: bool = False  # whether more tokens will be added to the run
    state: State | None = None  # at `end`, once the pass has run

    @property
    def size(self) -> int:
        return self.end - self.begin


class Batch:
    """A run's feed comes after its parent's. Add all feeds first, and then ask where they lie."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.feeds: dict[Run, Feed] = {}
        self.size = 0

    def reached(self, run: Run) -> int:
        """How far the run is computed after this pass."""
        return self.feeds[run].end if run in self.feeds else run.computed

    def lacking(self, branch: Branch) -> list[Run]:
        """Its runs that this pass does not complete, in order."""
        runs, run = [], branch.tip
        while run.parent is not None and self.reached(run) < run.end:
            runs.append(run)
            run = run.parent
        return runs[::-1]

    def add(self, branch: Branch, most: int) -> int:
        """Feed up to so many more of the branch's tokens, but no media. Return how many."""
        before = self.size
        for run in itertools.takewhile(lambda run: not run.is_media, self.lacking(branch)):
            if (size := min(run.end - self.reached(run), most - (self.size - before))) <= 0:
                break
            self.add_run(run, size)
        return self.size - before

    def add_run(self, run: Run, size: int) -> None:
        self.feeds.setdefault(run, Feed(run, run.computed, run.computed)).end += size
        self.size += size

    @functools.cached_property
    def offsets(self) -> dict[Feed, int]:
        """Where each feed begins among the pass's tokens."""
        feeds = self.feeds.values()
        return dict(zip(feeds, itertools.accumulate((feed.size for feed in feeds), initial=0), strict=False))

    def index_of(self, branch: Branch, position: int) -> int | None:
        """Where the branch's token at this position lies in the pass, if it does."""
        run = branch.tip
        while run.start > position and run.parent is not None:
            run = run.parent
        feed = self.feeds.get(run)
        return self.offsets[feed] + position - feed.begin if feed and feed.begin <= position < feed.end else None

    def per_token(self, values: list[int]) -> np.ndarray:
        """Each feed's value, repeated for its tokens."""
        return np.repeat(np.array(values, np.int64), [feed.size for feed in self.feeds.values()])

    @functools.cached_property
    def positions(self) -> np.ndarray:
        return np.arange(self.size) + self.per_token([feed.begin - offset for feed, offset in self.offsets.items()])

    def ids(self) -> np.ndarray:
        return np.concatenate([f.run.tokens[f.begin - f.run.start : f.end - f.run.start] for f in self.feeds.values()])

    def reserve(self, at_any_cost: bool = False) -> None:
        pool = self.tree.pool
        pool.reserve({reach: self._needs(reach) for reach in pool.lanes}, at_any_cost)

    def _needs(self, reach: Reach) -> list[Need]:
        needs = []
        for run, feed in self.feeds.items():
            if (extent := run.extents[reach]).stop < feed.end:
                stop = run.end if reach.size is None else feed.end
                room = max(_LEAST_ROOM, (stop - extent.first) // 8) if feed.grows else 0
                needs.append(Need(extent, stop + room, feed.begin))
        return needs

    def commit(self) -> None:
        """Until now, a failed pass has changed nothing."""
        for run, feed in self.feeds.items():
            run.computed, run.state, run.media = feed.end, feed.state, None
