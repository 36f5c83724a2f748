"""Keep a valid ending ready, and forbid the tokens that would leave no room for one."""

import copy
import warnings
from typing import Self

import numpy as np

from hf_ext.grammar.closing.narrowing import Trials, too_costly
from hf_ext.grammar.closing.plan import Plan, Planner
from hf_ext.grammar.closing.search import TAIL
from hf_ext.grammar.state import EosMasks, GrammarState, get_bit, set_bit
from hf_ext.wording import Wording, option

_RETRY = 32  # tokens between searches while no ending fits

_Trail = tuple["_Trail", int] | None  # copies share it, so a fork costs the same at any length


class Steering:
    """Follows a fresh state whose output may have `limit` tokens, EOS included. The masks depend only on the tokens."""

    def __init__(self, state: GrammarState, limit: int) -> None:
        self._state = state
        # The outputs so far at which a token was first forbidden. Copies share it, as they may have set the masks.
        self._steered: set[tuple[int, ...]] = set()
        self._planner = Planner(state)
        self._left = limit
        self._tail = b""
        self._trail: _Trail = None
        self._reported = False  # whether `_steered` already has a beginning of this output
        self._plan: Plan | None = None  # None while `_wait` runs down
        self._wait = 0
        self._trials: Trials = {}  # inside a long string, every step would try the same tokens with the same outcome
        plan = self._planner.find(state, b"", None, limit - 1)
        self._adopt(plan)
        if plan is None:
            warnings.warn(
                Wording(
                    option("close_at_limit"),
                    " found no text that completes this grammar, so the output may be cut off at the limit. "
                    "Simplify the grammar's patterns, or raise ",
                    option("max_new_tokens"),
                    ".",
                ),
                stacklevel=2,
            )
        elif len(plan) > limit:
            warnings.warn(
                Wording(
                    option("close_at_limit"),
                    f" cannot end this output validly: the shortest ending found needs {len(plan) + 1} "
                    f"tokens, EOS included, and the limit leaves {limit}. Raise ",
                    option("max_new_tokens"),
                    ".",
                ),
                stacklevel=2,
            )

    @property
    def steered_from(self) -> int | None:
        """The index of this output's first token that was chosen under a narrowed mask, if any was."""
        tokens = self._tokens()
        return min((len(prefix) for prefix in self._steered if tokens[: len(prefix)] == prefix), default=None)

    def copy(self, state: GrammarState) -> Self:
        """A copy that follows `state`, a copy of this one's state."""
        clone = copy.copy(self)
        clone._state = state
        return clone

    def feed(self, token: int) -> None:
        """Call it after the grammar's state has had the token."""
        if not self._state.bound:
            return
        self._left -= 1
        self._tail = (self._tail + self._state.vocabulary[token])[-TAIL:]
        self._trail = self._trail, token
        before = self._plan
        if self._wait:
            self._wait -= 1
        elif self._plan is not None and token == self._plan.first and not self._state.dropped_space:
            self._adopt(self._plan.advanced())
        elif self._left > 0:
            self._adopt(self._replanned())
        if self._plan is None or self._plan != before or token in self._trials:
            self._trials = {}  # the output has moved on

    def _replanned(self) -> Plan | None:
        plan = self._planner.find(self._state, self._tail, self._plan, self._left - 1)
        if (plan is None or len(plan) >= self._left) and self._state.in_answer:
            # The token may have been allowed for the sake of an ending that an earlier step found.
            earlier = [each for each in self._trials.values() if each is not None and each.ends(self._state)]
            return min(earlier if plan is None else [plan, *earlier], key=len, default=None)
        return plan

    def _adopt(self, plan: Plan | None) -> None:
        if plan is None or len(plan) > self._left:
            self._plan, self._wait = None, min(_RETRY, max(0, self._left // 4))
            return
        # So many tokens are safe whatever they are. Far from the limit, that saves nearly all the work.
        safe = (self._left - 1 - len(plan)) // (self._planner.reach + 1)
        self._plan, self._wait = (None, safe - 1) if safe > 1 else (plan, 0)

    def narrow(self, mask: np.ndarray, ends: EosMasks) -> None:
        """Clear the tokens of the grammar's `mask` that leave no room to end."""
        plan = self._plan
        if plan is None or not self._state.bound or self._left - 2 - len(plan) >= self._planner.reach:
            return
        # One token is kept for EOS, unless the plan needs even that.
        room = max(self._left - 2, len(plan) - 1)
        size = len(self._state.vocabulary)
        allowed = np.unpackbits((mask & ends.text_mask).view(np.uint8), count=size, bitorder="little").view(bool)
        self._trials = dict(self._trials)  # copies of this steering share the old one
        costly = too_costly(self._planner, self._state, self._tail, plan, allowed, room, self._trials)
        if not costly.any():
            return
        kept = mask.copy()
        packed = np.packbits(costly, bitorder="little")
        kept.view(np.uint8)[: len(packed)] &= ~packed
        if not kept.any():
            if plan.first is None or not get_bit(ends.text_mask, plan.first):
                return
            set_bit(kept, plan.first)  # the engine offers one spelling of forced text, and takes any
        mask[:] = kept
        if not self._reported:
            self._reported = True
            self._steered.add(self._tokens())

    def _tokens(self) -> tuple[int, ...]:
        tokens, trail = [], self._trail
        while trail is not None:
            trail, token = trail
            tokens.append(token)
        return tuple(reversed(tokens))
