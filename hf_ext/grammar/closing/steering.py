"""A row that keeps a way to end in hand, and forbids whatever would leave no room for one."""

import copy
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np

from hf_ext.grammar.closing.narrowing import too_costly
from hf_ext.grammar.closing.plan import Plan, Planner
from hf_ext.grammar.closing.search import TAIL
from hf_ext.grammar.row import Ending, GrammarRow, get_bit, set_bit

_RETRY = 32  # tokens between searches while no ending fits

_Trail = tuple["_Trail", int] | None  # copies share it, so a fork costs the same at any length


class SteeredRow:
    """All state changes in `feed`, so the masks depend on the tokens alone."""

    def __init__(self, row: GrammarRow, limit: int, on_steer: Callable[[tuple[int, ...]], None]) -> None:
        self._row, self._on_steer = row, on_steer
        self._planner = Planner(row)
        self._left = limit
        self._tail = b""
        self._trail: _Trail = None
        self._reported = False  # spares later calls of `on_steer`, and has no bearing on the masks
        self._plan: Plan | None = None  # None while `_wait` runs down
        self._wait = 0
        plan = self._planner.find(row, b"", None, limit - 1)
        self._adopt(plan)
        if plan is None:
            warnings.warn(
                "close_at_limit found no text that completes this grammar, so the output may be cut off at the limit. "
                "Simplify the grammar's patterns, or raise max_new_tokens.",
                stacklevel=2,
            )
        elif len(plan) > limit:
            warnings.warn(
                f"close_at_limit cannot end this output validly: the shortest ending found needs {len(plan) + 1} "
                f"tokens, EOS included, and the limit leaves {limit}. Raise max_new_tokens.",
                stacklevel=2,
            )

    @property
    def bound(self) -> bool:
        return self._row.bound

    @property
    def forbidden(self) -> int | None:
        return self._row.forbidden

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._row = self._row.copy()
        return clone

    def feed(self, token: int) -> None:
        self._row.feed(token)
        if not self._row.bound:
            return
        self._left -= 1
        self._tail = (self._tail + self._row.vocabulary[token])[-TAIL:]
        self._trail = self._trail, token
        if self._wait:
            self._wait -= 1
        elif self._plan is not None and token == self._plan.first:
            self._adopt(self._plan.advanced())
        elif self._left > 0:
            self._adopt(self._planner.find(self._row, self._tail, self._plan, self._left - 1))

    def _adopt(self, plan: Plan | None) -> None:
        if plan is None or len(plan) > self._left:
            self._plan, self._wait = None, min(_RETRY, max(0, self._left // 4))
            return
        # So many tokens are safe whatever they are. Far from the limit, that saves nearly all the work.
        safe = (self._left - 1 - len(plan)) // (self._planner.reach + 1)
        self._plan, self._wait = (None, safe - 1) if safe > 1 else (plan, 0)

    def fill(self, mask: np.ndarray, ending: Ending) -> None:
        self._row.fill(mask, ending)
        plan = self._plan
        if plan is None or not self._row.bound or self._left - 2 - len(plan) >= self._planner.reach:
            return
        # One token is kept for EOS, unless the plan needs even that.
        room = max(self._left - 2, len(plan) - 1)
        size = len(self._row.vocabulary)
        allowed = np.unpackbits((mask & ending.text_mask).view(np.uint8), count=size, bitorder="little").view(bool)
        costly = too_costly(self._planner, self._row, self._tail, plan, allowed, room)
        if not costly.any():
            return
        kept = mask.copy()
        packed = np.packbits(costly, bitorder="little")
        kept.view(np.uint8)[: len(packed)] &= ~packed
        if not kept.any():
            if plan.first is None or not get_bit(ending.text_mask, plan.first):
                return
            set_bit(kept, plan.first)  # the engine offers one spelling of forced text, and takes any
        mask[:] = kept
        self._report()

    def _report(self) -> None:
        if self._reported:
            return
        self._reported = True
        tokens, trail = [], self._trail
        while trail is not None:
            trail, token = trail
            tokens.append(token)
        self._on_steer(tuple(reversed(tokens)))
