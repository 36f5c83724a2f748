"""Whether a text that is on its way to a repeat can still turn off."""

import string
from collections.abc import Iterator, Mapping

from llguidance import LLMatcher

from hf_ext.grammar.places import REPEAT_MARK
from hf_ext.grammar.tracking.cursors import Cursor, Risk, advance

MARK = REPEAT_MARK.encode()
# In the order that keeps an ending short. Whitespace changes no value outside a string, so it comes last.
_BYTES = bytes(
    dict.fromkeys([*b"]}", *string.ascii_letters.encode(), *range(48, 127), *range(33, 48), *range(128, 245)])
)
_IN_STRINGS = bytes(dict.fromkeys([ord('"'), *_BYTES[2:], *b"]} ", *range(32), 127]))
_BLANK = b" \n\t\r"
_LONGEST_HINT = 64


class Lookahead:
    """Tries texts on an engine and a cursor as they stand, and changes neither.

    The engine leads every text that it takes to some ending. Only finitely many of those are repeats, so the search
    follows the earlier keys or items until the engine takes a byte that leaves them all. `hints` are the last such
    ways out. They are tried first, which changes the time taken and never the verdict.
    """

    def __init__(
        self, engine: LLMatcher, cursor: Cursor, byte_tokens: Mapping[int, int], has_marks: bool, hints: list[bytes]
    ) -> None:
        self._engine, self.cursor, self._byte_tokens, self._has_marks = engine, cursor, byte_tokens, has_marks
        self._hints = hints

    def spell(self, data: bytes) -> list[int]:
        return [self._byte_tokens.get(byte, 0) for byte in data]

    def step(self, cursor: Cursor, data: bytes) -> tuple[Cursor | None, bytes]:
        """The cursor after `data`, and `data` as the engine is told it: with a mark after each repeated item."""
        repeats: list[int] = []
        after = advance(cursor, data, repeats)
        if MARK in data if self._has_marks else repeats:
            return None, data
        for end in reversed(repeats):
            data = data[:end] + MARK + data[end:]
        return after, data

    def takes(self, data: bytes) -> bool:
        """Whether the tracker takes `data`, which the engine does."""
        cursor, told = self.step(self.cursor, data)
        return cursor is not None and self.is_viable(told, cursor, marked=told != data)

    def is_viable(self, told: bytes, cursor: Cursor, *, marked: bool) -> bool:
        if not marked and not (cursor.contested and cursor.risk is Risk.DEAD_END):
            return True
        tokens = self.spell(told)
        return self._engine.validate_tokens(tokens) == len(tokens) and self.can_finish(tokens, cursor)

    def can_finish(self, tokens: list[int], cursor: Cursor) -> bool:
        """Whether the text can go on without a repeat after `tokens`, which lead to `cursor`."""
        return not (cursor.contested and cursor.risk is Risk.DEAD_END) or self.way_out(tokens, cursor) is not None

    def way_out(self, tokens: list[int], cursor: Cursor) -> bytes | None:
        """A text after which `cursor` has no rivals, or None if the engine takes none."""
        if self._is_out(self._engine, tokens, cursor):
            return b""
        for hint in tuple(self._hints):
            for start in range(len(hint)):
                if self._leads_out(tokens, cursor, hint[start:]):
                    return hint[start:]
        engine = self._engine.deep_copy()
        engine.try_consume_tokens(tokens)
        found = self._search(engine, cursor)
        if found is not None and len(found) <= _LONGEST_HINT:
            self._hints[:] = [found, *self._hints[:1]]
        return found

    def _leads_out(self, tokens: list[int], cursor: Cursor, data: bytes) -> bool:
        tokens = tokens + self.spell(data)
        if self._engine.validate_tokens(tokens) < len(tokens):
            return False
        after, told = self.step(cursor, data)
        return after is not None and told == data and self._is_out(self._engine, tokens, after)

    def _is_out(self, engine: LLMatcher, tokens: list[int], cursor: Cursor) -> bool:
        """A number shows that it has ended only by the next byte, which may already begin another contest."""
        ends = ([*tokens, self._byte_tokens[byte]] for byte in b",]})")
        return not cursor.contested or (
            cursor.is_new_word and any(engine.validate_tokens(ended) == len(ended) for ended in ends)
        )

    def _search(self, engine: LLMatcher, cursor: Cursor) -> bytes | None:
        """Depth first, but all the moves from one text are tried before any is followed further."""
        pending = [(engine, b"", cursor, b"")]
        while pending:
            engine, last, cursor, text = pending.pop()
            if last:
                engine = engine.deep_copy()
                engine.try_consume_tokens(self.spell(last))
            onward = []
            for data, told, after in self._moves(engine, cursor):
                if self._is_out(engine, self.spell(told), after):
                    return text + data
                if not after.is_padding:
                    onward.append((engine, told, after, text + data))
            pending += reversed(onward)
        return None

    def _moves(self, engine: LLMatcher, cursor: Cursor) -> Iterator[tuple[bytes, bytes, Cursor]]:
        validate, byte_tokens = engine.validate_tokens, self._byte_tokens
        texts = [forced] if (forced := engine.compute_ff_bytes().partition(b"\xff")[0]) else None
        taken = (bytes([byte]) for byte in (_IN_STRINGS if cursor.closer else _BYTES) if validate([byte_tokens[byte]]))
        moved = False
        for data in texts or taken:
            moved = True
            yield from self._move(engine, cursor, data)
        if not moved or not (forced or cursor.closer or cursor.skips_blanks):
            for data in (bytes([byte]) for byte in _BLANK if validate([byte_tokens[byte]])):
                yield from self._move(engine, cursor, data)

    def _move(self, engine: LLMatcher, cursor: Cursor, data: bytes) -> Iterator[tuple[bytes, bytes, Cursor]]:
        after, told = self.step(cursor, data)
        if after is not None and (told == data or engine.validate_tokens(self.spell(told)) == len(told)):
            yield data, told, after
