"""llguidance's matcher with a cursor beside it. The pair takes a text only if it can be finished without a repeat."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.matchers import new_matcher
from hf_ext.grammar.places import OTHER_KEY, CallSyntax, Places
from hf_ext.grammar.style import Style
from hf_ext.grammar.tracking.calls import reply_cursor
from hf_ext.grammar.tracking.cursors import Cursor, Risk, Syntax, ValueStart, WholeOutput, advance
from hf_ext.grammar.tracking.lookahead import Lookahead
from hf_ext.grammar.tracking.masks import TokenTables, banned_tokens
from hf_ext.grammar.tracking.positions import root_position
from hf_ext.tokens import Vocabulary

_HEAD = 24  # tokens


class TrackedMatcher:
    """Has those methods of `LLMatcher` that states and steering use.

    Most schemas leave their objects open, and most answers add no key to them. So a matcher that `is_asleep` only
    collects the text, until the engine reports an undeclared key or someone asks about more than one token.
    """

    def __init__(
        self,
        engine: LLMatcher,
        cursor: Cursor,
        tables: TokenTables,
        tracked: Places | CallSyntax,
        hints: list[bytes],
        is_asleep: bool,
    ) -> None:
        self.engine, self._tables, self._tracked, self._hints = engine, tables, tracked, hints
        self._is_json, self._is_asleep, self._read = isinstance(tracked, Places), is_asleep, cursor
        self._unread: list[int] = []  # the tokens after those that `_read` has seen
        # The tracker has no say in these.
        self.is_accepting, self.is_error, self.get_error = engine.is_accepting, engine.is_error, engine.get_error
        self.compute_ff_bytes, self.compute_ff_tokens = engine.compute_ff_bytes, engine.compute_ff_tokens

    @property
    def _cursor(self) -> Cursor:
        if self._unread:
            cursor = advance(self._read, self._tables.vocabulary.join(self._unread), [])
            assert cursor is not None
            self._read, self._unread = cursor, []
        return self._read

    @property
    def ignores_text(self) -> bool:
        """Whether it is in a string whose text makes no difference to the tracker."""
        return self._cursor.ignores_text

    def deep_copy(self) -> "TrackedMatcher":
        engine = self.engine.deep_copy()
        return TrackedMatcher(engine, self._cursor, self._tables, self._tracked, self._hints, self._is_asleep)

    def compute_logit_bias(self) -> bytes:
        mask = np.frombuffer(self.engine.compute_bitmask(), np.int32).copy()
        self.narrow(mask)
        return np.unpackbits(mask.view(np.uint8), bitorder="little").tobytes()

    def narrow(self, mask: np.ndarray) -> None:
        """In the engine's mask, clear the tokens that would make a repeat, or leave no way to avoid one."""
        if self._is_asleep:
            return
        cursor, tables, bits = self._cursor, self._tables, mask.data.cast("B")
        banned = tables.marks if self._tracked.has_marks else []
        if cursor.contested or cursor.risk is Risk.DEAD_END or tables.crossing(cursor, bits):
            banned = banned + banned_tokens(self._lookahead(), tables, bits)
        for token in banned:
            bits[token >> 3] &= 255 ^ 1 << (token & 7)

    def validate_tokens(self, tokens: list[int]) -> int:
        # The engine would read a long text to its end, past a repeat that is usually near its start.
        if len(tokens) > 2 * _HEAD and (taken := self.validate_tokens(tokens[:_HEAD])) < _HEAD:
            return taken
        if not (taken := self.engine.validate_tokens(tokens)):
            return 0
        return taken if self._cannot_repeat(tokens := tokens[:taken]) else self._fit(tokens)[0]

    def _cannot_repeat(self, tokens: list[int]) -> bool:
        """In JSON, a key or an item meets new rivals only after a comma."""
        return self._is_json and self._tables.commas_and_marks.isdisjoint(tokens) and not self._cursor.contested

    def try_consume_tokens(self, tokens: list[int]) -> int:
        if len(tokens) == 1 and self._is_asleep:
            if taken := self.engine.try_consume_tokens(tokens):
                self._unread += tokens
        elif len(tokens) == 1 and (cursor := self._after_token(tokens[0])):
            if taken := self.engine.try_consume_tokens(tokens):
                self._read = cursor
        else:
            taken, self._read, spelled = self._fit(tokens[: self.engine.validate_tokens(tokens)])
            self.engine.try_consume_tokens(spelled)
        if self._is_asleep and self.engine.get_capture(OTHER_KEY) is not None:
            self._is_asleep = False
        return taken

    def way_out(self, *, only_scalars: bool) -> bytes:
        """If the key or item under way could still be a repeat, a short text after which it cannot."""
        cursor = self._cursor
        if not cursor.contested or (only_scalars and not cursor.in_scalar):
            return b""
        return self._lookahead([]).way_out([], cursor) or b""

    def _lookahead(self, hints: list[bytes] | None = None) -> Lookahead:
        hints = self._hints if hints is None else hints
        return Lookahead(self.engine, self._cursor, self._tables.byte_tokens, self._tracked.has_marks, hints)

    def _after_token(self, token: int) -> Cursor | None:
        """As `_plainly`. Most tokens stand inside a string that the tracker need not read."""
        cursor, tables = self._cursor, self._tables
        if cursor.ignores_text and token not in tables.not_text:
            return cursor
        return self._plainly(tables.vocabulary[token])

    def _plainly(self, data: bytes) -> Cursor | None:
        """The cursor after `data`, if it is plain to see that it has no objection."""
        repeats: list[int] = []
        cursor = advance(self._cursor, data, repeats)
        if cursor is None or repeats or (cursor.contested and cursor.risk is Risk.DEAD_END):
            return None
        return None if self._tracked.has_marks and self._tables.mark in data else cursor

    def _fit(self, tokens: Sequence[int]) -> tuple[int, Cursor, list[int]]:
        """How many of `tokens` the tracker takes, its cursor after them, and how the engine is to be told of them."""
        vocabulary = self._tables.vocabulary
        if cursor := self._plainly(vocabulary.join(tokens)):
            return len(tokens), cursor, list(tokens)
        lookahead, steps = self._lookahead(), [(self._cursor, 0)]
        spelled: list[int] = []
        for token in tokens:
            cursor, told = lookahead.step(steps[-1][0], piece := vocabulary[token])
            spelled += [token] if told == piece else lookahead.spell(told)
            if cursor is None or (told != piece and self.engine.validate_tokens(spelled) < len(spelled)):
                break
            steps.append((cursor, len(spelled)))
        while len(steps) > 1 and not lookahead.can_finish(spelled[: steps[-1][1]], steps[-1][0]):
            steps.pop()
        return len(steps) - 1, steps[-1][0], spelled[: steps[-1][1]]


Matcher = LLMatcher | TrackedMatcher


def engine_of(matcher: Matcher) -> LLMatcher:
    """It takes all that `matcher` takes, and is much quicker to ask."""
    return matcher.engine if isinstance(matcher, TrackedMatcher) else matcher


def start_matcher(grammar: Compiled, vocabulary: Vocabulary) -> Matcher:
    """A fresh matcher, with a tracker if the grammar needs one."""
    engine, tracked = new_matcher(vocabulary, grammar), grammar.tracked
    if tracked is None:
        return engine
    tables = vocabulary.derived(TokenTables)
    if isinstance(tracked, CallSyntax):
        cursor, is_asleep = reply_cursor(tracked, grammar.source), False
    else:
        cursor = ValueStart(Syntax(Style()), WholeOutput(), root_position([tracked], grammar.source))
        is_asleep = tracked.only_other_keys and not tables.quoted_openers  # one such token could write a key twice
    return TrackedMatcher(engine, cursor, tables, tracked, [], is_asleep)
