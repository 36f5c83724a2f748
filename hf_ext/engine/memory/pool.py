"""The keys and values of all sequences. A run's lie side by side, so that attention can read them in place.

Room is handed out from the top. When there is none left, or half of the pool is dead, the live entries move to new
tensors of a size that fits them. So memory follows the live tokens.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from hf_ext.devices import Index, free_bytes
from hf_ext.engine.memory.layout import Layout, Reach

SMALL_BYTES = 64 << 20  # so much is taken without asking how much memory is free
_SHARE_OF_FREE = 0.7  # the rest is for a pass's activations
_LEAST_SIZE = 128


class PoolFull(Exception):
    """Nothing has changed."""


class PoolBroken(Exception):
    """A move failed halfway, so the contents are lost."""


@dataclass(eq=False, slots=True)
class Extent:
    """Room for the positions from `first` up to `stop`. Position p is entry `base + p`."""

    first: int
    stop: int
    base: int = 0


class Need(NamedTuple):
    """`extent` must reach `stop`. Its positions below `written` have contents."""

    extent: Extent
    stop: int
    written: int


class Lane:
    """The layers of one reach, which keep the same tokens. Each has two tensors of `(entries, heads, size)`."""

    def __init__(self) -> None:
        self.tensors: dict[int, list[torch.Tensor]] = {}
        self.extents: set[Extent] = set()
        self.size = self.top = self.live = 0

    def store(self, layer: int, entries: slice | Index, new: list[torch.Tensor]) -> list[torch.Tensor]:
        if layer not in self.tensors:
            self.tensors[layer] = [states.new_empty(self.size, *states.shape[1:]) for states in new]
        for tensor, states in zip(self.tensors[layer], new, strict=True):
            tensor[entries if isinstance(entries, slice) else entries.on(tensor.device)] = states
        return self.tensors[layer]

    def narrow(self, extent: Extent, first: int, stop: int) -> None:
        """Give up what lies outside these positions."""
        before = extent.stop - extent.first
        extent.stop = max(extent.first, min(extent.stop, stop))
        extent.first = min(extent.stop, max(extent.first, first))
        self.live -= before - (extent.stop - extent.first)
        if extent.first == extent.stop:
            self.extents.discard(extent)

    def split(self, extent: Extent, position: int) -> Extent:
        """Return the part before `position`. `extent` keeps the rest."""
        head = Extent(min(extent.first, position), min(extent.stop, position), extent.base)
        extent.first, extent.stop = max(extent.first, position), max(extent.stop, position)
        self.extents -= {extent}
        self.extents |= {part for part in (head, extent) if part.first < part.stop}
        return head

    def has_room(self, needs: list[Need]) -> bool:
        stops = (need.stop - (need.extent.stop if self._is_last(need.extent) else need.extent.first) for need in needs)
        return self.top + sum(stops) <= self.size

    def _is_last(self, extent: Extent) -> bool:
        return extent.first < extent.stop and extent.base + extent.stop == self.top

    def place(self, needs: list[Need]) -> None:
        """Lengthen the extent at the top, and move the others above it."""
        sources, targets = [], []
        for extent, stop, written in sorted(needs, key=lambda need: not self._is_last(need.extent)):
            if not self._is_last(extent):
                kept, old_base, extent.base = np.arange(extent.first, written), extent.base, self.top - extent.first
                sources.append(kept + old_base)
                targets.append(kept + extent.base)
            self.live += stop - extent.stop
            extent.stop, self.top = stop, extent.base + stop
            self.extents.add(extent)
        if any(map(len, sources)):
            read, written_to = Index(np.concatenate(sources)), Index(np.concatenate(targets))
            for tensor in (tensor for pair in self.tensors.values() for tensor in pair):
                tensor[written_to.on(tensor.device)] = tensor.index_select(0, read.on(tensor.device))

    def rebuild(self, size: int, needs: list[Need]) -> None:
        """Move to tensors of this size, one at a time, so that the old and the new are never all held."""
        stops = {need.extent: need.stop for need in needs}
        in_order = sorted(self.extents, key=lambda extent: extent.base + extent.first)
        sources, self.top = [np.empty(0, np.int64)], 0
        for extent in [*in_order, *(extent for extent in stops if extent not in self.extents)]:
            stop = stops.get(extent, extent.stop)
            # New room is filled from entry 0, whatever that holds: it is written before it is read.
            sources += [np.arange(extent.first, extent.stop) + extent.base, np.zeros(stop - extent.stop, np.int64)]
            extent.stop, extent.base = stop, self.top - extent.first
            self.top += stop - extent.first
        self.extents |= stops.keys()
        self.size, self.live, read = size, self.top, Index(np.concatenate(sources))
        for pair in self.tensors.values():
            for number, old in enumerate(pair):
                pair[number] = old.new_empty(size, *old.shape[1:])
                torch.index_select(old, 0, read.on(old.device), out=pair[number][: self.top])


class Pool:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.lanes = {reach: Lane() for reach in layout.token_bytes}

    def reserve(self, needs: dict[Reach, list[Need]], at_any_cost: bool) -> None:
        """Raises `PoolFull` if the pool would outgrow the free memory, unless `at_any_cost`."""
        least = {
            reach: lane.live + sum(need.stop - need.extent.stop for need in needs[reach])
            for reach, lane in self.lanes.items()
            if not lane.has_room(needs[reach])
        }
        sizes = {reach: _with_room(size) for reach, size in least.items()}
        if not self._fits(sizes):
            sizes = {reach: max(size, self.lanes[reach].size) for reach, size in least.items()}
            if not at_any_cost and not self._fits(sizes):
                raise PoolFull
        self._move(sizes, needs)

    def shrink(self) -> None:
        sparse = (item for item in self.lanes.items() if item[1].size > max(2 * item[1].live, _LEAST_SIZE))
        self._move({reach: _with_room(lane.live) for reach, lane in sparse}, {})

    def _move(self, sizes: dict[Reach, int], needs: dict[Reach, list[Need]]) -> None:
        try:
            for reach, lane in self.lanes.items():
                if reach in sizes:
                    lane.rebuild(sizes[reach], needs.get(reach, []))
                elif needs.get(reach):
                    lane.place(needs[reach])
        except Exception as error:
            raise PoolBroken from error

    def _fits(self, sizes: dict[Reach, int]) -> bool:
        growth: Counter[torch.device] = Counter()
        for reach, size in sizes.items():
            for device, count in self._layout.token_bytes[reach].items():
                growth[device] += count * (size - self.lanes[reach].size)
        return all(n <= SMALL_BYTES or n <= _SHARE_OF_FREE * free_bytes(device) for device, n in growth.items())


def _with_room(size: int) -> int:
    return max(_LEAST_SIZE, size + size // 4)
