"""An expression for the numbers that are multiples of one step and of none of some others.

Digits are bounded, so the automaton that keeps the remainder has no cycles, and each of its states can be a node.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hf_ext.grammar import tree
from hf_ext.grammar.schema.cases import TooManyCases
from hf_ext.grammar.tree import Node, Regex, Text

FLOAT_DIGITS = 15  # a float keeps this many decimal digits
_MAX_VISITS = 40_000
_MAX_STATES = 4_000


class _State(NamedTuple):
    """The rest of a number: a regular expression for each of some ways on, with the index of the state after it."""

    moves: tuple[tuple[str, int | None], ...]
    may_end: bool


def places_of(step: Fraction) -> int:
    """How many digits it has after the point."""
    return next(places for places in range(400) if (step * 10**places).denominator == 1)


class Remainders:
    """Raises `TooManyCases` if there are too many to keep. The numbers have no sign, and may have leading zeros."""

    def __init__(self, step: Fraction | None, off_steps: Sequence[Fraction], integer: bool) -> None:
        self.places = places = max(map(places_of, [*filter(None, [step]), *off_steps]))
        if places >= FLOAT_DIGITS:
            raise TooManyCases
        self._step, self._offs = int((step or 0) * 10**places), [int(off * 10**places) for off in off_steps]
        # A multiple of 3,600,000 is a multiple of 36 and then five zeros.
        self._zeros = 0 if places or off_steps else len(str(self._step)) - len(str(self._step).rstrip("0"))
        self._step //= 10**self._zeros
        self._modulus, self._integer = math.lcm(self._step or 1, *self._offs), integer
        self._whole_modulus = self._modulus // math.gcd(self._modulus, 10**places)
        if self._whole_modulus * FLOAT_DIGITS > 2 * _MAX_STATES:
            raise TooManyCases
        self._states: dict[_State, int] = {}
        self._visits = 0
        self._whole, self._fraction = functools.cache(self._after_whole), functools.cache(self._after_fraction)
        self._start = self._whole(0, 0)

    def expression(self) -> Node:
        if self._start is None:
            return tree.NOTHING
        rests: list[Node] = []
        for moves, may_end in self._states:
            options = [tree.concat([Regex(text), tree.EMPTY if to is None else rests[to]]) for text, to in moves]
            rests.append(tree.choice([*options, tree.EMPTY] if may_end else options))
        if not self._zeros:
            return rests[self._start]
        whole = tree.choice([tree.concat([rests[self._start], Text("0" * self._zeros)]), Text("0")])
        return whole if self._integer else tree.concat([whole, Regex(r"(\.0+)?")])

    def _fits(self, scaled: int) -> bool:
        return scaled % (self._step or 1) == 0 and all(scaled % off for off in self._offs)

    def _after_whole(self, digits: int, remainder: int) -> int | None:
        scaled = remainder * 10**self.places % self._modulus
        longer = range(10 if digits < FLOAT_DIGITS else 0)
        moves = _by_digit([self._whole(digits + 1, (10 * remainder + d) % self._whole_modulus) for d in longer])
        if digits and not (self._integer or self._zeros) and (fraction := self._fraction(0, scaled)) is not None:
            moves.append((r"\.", fraction))
        return self._state(moves, bool(digits) and self._fits(scaled))

    def _after_fraction(self, digits: int, scaled: int) -> int | None:
        if digits == self.places:  # any digit but 0 now makes it a multiple of nothing
            tails = [*["0+"] * self._fits(scaled), *["0*[1-9][0-9]*"] * (not self._step)]
            return self._state([(tail, None) for tail in tails], self._fits(scaled))
        unit = 10 ** (self.places - digits - 1)
        moves = _by_digit([self._fraction(digits + 1, (scaled + d * unit) % self._modulus) for d in range(10)])
        return self._state(moves, self._fits(scaled))

    def _state(self, moves: list[tuple[str, int | None]], may_end: bool) -> int | None:
        self._visits += 1
        if self._visits > _MAX_VISITS or len(self._states) > _MAX_STATES:
            raise TooManyCases
        return self._states.setdefault(_State(tuple(moves), may_end), len(self._states)) if moves or may_end else None


def _by_digit(following: list[int | None]) -> list[tuple[str, int | None]]:
    digits: dict[int, str] = {}
    for digit, state in enumerate(following):
        if state is not None:
            digits[state] = digits.get(state, "") + str(digit)
    return [(f"[{text}]", state) for state, text in digits.items()]
