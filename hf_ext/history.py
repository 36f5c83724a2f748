"""Each row's state as a function of its tokens, through reordering, forks and rewinds."""

from collections import OrderedDict
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from hf_ext.call import Call, CallFinder

_KEPT_STATES = 128  # more than a draft's length; older states are replayed from the prompt


class RowState(Protocol):
    """What one plug-in knows about one row."""

    def feed(self, token: int) -> None: ...

    def copy(self) -> Self: ...


S = TypeVar("S", bound=RowState)
S_co = TypeVar("S_co", bound=RowState, covariant=True)


class Stateful(Protocol[S_co]):
    """A plug-in that keeps a state for each row."""

    _finder: CallFinder

    def _begin(self, call: Call, prompt: int, ids: list[int]) -> S_co:
        """Make the state before any output, from a prompt's index and tokens."""


def row_states(plugin: Stateful[S], call: Call, input_ids: torch.Tensor) -> list[S]:
    """Return the plug-in's state after each row of `input_ids`. Callers must not feed these."""
    return call.state(plugin, lambda: _History(plugin, call)).states(call, input_ids)


class _HostRows:
    """The ids of an append-only call. Each column leaves the device once, however many plug-ins ask."""

    def __init__(self, rows: int) -> None:
        self.rows: list[list[int]] = [[] for _ in range(rows)]

    def update(self, input_ids: torch.Tensor) -> list[list[int]]:
        seen = len(self.rows[0])
        if input_ids.shape[1] > seen:
            for row, new in zip(self.rows, input_ids[:, seen:].tolist(), strict=True):
                row += new
        return self.rows


class _History(Generic[S]):
    """One plug-in's row states for one call."""

    def __init__(self, plugin: Stateful[S], call: Call) -> None:
        self._start = start = plugin._finder.start(call)
        self._begin = plugin._begin
        self._live: list[S] = []
        self._fed = start
        self._known: OrderedDict[tuple[int, bytes], S] = OrderedDict()
        # A user's own loop may come back with another prompt, so there the prompt is part of the key.
        self._key_start = 0 if call.own_loop else start

    def states(self, call: Call, input_ids: torch.Tensor) -> list[S]:
        rows = input_ids.shape[0]
        copies = call.copies(rows)
        if call.appends_only:
            return self._advance(call, call.state(_HostRows, lambda: _HostRows(rows)).update(input_ids), copies)
        ids = input_ids.cpu().numpy().astype(np.int32)
        states = [self._look_up(call, index // copies, row) for index, row in enumerate(ids)]
        while len(self._known) > _KEPT_STATES + 2 * rows:
            self._known.popitem(last=False)
        return states

    def _advance(self, call: Call, rows: list[list[int]], copies: int) -> list[S]:
        if not self._live:
            self._live = [self._begin(call, i // copies, row[: self._start]) for i, row in enumerate(rows)]
        for state, row in zip(self._live, rows, strict=True):
            for token in row[self._fed :]:
                state.feed(token)
        self._fed = len(rows[0])
        return self._live

    def _look_up(self, call: Call, prompt: int, row: np.ndarray) -> S:
        def key(length: int) -> tuple[int, bytes]:
            return prompt, row[self._key_start : length].tobytes()

        nearest = range(len(row), max(self._start, len(row) - _KEPT_STATES) - 1, -1)
        length = next((n for n in nearest if key(n) in self._known), None)
        if length is None:
            length, state = self._start, self._begin(call, prompt, row[: self._start].tolist())
        else:
            state = self._known[key(length)]
            if length < len(row):
                state = state.copy()
        for token in row[length:].tolist():
            state.feed(token)
        whole = key(len(row))
        self._known[whole] = state
        self._known.move_to_end(whole)
        return state
