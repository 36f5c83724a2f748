"""Find a short text that takes a matcher to its end, by trying phrases on it."""

import random
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from hf_ext.grammar.closing.derivation import Derivations
from hf_ext.grammar.closing.outline import FILLERS, ONLY_IN_TEXT
from hf_ext.grammar.closing.phrases import Phrases
from hf_ext.grammar.closing.spelling import Spelling
from hf_ext.grammar.matchers import raise_if_interrupted
from hf_ext.grammar.tracking import Matcher, TrackedMatcher, engine_of
from hf_ext.tokens import Vocabulary

TAIL = 64  # bytes of output that are remembered, to recognise a phrase under way
_MANY_MEMBERS = 16
_SECONDS = 10  # only a backstop: work, which is the same on every run, ends a search long before
_GUESSES, _GUESSES_IN_ALL = 1000, 4000  # at a derivation, from one place and in one walk
_BYTES = [bytes([byte]) for byte in dict.fromkeys([*FILLERS.encode(), *range(128, 245), *range(128)])]


class Search:
    """One greedy walk, which uses up `matcher`.

    The walk ends early at any of `endings`, the tails of an earlier plan. With a `seed` it makes random detours,
    which leads out of the loops that the greedy choice can fall into. `work` counts down the questions that it may
    still ask the matcher. `named` is the tokens that the grammar names singly, or None if it speaks only of text.
    With `derivations`, the walk takes a step only where they give no ending.
    """

    def __init__(
        self,
        matcher: Matcher,
        vocabulary: Vocabulary,
        phrases: Phrases,
        tail: bytes,
        work: int,
        seed: int | None = None,
        named: Sequence[int] | None = None,
        derivations: Derivations | None = None,
    ) -> None:
        self._named, self._derivations = named, derivations
        self._guesses = _GUESSES_IN_ALL if seed is None else 0
        self._matcher, self._vocabulary, self._phrases, self._tail = matcher, vocabulary, phrases, tail
        self._engine = engine_of(matcher)
        self._spelling = vocabulary.derived(Spelling)
        self._random = None if seed is None else random.Random(seed)
        self._next_member = 0
        self.work = work

    def run(self, endings: Sequence[list[int]], most: int) -> list[int] | None:
        """Return tokens after which the output may end, or None if this walk finds none within `most`."""
        tokens: list[int] = []
        move: list[int] = []
        circled = False
        deadline = time.thread_time() + _SECONDS
        while len(tokens) <= most and self.work > 0 and time.thread_time() < deadline:
            if self._matcher.is_accepting():
                return tokens
            self.work -= len(endings) + 1
            for ending in chain(endings, () if tokens else self._padded(endings)):
                if self._takes_tokens(ending):
                    return self._joined(tokens, ending[:-1])
            if derived := self._derived():
                return self._joined(tokens, derived)
            previous, move = move, self._move()
            if move == previous and not circled:
                move, circled = self._last_phrase() or move, True
            if not move or self._matcher.try_consume_tokens(move) < len(move):
                break
            tokens = self._joined(tokens, move)
            self._tail = (self._tail + self._vocabulary.join(move))[-TAIL:]
        return None

    def _joined(self, first: list[int], second: list[int]) -> list[int]:
        return self._spelling.joined(first, second) if self._named is None else first + second

    def _derived(self) -> list[int]:
        if self._derivations is None or not self._guesses:
            return []
        for text in islice(self._derivations.endings(self._tail, self._takes), min(_GUESSES, self._guesses)):
            self._guesses -= 1
            if text and self._vocabulary.join(tokens := self._vocabulary.spell(text)) == text:
                self.work -= 1
                if self._takes_tokens([*tokens, len(self._vocabulary)]):
                    return tokens
        return []

    def _last_phrase(self) -> list[int]:
        """A short phrase after which the text may end. One that free text would also take looks like any other loop."""
        for text in self._phrases.shortest:
            self.work -= 1
            ended = [*self._spelling.spell(text), len(self._vocabulary)]
            if self._takes_tokens(ended):
                return ended[:-1]
        return []

    def _named_token(self) -> list[int]:
        """One that fits here, and except on a detour, that is no loop."""
        self.work -= len(self._named or ())
        fitting = {token: taken for token in self._named or () if (taken := self._matcher.validate_tokens([token] * 4))}
        if fitting and self._random is not None:
            return self._random.choice([[], *([token] for token in fitting)])
        return [token for token, taken in fitting.items() if taken < 4][:1]

    def _padded(self, endings: Sequence[list[int]]) -> Iterator[list[int]]:
        """Free text that happens to spell a costly key is cheap again after one more letter."""
        if endings and self._takes(b"q" + ONLY_IN_TEXT):
            yield from (self._spelling.finely(b"q") + ending for ending in endings)

    def _move(self) -> list[int]:
        # The forced bytes of a special token begin with 0xFF, and are no text.
        data = self._matcher.compute_ff_bytes().partition(b"\xff")[0]
        data = data and (self._member(data) or data)
        if not data and (token := self._named_token()):
            return token
        if not data and self._random is not None and self._random.random() < 0.5:
            data = next(filter(self._takes, self._random.sample(_BYTES, len(_BYTES))), b"")
        data = data or self._way_out(only_scalars=True) or self._phrase() or self._way_out(only_scalars=False)
        data = data or next(filter(self._takes, _BYTES), b"")
        return self._spelling.spell(data) or self._any_token()

    def _way_out(self, *, only_scalars: bool) -> bytes:
        """The shortest phrase is the same each time, which is of no use where keys or items must differ."""
        return self._matcher.way_out(only_scalars=only_scalars) if isinstance(self._matcher, TrackedMatcher) else b""

    def _any_token(self) -> list[int]:
        """For a special token, or a character that the tokenizer has only whole."""
        self.work -= 100
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(self._vocabulary)]
        raise_if_interrupted(self._matcher.get_error())
        return np.flatnonzero(allowed)[:1].tolist()

    def _takes_tokens(self, tokens: list[int]) -> bool:
        if self._engine.validate_tokens(tokens) < len(tokens):
            return False
        return self._matcher is self._engine or self._matcher.validate_tokens(tokens) == len(tokens)

    def _takes(self, data: bytes) -> bool:
        return not self._refused(data)

    def _refused(self, data: bytes) -> bytes:
        """The shortest beginning of `data` that is known not to fit, or nothing if it all does."""
        self.work -= 1
        tokens = self._spelling.finely(data)
        if not tokens:
            return data
        if (taken := self._engine.validate_tokens(tokens)) == len(tokens) and self._matcher is not self._engine:
            taken = self._matcher.validate_tokens(tokens)
        return b"" if taken == len(tokens) else data[: taken + 1] if len(tokens) == len(data) else data

    def _phrase(self) -> bytes:
        """The best phrase that fits here, or the rest of one that the output has begun."""
        if self._takes(ONLY_IN_TEXT):  # free text, where brackets close nothing and any phrase is best finished
            begun = self._best(range(len(self._tail), 0, -1), in_text=True, closing=True)
            return begun or self._closer(b'"') or self._best(range(len(self._tail), -1, -1), in_text=True)
        sizes = range(len(self._tail), -1, -1)
        return self._closer(b"}", b"]", b")") or self._member() or self._best(sizes, closing=True) or self._best(sizes)

    def _member(self, forced: bytes = b"") -> bytes:
        """The next of many required members that is still missing. All are needed, so any will do."""
        members = self._phrases.members
        for _ in members if len(members) > _MANY_MEMBERS else ():
            text, self._next_member = members[self._next_member], (self._next_member + 1) % len(members)
            if text.startswith(forced) and self._takes(text) and not self._takes(2 * text):
                return text
        return b""

    def _closer(self, *marks: bytes) -> bytes:
        def is_text(mark: bytes) -> bool:
            # A key without quotes can hold round brackets, though no braces.
            return self._takes(mark + ONLY_IN_TEXT + b"a") or (mark == b")" and self._takes(b")q" * 8))

        return next((mark for mark in marks if self._takes(mark) and not is_text(mark)), b"")

    def _best(self, overlaps: range, in_text: bool = False, closing: bool = False) -> bytes:
        """The shortest rest of a phrase whose first bytes, as many as one of `overlaps`, are written already."""
        texts, sizes = self._phrases.closing if closing else self._phrases.all
        best, best_rank = b"", (True, 1 << 62)
        for overlap in overlaps:
            begun = self._tail[len(self._tail) - overlap :]
            at = bisect_left(texts, begun)
            while at < len(texts) and texts[at].startswith(begun):
                rest, size = texts[at][overlap:], sizes[at] - overlap
                at += 1
                if not rest:
                    continue
                if (False, size) >= best_rank:
                    if len(rest) >= best_rank[1]:  # so are all that begin alike
                        at = bisect_left(texts, begun + rest[: best_rank[1]] + b"\xff", at)
                    continue
                if refused := self._refused(rest):
                    at = bisect_left(texts, begun + refused + b"\xff", at)
                    continue
                # What can be said again and again is a loop: of no use in text, and a last resort elsewhere.
                loops = self._takes(rest * (2 if in_text else 12))
                if (loops, size) < best_rank and not (loops and (in_text or closing)):
                    best, best_rank = rest, (loops, size)
        return best
