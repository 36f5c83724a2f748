"""Decide how far to draft.

A pass computes the pick at every drafted position, and a guess is kept only if it equals the pick. So drafts change no
token. How far to go follows from counts and fixed costs, never from the clock, so that a run is repeatable.
"""

from collections import Counter
from weakref import WeakKeyDictionary

import torch

from hf_ext.engine.lookup import Grounds, GuessedToken, Lookup
from hf_ext.engine.row import Pick, Row
from hf_ext.grammar.errors import GrammarError

# Costs are counted in the time that one more token adds to a pass. On an accelerator that is the host's work on it.
_PASS_COST_CPU, _PASS_COST_ACCELERATOR = 24, 64
# A CPU's matrix products take a slower path from the second token of a pass, or on some CPUs from the fourth.
_SURCHARGES_CPU = {2: 13, 4: 7}
_ROW_COST = 0.5  # reading a row's keys and values once more
_PRIOR_WEIGHT = 6  # guesses
_MAX_GUESSES = 24


class Drafter:
    def __init__(self, device: torch.device) -> None:
        self._pass_cost = _PASS_COST_CPU if device.type == "cpu" else _PASS_COST_ACCELERATOR
        self._surcharges = _SURCHARGES_CPU if device.type == "cpu" else {}
        self._tried: Counter[Grounds] = Counter()
        self._right: Counter[Grounds] = Counter()
        self._lookups: WeakKeyDictionary[Row, Lookup] = WeakKeyDictionary()

    def draft(self, row: Row, rows: int, size: int) -> list[Pick]:
        """The row's next pick, and one after each guess, as far as the expected gain is highest.

        The pass has so many `rows`, and `size` tokens without this draft.
        """
        saving = self._pass_cost / rows + _ROW_COST
        picks, gains, branch, chance = [row.pick()], [0.0], row, 1.0
        while len(picks) <= _MAX_GUESSES:
            if (token := picks[-1].forced) is None:
                if (guess := self._guess(row, picks[-1])) is None:
                    break
                token, chance = guess.token, chance * self._rate(guess.evidence)
            if chance * saving < 1 - chance:
                break
            branch = row.fork() if branch is row else branch
            try:
                branch.append(token)
            except GrammarError:  # only tokens that are really chosen may end the call
                break
            if branch.finished:
                break
            added = branch.length - len(picks[-1].tokens)  # a wrong guess also wastes the tokens that it forces
            surcharge = sum(cost for place, cost in self._surcharges.items() if size < place <= size + added)
            gains.append(gains[-1] + chance * saving - (1 - chance) * added - surcharge)
            picks.append(branch.pick())
            size += added
        return picks[: gains.index(max(gains)) + 1]

    def _rate(self, evidence: Grounds) -> float:
        return (self._right[evidence] + _PRIOR_WEIGHT * evidence.prior) / (self._tried[evidence] + _PRIOR_WEIGHT)

    def record(self, row: Row, pick: Pick, token: int) -> None:
        """Learn from every pick, drafted or not, so that drafts return once the output starts to copy."""
        if pick.forced is None and (guess := self._guess(row, pick)) is not None:
            self._tried[guess.evidence] += 1
            self._right[guess.evidence] += guess.token == token

    def _guess(self, row: Row, pick: Pick) -> GuessedToken | None:
        if row not in self._lookups:
            ends = row.rules.ends
            self._lookups[row] = Lookup(row.tokens[: row.start], None if ends is None else ends.vocabulary)
        return self._lookups[row].guess(pick)
