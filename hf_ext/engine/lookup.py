"""Guess a row's next token from what stands earlier in it: prompt lookup."""

import functools
import re
from bisect import bisect_right
from collections.abc import Iterator
from enum import Enum
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from hf_ext.engine.row import Pick
from hf_ext.grammar.state import get_bit
from hf_ext.tokens import Vocabulary

_REACH = 32_768  # tokens to look back
_LONGEST_VALUE = 32  # tokens
_END_OF_PHRASE = re.compile(rb"[,.;:!?]\s|[)\n]| \(|<\|")
_CLOSERS = (b'",', b'"}', b'"]', b'"')


class Grounds(Enum):
    """Why a token is guessed, and the share of such guesses that is taken to be right before any is checked."""

    RUN_OF_8 = "the last 8 tokens stand earlier", 0.8
    RUN_OF_4 = "the last 4 do", 0.7
    RUN_OF_2 = "the last 2 do", 0.55
    RUN_OF_1 = "the last one does", 0.3
    FORCED_RUN = "they do, but were forced, so they only show another record's value", 0.25
    VALUE = "the value so far stands in the prompt", 0.85
    SHORT_VALUE = "it does, but is only a byte or two", 0.55
    END_OF_VALUE = "it does, and a phrase ends there", 0.75

    @property
    def prior(self) -> float:
        return self.value[1]


_RUNS = {8: Grounds.RUN_OF_8, 4: Grounds.RUN_OF_4, 2: Grounds.RUN_OF_2, 1: Grounds.RUN_OF_1}


class GuessedToken(NamedTuple):
    token: int
    evidence: Grounds


class Lookup:
    """Serves one row and its forks."""

    def __init__(self, prompt: np.ndarray, vocabulary: Vocabulary | None) -> None:
        self._prompt, self._vocabulary = prompt[-_REACH:], vocabulary

    def guess(self, pick: Pick) -> GuessedToken | None:
        """The best guess that the pick's mask allows."""
        guesses = chain(self._copied_value(pick), _repeated_runs(pick))
        return next((guess for guess in guesses if _allows(pick.mask, guess.token)), None)

    @functools.cached_property
    def _text(self) -> tuple[bytes, list[int]]:
        """The prompt's bytes, and where each of its tokens ends."""
        assert self._vocabulary is not None
        pieces = [self._vocabulary[token] for token in self._prompt.tolist()]
        return b"".join(pieces), list(accumulate(map(len, pieces)))

    def _copied_value(self, pick: Pick) -> Iterator[GuessedToken]:
        """Continue what has been written since a grammar last forced a token, as the prompt continues it.

        This goes by bytes, because a word is cut into other tokens after a quote than after a space.
        """
        vocabulary = self._vocabulary
        if vocabulary is None or not pick.bound or not 0 < pick.free <= _LONGEST_VALUE:
            return
        (text, ends), value = self._text, vocabulary.join(pick.tokens[-pick.free :].tolist())
        value = value.rpartition(b'"')[2]  # the model may have chosen the opening quote too
        spelling = next((spelling for spelling in (b" " + value, value) if spelling in text), None)
        if not value or spelling is None or (end := text.rfind(spelling) + len(spelling)) == len(text):
            return
        if _END_OF_PHRASE.match(text, end):
            closers = (vocabulary.spell(closer) for closer in _CLOSERS)
            yield from (GuessedToken(tokens[0], Grounds.END_OF_VALUE) for tokens in closers if len(tokens) == 1)
        for token in vocabulary.spell(text[end : ends[bisect_right(ends, end)]])[:1]:
            yield GuessedToken(token, Grounds.VALUE if len(value) > 2 else Grounds.SHORT_VALUE)


def _allows(mask: np.ndarray | None, token: int) -> bool:
    return mask is None or (token < 32 * len(mask) and get_bit(mask, token))


def _repeated_runs(pick: Pick) -> Iterator[GuessedToken]:
    """What followed the latest earlier occurrence of the row's last tokens, longest run first."""
    tokens = pick.tokens[-_REACH:]
    # With a character for each token, the search is a string's.
    text = tokens.astype(np.dtype("<u4")).tobytes().decode("utf-32-le", "surrogatepass")
    for size, evidence in _RUNS.items():
        if (at := text.rfind(text[-size:], 0, -1)) >= 0:
            yield GuessedToken(int(tokens[at + size]), Grounds.FORCED_RUN if pick.bound and not pick.free else evidence)
