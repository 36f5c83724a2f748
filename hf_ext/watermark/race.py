"""The race score: how much likelier each token's noise is with the mark than without.

Gumbel-max is a race in which token v finishes at E_v / q_v, with E_v = -ln u_v. Let R be the best time among
the observed token's rivals, scaled to a unit exponential. Then V = E / (E + R) is uniform on unmarked text,
whatever the judge believes. On marked text it lies below the token's share of the probability.

V and that share are binned, so a score is a table entry, and its law on unmarked text is known exactly.
"""

import functools

import numpy as np
from scipy import special

from hf_ext.watermark.judge import Candidates, without_rivals
from hf_ext.watermark.key_groups import KeyGroup
from hf_ext.watermark.null_law import log_lattice_tail
from hf_ext.watermark.reading import Reading, chunks
from hf_ext.watermark.surprise import ODDS, Surprise

# These were chosen on other prompts and keys than the benchmark's. They affect power, and never validity.
TRUST = 0.8  # the share of tokens taken to be marked, which bounds what an edit can cost
_SHARPNESS = (1.5, 3.0)  # how hard the judge's share cuts V off: without the prompt, and with it
_USUAL_NATS = (0.25, 0.45)  # how far a token of ordinary marked prose lowers ln p, likewise
_UNKNOWN_ODDS = {1.0: 0.5, 0.6: 0.2, 0.3: 0.17, 0.1: 0.1, 0.02: 0.03}  # how often a token has each probability

_LOG_ODDS = np.arange(-4, 8.25, 0.5)  # a level for each and each sharpness
_BLIND = len(_LOG_ODDS) * len(_SHARPNESS)  # the level of tokens without rivals; one for each `Surprise` follows it
_CUTS = np.arange(-8, 8.125, 0.25)  # between the cells of logit V
_EDGES = special.expit(np.r_[-np.inf, _CUTS, np.inf])
_CHANCES = np.diff(_EDGES)
_STEP = 1 / 16  # scores are rounded to this, so that sums lie on a lattice


def _densities() -> np.ndarray:
    """The density of V on marked text, by level and cell."""
    centres = special.logit((_EDGES[:-1] + _EDGES[1:]) / 2)
    judged = [special.expit(sharpness * (_LOG_ODDS[:, None] - centres)) for sharpness in _SHARPNESS]
    # Without rivals V is 1 - u, and the u of a marked token of probability p has distribution u ** (1 / p).
    blind = [
        sum(-weight * np.diff((1 - _EDGES) ** (1 / p)) for p, weight in odds.items()) / _CHANCES
        for odds in (_UNKNOWN_ODDS, *(ODDS[kind] for kind in Surprise))
    ]
    densities = np.vstack([*judged, *blind])
    return densities / (densities @ _CHANCES)[:, None]


_DENSITIES = _densities()


def log_ratios(densities: np.ndarray, trust: float) -> np.ndarray:
    """Log likelihood ratios, if a share `trust` of the tokens is marked."""
    return np.log1p(trust * (densities - 1))


def _steps(densities: np.ndarray) -> np.ndarray:
    return np.rint(log_ratios(densities, TRUST) / _STEP).astype(np.int64)


_LOWEST = int(_steps(np.zeros(1))[0])
_SCORES = int(_steps(_DENSITIES).max()) - _LOWEST + 1
_NATS = (_DENSITIES * log_ratios(_DENSITIES, TRUST)) @ _CHANCES


@functools.lru_cache(maxsize=16)
def _null_laws(weights: tuple[float, ...]) -> np.ndarray:
    """The chance of each score, from `_LOWEST` up, at each level. Two keys race independently."""
    chances = functools.reduce(np.multiply.outer, [_CHANCES] * len(weights)).ravel()
    mixed = (functools.reduce(np.add.outer, [weight * row for weight in weights]).ravel() for row in _DENSITIES)
    return np.array([np.bincount(_steps(row) - _LOWEST, chances, _SCORES) for row in mixed])


def replay(reading: Reading, candidates: Candidates, keys: np.ndarray, part: slice) -> tuple[np.ndarray, np.ndarray]:
    """For each key and each position of the part: the observed token's uniform, and 1 / R."""
    from hf_ext.kernels.cpu import replay_races  # numba loads on first use

    contexts = reading.contexts[candidates.positions[part]]
    return replay_races(keys, contexts, candidates.tokens[part], candidates.shares[part])


class Race:
    """Scores one text under any keys. Results have a row for each watermark of a group."""

    neutral = 0.0  # the score that counts as no evidence

    def __init__(self, reading: Reading, candidates: Candidates | None) -> None:
        self._reading, self.positions = reading, reading.markable
        self._candidates = found = (
            without_rivals(reading.ids, self.positions) if candidates is None else candidates.at(self.positions)
        )
        self._judged = ~np.isnan(found.log_odds)
        self._levels = np.full(len(self.positions), _BLIND, np.uint8)
        if candidates is None and reading.surprises is not None:
            self._levels += 1 + reading.surprises[self.positions]
        steps = np.searchsorted(_LOG_ODDS[:-1] + 0.25, found.log_odds[self._judged])
        self._levels[self._judged] = steps + found.prompted * len(_LOG_ODDS)

    def densities(self, group: KeyGroup) -> np.ndarray:
        """Each position's likelihood ratio, if all are marked. Without the mark they are independent, of mean 1."""
        total = np.zeros((len(group.keys), len(self.positions)))
        for keys, weight in zip(group.keys.T, group.weights, strict=True):
            for part in chunks(len(self.positions)):
                own, rivals = replay(self._reading, self._candidates, keys, part)
                odds, judged = 1 / own - 1, self._judged[part]
                if judged.any():
                    odds = np.where(judged, -np.log(own) * rivals, odds)
                total[:, part] += weight * _DENSITIES[self._levels[part], np.searchsorted(_CUTS, np.log(odds))]
        return total

    def scores(self, group: KeyGroup) -> np.ndarray:
        return _steps(self.densities(group)) * _STEP

    def log_p_value(self, group: KeyGroup, score: float) -> float:
        """That of one watermark's total score."""
        laws = _null_laws(group.weights)
        counts = np.bincount(self._levels, minlength=len(laws))
        return log_lattice_tail(round(score / _STEP) - _LOWEST * len(self.positions), laws, counts)

    def expected_nats(self) -> float:
        """How far a mark would lower ln p. A surprised judge may just be wrong, so it can only lower the estimate."""
        return min(float(_NATS[self._levels].sum()), _USUAL_NATS[self._candidates.prompted] * len(self.positions))
