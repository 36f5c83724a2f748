"""Tables of one vocabulary for steering: how to spell bytes, and which tokens hold which."""

import functools
import itertools
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from hf_ext.tokens import Vocabulary
from hf_ext.tokens.characters import unfinished_character

_KEPT_SPELLINGS = 4096
WIDE = 128  # stands for every character past ASCII


class Spelling:
    """Slow to build: get it through `vocabulary.derived`.

    Attributes:
        holds: For each ASCII byte and for `WIDE`, the packed mask of the tokens that contain it.
        ragged: Flags the tokens that begin or end inside a character.
        missing: How many bytes each of those leaves to be written.
        wordlike: Flags the tokens of several letters or digits, perhaps after a space.
        first_bytes: The first byte of each token.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._bytes = [(vocabulary.spell(bytes([byte])) or [-1])[0] for byte in range(256)]
        # A search asks for the same phrases again and again. The lists are shared: do not change them.
        self.spell = functools.lru_cache(_KEPT_SPELLINGS)(vocabulary.spell)
        self.finely = functools.lru_cache(_KEPT_SPELLINGS)(self._finely)
        self._joined = b"".join(vocabulary.pieces)
        sizes = list(map(len, vocabulary.pieces))
        self._ends = list(itertools.accumulate(sizes))
        holds = np.zeros((WIDE + 1, len(sizes)), bool)
        holds[np.frombuffer(self._joined, np.uint8).clip(max=WIDE), np.repeat(np.arange(len(sizes)), sizes)] = True
        self.holds = np.packbits(holds, axis=1, bitorder="little")
        self.missing = {
            token: missing_bytes(piece)
            for token in np.flatnonzero(holds[WIDE]).tolist()
            if (piece := vocabulary[token]) != piece.decode(errors="ignore").encode()
        }
        self.ragged = np.isin(np.arange(len(sizes)), list(self.missing))
        self.wordlike = np.array([len(piece) > 1 and piece.removeprefix(b" ").isalnum() for piece in vocabulary.pieces])
        self.first_bytes = np.array([piece[0] if piece else 0 for piece in vocabulary.pieces], np.uint8)

    def _finely(self, data: bytes) -> list[int]:
        """One token for each byte if there are such, so that a matcher tells where `data` fails. Else any, or none."""
        tokens = list(map(self._bytes.__getitem__, data))
        if -1 not in tokens:
            return tokens
        tokens = self._vocabulary.spell(data)
        return tokens if self._vocabulary.join(tokens) == data else []

    def joined(self, first: Sequence[int], second: Sequence[int]) -> list[int]:
        """Both runs of tokens, spelled afresh where they meet if that saves any."""
        seam = [*first[-1:], *second[:2]]
        if self._vocabulary.special.isdisjoint(seam):
            data = self._vocabulary.join(seam)
            fresh = self.spell(data)
            if len(fresh) < len(seam) and self._vocabulary.join(fresh) == data:
                return [*first[:-1], *fresh, *second[2:]]
        return [*first, *second]

    def natural(self, tokens: list[int]) -> list[int]:
        """The tokenizer's own spelling of the same text, which a model knows best, unless it is longer."""
        if not self._vocabulary.tool_markers.issuperset(self._vocabulary.special.intersection(tokens)):
            return tokens
        data = self._vocabulary.join(tokens)
        usual = self._vocabulary.encode(data, self._vocabulary.tool_markers)
        return usual if len(usual) <= len(tokens) and self._vocabulary.join(usual) == data else tokens

    def containing(self, word: bytes) -> list[int]:
        """As `Vocabulary.containing`, which is slower and keeps every answer."""
        tokens, at = [], -1
        while (at := self._joined.find(word, at + 1)) >= 0:
            token = bisect_right(self._ends, at)
            if at + len(word) <= self._ends[token]:
                tokens.append(token)
        return tokens


def missing_bytes(data: bytes) -> int:
    """How many more bytes the last character of `data` needs."""
    begun = unfinished_character(data)
    return 2 + (begun[0] >= 0xE0) + (begun[0] >= 0xF0) - len(begun) if begun else 0
