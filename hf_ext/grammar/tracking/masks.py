"""Which tokens of the engine's mask the tracker refuses. It looks at the few that can matter, never at them all."""

import functools
import re
import weakref
from bisect import bisect_left
from collections.abc import Iterable, Iterator

import numpy as np

from hf_ext.grammar import matchers
from hf_ext.grammar.tracking.cursors import EVERY_BYTE, Cursor, Risk
from hf_ext.grammar.tracking.lookahead import MARK, Lookahead
from hf_ext.tokens import Vocabulary

_OPENS_THEN_SEPARATES = re.compile(rb"""[\[{]\s*["'\w-].*,|:.*,\s*".*\"""", re.DOTALL)
_SEPARATES_THEN_FINISHES = re.compile(rb""",\s*(["']).*\1""", re.DOTALL)
_FEW = 24  # so many tokens are each tried


class _Sorted:
    """Tokens in the order of their bytes, so that those with one beginning are a range."""

    def __init__(self, vocabulary: Vocabulary, tokens: Iterable[int]) -> None:
        self.tokens = sorted(tokens, key=vocabulary.pieces.__getitem__)
        self.pieces = [vocabulary.pieces[token] for token in self.tokens]
        ids = np.array(self.tokens, np.int64)
        self._bytes, self._bits = ids >> 3, (1 << (ids & 7)).astype(np.uint8)

    def allows_any(self, bits: memoryview, start: int, stop: int) -> bool:
        if stop - start <= 32:
            return any(bits[token >> 3] >> (token & 7) & 1 for token in self.tokens[start:stop])
        return bool((np.frombuffer(bits, np.uint8)[self._bytes[start:stop]] & self._bits[start:stop]).any())


class TokenTables:
    """Slow to build: get it through `vocabulary.derived`.

    Attributes:
        openers: The tokens that can open an array or object and get past its first comma.
        quoted_openers: Those of them that hold a quotation mark.
        finishers: The tokens that can hold a comma and then a whole string.
        commas: The tokens that hold a comma.
        not_text: The tokens that hold a quotation mark, a backslash or the mark of a repeat.
    """

    mark = MARK

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary: Vocabulary = weakref.proxy(vocabulary)
        self.byte_tokens = matchers.byte_tokens(vocabulary)
        pieces = dict(enumerate(vocabulary.pieces))
        self.quoting = _Sorted(vocabulary, (token for token, piece in pieces.items() if b'"' in piece))
        self.marks = [token for token, piece in pieces.items() if MARK in piece]
        self.not_text = {*self.quoting.tokens, *self.marks, *vocabulary.containing(b"\\")}
        self.commas = [token for token, piece in pieces.items() if b"," in piece]
        self.commas_and_marks = {*self.commas, *self.marks}
        self.openers = [token for token in self.commas if _OPENS_THEN_SEPARATES.search(pieces[token])]
        self.quoted_openers = [token for token in self.openers if b'"' in pieces[token]]
        self.finishers = [token for token in self.commas if _SEPARATES_THEN_FINISHES.search(pieces[token])]
        self._quoted_finishers = [token for token in self.finishers if b'"' in pieces[token]]
        self._after_closer: dict[bytes, list[list[int]]] = {}

    @functools.cached_property
    def every(self) -> _Sorted:
        return _Sorted(self.vocabulary, (token for token, piece in enumerate(self.vocabulary.pieces) if piece))

    def crossing(self, cursor: Cursor, bits: memoryview) -> list[int]:
        """The tokens of the mask `bits` that might reach a repeat in a later key or item than the one under way."""
        if cursor.closer == b'"':  # any other token stays inside the string
            tokens = self.quoted_openers + self._quoted_finishers if cursor.risk else self.quoted_openers
        else:
            tokens = self.openers + self.finishers if cursor.risk else self.openers
        return tokens and [token for token in tokens if bits[token >> 3] >> (token & 7) & 1]

    def commas_after(self, closer: bytes) -> list[list[int]]:
        """The tokens that can end a string and then hold a comma, grouped by what follows the string."""
        if closer not in self._after_closer:
            groups: dict[bytes, list[int]] = {}
            for token in sorted(self.commas, key=lambda token: len(self.vocabulary[token])):
                text, _, rest = (piece := self.vocabulary[token]).partition(closer[-1:])
                if b"," in rest:
                    plain = len(closer) == 1 and b"\\" not in text
                    groups.setdefault(closer + rest if plain else b"\0" + piece, []).append(token)
            self._after_closer[closer] = list(groups.values())
        return self._after_closer[closer]


def banned_tokens(lookahead: Lookahead, tables: TokenTables, bits: memoryview) -> list[int]:
    """`bits` is the engine's mask."""

    def allowed(tokens: Iterable[int]) -> Iterator[int]:
        return (token for token in tokens if bits[token >> 3] >> (token & 7) & 1)

    cursor = lookahead.cursor
    banned: list[int] = []
    judged: set[int] = set()
    if cursor.contested:
        # Unless there are dead ends, only a token that closes the string can be at fault.
        tokens = tables.every if cursor.risk is Risk.DEAD_END else tables.quoting
        _follow_rivals(lookahead, tokens, bits, banned, judged)
        judged.update(banned)
    # A token that leaves the rivals behind meets new ones only after a comma.
    groups = [[token] for token in tables.crossing(cursor, bits)]
    if cursor.risk is Risk.DEAD_END and cursor.closer and not cursor.pending:
        alike = [
            [token for token in allowed(group) if token not in judged] for group in tables.commas_after(cursor.closer)
        ]
        few = sum(map(len, alike)) <= _FEW
        groups += [[token] for group in alike for token in group] if few else filter(None, alike)
    elif cursor.risk is Risk.DEAD_END:
        groups += [[token] for token in allowed(tables.commas) if token not in judged]
    for group in groups:
        if not lookahead.takes(tables.vocabulary[group[0]]):
            banned += group
    return banned


def _branches(pieces: list[bytes], depth: int, start: int, stop: int) -> Iterator[int]:
    """The bytes that follow the first `depth`, which a range of pieces shares."""
    while start < stop:
        piece = pieces[start]
        if len(piece) <= depth:
            start += 1
        elif piece[depth] in EVERY_BYTE:
            yield piece[depth]
            start = bisect_left(pieces, piece[:depth] + bytes([piece[depth] + 1]), start, stop)
        else:
            return


def _follow_rivals(lookahead: Lookahead, table: _Sorted, bits: memoryview, banned: list[int], judged: set[int]) -> None:
    """Walk the tokens as a trie, for as long as the cursor is contested."""
    tokens, pieces = table.tokens, table.pieces
    pending: list[tuple[Cursor, bytes, bytes, int, int]] = [(lookahead.cursor, b"", b"", 0, len(tokens))]
    while pending:
        cursor, text, told, start, stop = pending.pop()
        bytes_ = cursor.contested_bytes()
        for byte in _branches(pieces, len(text), start, stop) if bytes_ is EVERY_BYTE else bytes_:
            longer = text + bytes([byte])
            low = bisect_left(pieces, longer, start, stop)
            if low == stop or not pieces[low].startswith(longer):
                continue
            high = bisect_left(pieces, text + bytes([byte + 1]), low, stop)
            if not table.allows_any(bits, low, high):
                continue
            after, more = lookahead.step(cursor, longer[-1:])
            if after is None or not lookahead.is_viable(told + more, after, marked=told + more != longer):
                banned += tokens[low:high]
                continue
            if pieces[low] == longer:
                judged.add(tokens[low])
            if after.contested or told + more != longer:
                pending.append((after, longer, told + more, low, high))
