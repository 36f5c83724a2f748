"""Each row's state as a function of its tokens, through reordering, forks and rewinds."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
import torch

from hf_ext.call import Call

_KEPT_STATES = 128  # more than a draft's length; older states are replayed from the prompt


class RowState(Protocol):
    """What one plug-in knows about one row."""

    def feed(self, token: int) -> None: ...

    def copy(self) -> Self: ...


S = TypeVar("S", bound=RowState)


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


class History(Generic[S]):
    """Keeps one plug-in's row states for one call.

    `begin(prompt_index, prompt_ids)` makes the state before any output, and `start` is where output begins.
    """

    def __init__(self, call: Call, start: int, begin: Callable[[int, list[int]], S]) -> None:
        self._start = start
        self._begin = begin
        self._live: list[S] = []
        self._fed = start
        self._known: OrderedDict[tuple[int, bytes], S] = OrderedDict()
        # A user's own loop may come back with another prompt, so there the prompt is part of the key.
        self._key_start = 0 if call.own_loop else start

    def states(self, call: Call, input_ids: torch.Tensor) -> list[S]:
        """Return the state after each row of `input_ids`. Callers must not feed them."""
        rows = input_ids.shape[0]
        copies = call.copies(rows)
        if call.appends_only:
            return self._advance(call.state(_HostRows, lambda: _HostRows(rows)).update(input_ids), copies)
        ids = input_ids.cpu().numpy().astype(np.int32)
        states = [self._look_up(index // copies, row) for index, row in enumerate(ids)]
        while len(self._known) > _KEPT_STATES + 2 * rows:
            self._known.popitem(last=False)
        return states

    def _advance(self, rows: list[list[int]], copies: int) -> list[S]:
        if not self._live:
            self._live = [self._begin(i // copies, row[: self._start]) for i, row in enumerate(rows)]
        for state, row in zip(self._live, rows, strict=True):
            for token in row[self._fed :]:
                state.feed(token)
        self._fed = len(rows[0])
        return self._live

    def _look_up(self, prompt: int, row: np.ndarray) -> S:
        def key(length: int) -> tuple[int, bytes]:
            return prompt, row[self._key_start : length].tobytes()

        nearest = range(len(row), max(self._start, len(row) - _KEPT_STATES) - 1, -1)
        length = next((n for n in nearest if key(n) in self._known), None)
        if length is None:
            length, state = self._start, self._begin(prompt, row[: self._start].tolist())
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
