"""Objects whose declared keys come in order, and then the others."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hf_ext.grammar.schema.builder import Option, repeated
from hf_ext.grammar.schema.members import MemberBuilder, witness_sets
from hf_ext.grammar.schema.shapes import Members, holds, joined
from hf_ext.grammar.tree import Name

_MAX_LOOSE = 4  # required but undeclared keys that may come in any order
# To end an object, the parser goes back over every rule that skipped a key, and looks at all the keys for each. So one
# rule in so many lists the keys up to the next such rule, and skips them all at once.
_STRIDE = 32

_Member = tuple[Option, frozenset[Members]]  # its symbols, and the entries of `some` that it leaves unmet


class _State(NamedTuple):
    position: int  # in `_DeclaredOrder.chain`; 0 once the declared keys are done
    size: int  # members so far, counted only as far as it matters
    loose: frozenset[str]  # required keys still to come after the declared ones
    wanted: frozenset[Members]  # the entries of `some` that no member has met yet
    decided: frozenset[tuple[str, bool]] = frozenset()  # later keys that `implies` has made needed, or banned


def in_declared_order(members: MemberBuilder) -> list[Option]:
    return _DeclaredOrder(members).options()


class _DeclaredOrder:
    def __init__(self, members: MemberBuilder) -> None:
        self.members, self.shape, self.syntax = members, members.shape, members.syntax
        self.required = set(self.shape.required)
        self.chain: list[tuple[str, int]] = [("", 0)]  # a key, and the position of the next one
        self.ahead = [frozenset[str]()]  # at each position, the keys of `implies` from there on
        self.linked = {key for pair in self.shape.implies for key in pair}

    def options(self) -> list[Option]:
        declared = set(self.shape.orders[0])
        undeclared = [key for key in self.members.values if key not in declared]
        loose = [key for key in undeclared if key in self.required]
        loose = loose if len(loose) <= _MAX_LOOSE else []
        orders = [joined(order, tuple(key for key in undeclared if key not in loose)) for order in self.shape.orders]
        required = [tuple(key for key in keys if key in self.required) for keys in (orders[0], self.shape.required)]
        starts = [(order, loose) for order in orders] + [(joined(first, orders[0]), []) for first in required[1:]]
        starts.append((joined(required[0], orders[0]), loose))
        positions: dict[tuple[str, int], int] = {}  # orders that end alike share their rules
        states: dict[_State, None] = {}
        for order, later in starts:
            position = 0
            for key in reversed(order):
                if (key, position) not in positions:
                    positions[key, position] = len(self.chain)
                    self.chain.append((key, position))
                    self.ahead.append(self.ahead[position] | {key} if key in self.linked else self.ahead[position])
                position = positions[key, position]
            states[_State(position, 0, frozenset(later), frozenset(self.shape.some))] = None
        entries = self.syntax.builder.automaton(states, self._moves)
        self.syntax.builder.record(self.members.record)
        return [[*self.syntax.open, entry] for entry in entries]

    def _moves(self, state: _State, name: Callable[[_State], Name], striding: bool = False) -> list[Option]:
        comma, close = self.syntax.comma, self.syntax.close
        least, most = self.members.least, self.members.most
        position, size, loose, wanted, decided = state
        grown = size + 1 if most < math.inf else min(size + 1, max(least, 1))
        options: list[Option] = []

        def add(members: Iterator[_Member], after: _State) -> None:
            for member, left in members if size < most else ():
                options.append([*(comma if size else []), *member, name(after._replace(size=grown, wanted=left))])

        if position:
            key = self.chain[position][0]
            if (key, False) not in decided:
                add(self._named(key, wanted), self._past(state, True))
            if key not in self.required and (key, True) not in decided:
                skipped = self._past(state, False)
                if (striding or position % _STRIDE == 0) and skipped.position % _STRIDE:
                    options += self._moves(skipped, name, striding=True)
                else:
                    options.append([name(skipped)])
        elif size and not loose and not wanted:
            other = self.syntax.builder.rule(self.members.others())
            options.append([repeated([*comma, other], least - size, most - size), *close])
        else:
            for key in sorted(loose):
                add(self._named(key, wanted), state._replace(loose=loose - {key}))
            add(self._others(wanted), state)
            if not (loose or wanted or least):
                options.append(close)
        return options

    def _past(self, state: _State, written: bool) -> _State:
        """The state after the next declared key is written or left out."""
        key, following = self.chain[state.position]
        if key not in self.linked:
            return state._replace(position=following)
        pairs = self.shape.implies if written else [pair[::-1] for pair in self.shape.implies]
        decided = state.decided | {(other, written) for own, other in pairs if own == key}
        still_ahead = frozenset(decision for decision in decided if decision[0] in self.ahead[following])
        return state._replace(position=following, decided=still_ahead)

    def _named(self, key: str, wanted: frozenset[Members]) -> Iterator[_Member]:
        possible = [members for members in self.shape.some if members in wanted and holds(members.keys, key)]
        wanted -= {members for members in possible if not members.value}
        for chosen in witness_sets([members for members in possible if members in wanted]):
            for member in self.members.named(key, chosen):
                yield member, wanted.difference(chosen)

    def _others(self, wanted: frozenset[Members]) -> Iterator[_Member]:
        if self.members.cells:
            for chosen in witness_sets([members for members in self.shape.some if members in wanted]):
                for member in self.members.others(chosen):
                    yield member, wanted.difference(chosen)
