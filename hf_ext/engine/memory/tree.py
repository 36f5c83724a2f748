"""Every sequence that the engine knows, as a tree of token runs, so that what sequences share is stored once.

Keeping prefixes in a tree follows Zheng et al., "SGLang" (2024). A sequence joins the tree before it is computed, so
others can share its tokens from the first pass on. The end of a run is a point from which any sequence can go on: the
run keeps the recurrent state there, and what a sliding window sees from there.
"""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hf_ext.engine.memory.layout import Layout
from hf_ext.engine.memory.pool import Extent, Pool

_FEW_STEPS = 32  # the most tokens that a stepwise layer takes one by one, for the sake of a shared prefix

State = dict[int, Any]  # transformers' cache layer, for each recurrent layer. It is never changed in place.


class Origin(NamedTuple):
    """Sequences share tokens only if they have the same origin."""

    version: Hashable  # of the model's weights and settings
    adapter: str | None = None


@dataclass(eq=False)
class MediaSpan:
    """The positions from a prompt's first image or sound to its last. They are one run, which is never split."""

    start: int
    end: int
    key: int  # a negative digest of their content, which stands for their first token in the tree
    shift: int  # the position ids of the tokens that follow, less their positions
    inputs: dict[str, Any]  # the model's, for the prompt up to `end`


class Run:
    """`tokens` from position `start`, of which those below the position `computed` are in the pool.

    It lives while it has children, or `holders`: branches that end in it, and keepers.
    """

    def __init__(self, parent: "Run | None", tokens: np.ndarray, origin: Origin, pool: Pool) -> None:
        self.parent, self.tokens, self.origin = parent, tokens, origin
        self.start: int = 0 if parent is None else parent.end
        self.shift: int = 0 if parent is None else parent.shift
        self.computed = self.start
        self.children: dict[int, list[Run]] = {}  # by first token. Logits are not kept, so siblings may begin alike.
        self.holders: set[Holder] = set()
        self.extents = {reach: Extent(self.start, self.start) for reach in pool.lanes}
        self.state: State | None = None  # at `computed`
        self.is_media = False
        self.media: MediaSpan | None = None  # until it is computed

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> list["Run"]:
        """Its ancestors and itself, without the root."""
        runs, run = [], self
        while run.parent is not None:
            runs.append(run)
            run = run.parent
        return runs[::-1]


class Holder:
    def note_split(self, head: Run) -> None:
        """A run that it holds has given its first tokens to a new parent."""


class Branch(Holder):
    """A sequence under way, which ends with `tip`. Its first `shared` tokens were in the tree already."""

    def __init__(self, tip: Run, shared: int) -> None:
        self.tip, self.shared = tip, shared
        tip.holders.add(self)


