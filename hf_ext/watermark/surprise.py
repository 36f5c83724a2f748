"""Guess, without a model, how much choice the writer had at each token.

A marked token shows the mark only as far as it had rivals. A word's first piece mostly had many, and its later pieces
and punctuation had few. The guess depends on the text alone, so a wrong one costs power, and p-values stay valid.
"""

import enum

import numpy as np

from hf_ext.watermark.stock import by_token

_SHORTEST_RARE_WORD = 4  # letters
_FIRST_UNSPACED = 0x0E00  # from Thai on come the scripts in which any token may begin a word


class Surprise(enum.IntEnum):
    LOW = 0  # punctuation, digits, the rest of a word, or a pair of tokens that the text has had before
    MIDDLE = 1  # the start of a short word, or of one that the text has had before
    HIGH = 2  # the start of any other word


# How often a token of each kind has each probability. Fitted to other texts and keys than the benchmark's.
ODDS = {
    Surprise.LOW: {1.0: 0.68, 0.6: 0.18, 0.3: 0.09, 0.1: 0.04, 0.02: 0.01},
    Surprise.MIDDLE: {1.0: 0.53, 0.6: 0.24, 0.3: 0.08, 0.1: 0.14, 0.02: 0.01},
    Surprise.HIGH: {1.0: 0.43, 0.6: 0.25, 0.3: 0.1, 0.1: 0.17, 0.02: 0.05},
}


def surprises(text: str, offsets: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A `Surprise` for each token."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    letters = np.char.isalpha(codes.view("U1"))
    initials = letters & (~np.r_[False, letters][:-1] | (codes >= _FIRST_UNSPACED))
    begins_word = (by_token(initials, offsets) > 0) & _is_new(np.r_[0, ids][:-1] << 32 | ids)
    is_rare = (by_token(letters, offsets) >= _SHORTEST_RARE_WORD) & _is_new(ids)
    return np.where(begins_word, np.where(is_rare, Surprise.HIGH, Surprise.MIDDLE), Surprise.LOW).astype(np.uint8)


def _is_new(values: np.ndarray) -> np.ndarray:
    new = np.zeros(len(values), bool)
    new[np.unique(values, return_index=True)[1]] = True
    return new