class Tree:
    def __init__(self, layout: Layout) -> None:
        self.layout, self.pool = layout, Pool(layout)
        self._roots: dict[Origin, Run] = {}

    def open(self, origin: Origin, tokens: np.ndarray, shareable: int, media: MediaSpan | None = None) -> Branch:
        """Add a sequence. The tokens from `shareable` on are its own, because it needs their logits."""
        tokens = tokens.copy()
        if media is not None:
            tokens[media.start] = media.key
        if origin not in self._roots:
            self._roots[origin] = Run(None, tokens[:0], origin, self.pool)
        run, shared, alike = self._longest_match(self._roots[origin], tokens[:shareable])
        if self.layout.is_stepwise and shareable - shared > _FEW_STEPS:
            run, shared, alike = self._roots[origin], 0, 0
        run = run if shared == run.end else self.split(run, shared)
        # Where it could not go on from the point at which it parts from another, it leaves such a point for the next.
        ends = {alike, len(tokens), *(() if media is None else (media.start, media.end))}
        for end in sorted(end for end in ends if end > shared):
            run = self._add(run, tokens[run.end : end])
            if media is not None and run.start == media.start:
                run.is_media, run.media, run.shift = True, media, media.shift
        return Branch(run, shared)

    def find(self, origin: Origin, tokens: np.ndarray) -> Run | None:
        """The run in which the longest known prefix ends."""
        return self._longest_match(self._roots[origin], tokens)[0] if origin in self._roots else None

    def _longest_match(self, root: Run, tokens: np.ndarray) -> tuple[Run, int, int]:
        """The run and length of the longest prefix to go on from, and the length of the longest that is alike."""
        best, longest, alike, parents = root, 0, 0, [root]
        while parents:
            start = (parent := parents.pop()).end
            for run in parent.children.get(int(tokens[start]), ()) if start < len(tokens) else ():
                end = start + common_prefix(run.tokens, tokens[start:])
                alike = max(alike, end)
                if end > longest and self.can_split(run, end):
                    best, longest = run, end
                if end == run.end:
                    parents.append(run)
        return best, longest, alike

    def can_split(self, run: Run, position: int) -> bool:
        if position == run.end or (position >= run.computed and not run.is_media):
            return True
        seen = (extent.first <= max(run.start, reach.first_seen(position)) for reach, extent in run.extents.items())
        return not self.layout.recurrent and not run.is_media and all(seen)

    def split(self, run: Run, position: int) -> Run:
        """Return a new parent, with the tokens before `position`."""
        assert run.parent is not None
        self._detach(run)
        head = self._add(run.parent, run.tokens[: position - run.start])
        head.computed = min(run.computed, position)
        head.extents = {reach: self.pool.lanes[reach].split(extent, position) for reach, extent in run.extents.items()}
        if run.computed <= position:
            head.state, run.state = run.state, None
        run.parent, run.tokens, run.start = head, run.tokens[position - run.start :], position
        run.computed = max(run.computed, position)
        head.children[int(run.tokens[0])] = [run]
        for holder in run.holders:
            holder.note_split(head)
        return head

    def extend(self, branch: Branch, tokens: np.ndarray) -> None:
        """Make the branch these tokens, which begin with its own."""
        tip, new = branch.tip, tokens[branch.tip.end :]
        if len(new) and len(tip.holders) == 1 and not tip.children:
            tip.tokens = np.concatenate([tip.tokens, new])
        elif len(new):
            self._move(branch, self._add(tip, new.copy()))

    def rewind(self, branch: Branch, length: int) -> None:
        """Take back tokens that no other branch can have shared yet."""
        tip = branch.tip
        if length == tip.start and tip.parent is not None:
            self._move(branch, tip.parent)
        elif length < tip.end:
            assert tip.computed <= length or not self.layout.recurrent
            tip.tokens, tip.computed = tip.tokens[: length - tip.start], min(tip.computed, length)

    def trim(self, run: Run, has_ended: bool = False) -> None:
        """Give up what its windows have passed, and if it `has_ended`, its room to grow."""
        for reach, extent in run.extents.items():
            self.pool.lanes[reach].narrow(extent, reach.first_seen(run.computed), run.end if has_ended else extent.stop)

    def release(self, run: Run, holder: Holder) -> None:
        run.holders.discard(holder)
        while not run.holders and not run.children:
            if run.parent is None:
                del self._roots[run.origin]
                return
            self._detach(run)
            for reach, extent in run.extents.items():
                self.pool.lanes[reach].narrow(extent, extent.first, extent.first)
            run = run.parent

    def _move(self, branch: Branch, tip: Run) -> None:
        old, branch.tip = branch.tip, tip
        tip.holders.add(branch)
        self.release(old, branch)

    def _add(self, parent: Run, tokens: np.ndarray) -> Run:
        run = Run(parent, tokens, parent.origin, self.pool)
        parent.children.setdefault(int(tokens[0]), []).append(run)
        return run

    def _detach(self, run: Run) -> None:
        assert run.parent is not None
        siblings = run.parent.children[first := int(run.tokens[0])]
        siblings.remove(run)
        if not siblings:
            del run.parent.children[first]

    def runs(self) -> Iterator[Run]:
        pending = list(self._roots.values())
        while pending:
            run = pending.pop()
            pending += itertools.chain.from_iterable(run.children.values())
            if run.parent is not None:
                yield run

    def check(self) -> None:
        """Assert that the tree and the pool agree, and that neither holds anything dead."""
        runs = list(self.runs())
        assert all(root.children for root in self._roots.values())
        for run in runs:
            assert run.parent is not None and run in run.parent.children[int(run.tokens[0])]
            assert run.parent.end == run.start <= run.computed <= run.end and (run.holders or run.children)
            if run.computed > run.start:
                assert run.parent.computed == run.start and (run.state is not None) == bool(self.layout.recurrent)
                for reach, extent in run.extents.items():
                    seen = max(run.start, reach.first_seen(run.computed))
                    assert seen >= run.computed or extent.first <= seen < run.computed <= extent.stop
        for reach, lane in self.pool.lanes.items():
            assert lane.extents == {extent for run in runs if (extent := run.extents[reach]).first < extent.stop}
            places = sorted((extent.base + extent.first, extent.base + extent.stop) for extent in lane.extents)
            edges = [0, *itertools.chain.from_iterable(places), lane.top, lane.size]
            assert edges == sorted(edges) and lane.live == sum(stop - first for first, stop in places)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Its length."""
    size = min(len(first), len(second))
    differs = first[:size] != second[:size]
    return int(differs.argmax()) if differs.any() else size
