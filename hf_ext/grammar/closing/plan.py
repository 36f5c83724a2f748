"""A verified way for a state to end, and how to find the next one after a token."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hf_ext.grammar.closing.derivation import derivations_of
from hf_ext.grammar.closing.phrases import phrases_of
from hf_ext.grammar.closing.preface import longest_detour, marker_words, write_preface
from hf_ext.grammar.closing.search import TAIL, Search
from hf_ext.grammar.closing.spelling import Spelling
from hf_ext.grammar.state import GrammarState
from hf_ext.grammar.token_references import single_tokens
from hf_ext.tokens import Vocabulary

_WORK = 200_000  # questions to the matcher
_DETOURS = 3
_REUSED_BYTES = 24


@dataclass(frozen=True)
class Plan:
    """Tokens after which the output may end. They leave out EOS."""

    vocabulary: Vocabulary
    preface: list[int]
    answer: list[int]

    def __len__(self) -> int:
        return len(self.preface) + len(self.answer)

    @property
    def first(self) -> int | None:
        return next(iter(self.preface or self.answer), None)

    def advanced(self) -> "Plan":
        """The plan once its first token is written."""
        return Plan(self.vocabulary, self.preface[1:], self.answer if self.preface else self.answer[1:])

    def ends(self, state: GrammarState, before: Sequence[int] = ()) -> bool:
        """Whether `before` and then this plan complete an output that is in its answer."""
        tokens = [*before, *self.answer, len(self.vocabulary)]
        return not self.preface and state.matcher.validate_tokens(tokens) == len(tokens)

    @functools.cached_property
    def endings(self) -> list[list[int]]:
        """The answer less its first few bytes, shortest first, each with the matcher's EOS. One usually still fits."""
        vocabulary, endings = self.vocabulary, []
        for index, token in enumerate(self.answer[:_REUSED_BYTES]):
            piece, rest = vocabulary[token], [*self.answer[index + 1 :], len(vocabulary)]
            endings.append([token, *rest])
            for cut in range(1, len(piece)):
                if vocabulary.join(head := vocabulary.derived(Spelling).spell(piece[cut:])) == piece[cut:]:
                    endings.append(head + rest)
            if len(endings) >= _REUSED_BYTES:
                break
        return endings[::-1]


class Planner:
    """Plans for the states that descend from one fresh state.

    Attributes:
        reach: An estimate from above of how many tokens one token can add to the shortest ending.
    """

    def __init__(self, state: GrammarState) -> None:
        self.vocabulary = vocabulary = state.vocabulary
        self.spelling = vocabulary.derived(Spelling)
        self._phrases = phrases_of(grammar := state.constraint.grammar)
        self._derivations = derivations_of(grammar)
        self._named = single_tokens(grammar, vocabulary) if grammar.tokens else None
        self._words = [*self._phrases.words, *marker_words(state.machine)]
        self.detour = longest_detour(vocabulary, state.machine)
        longest = max(
            (
                len(vocabulary.spell(sample.text)) * sample.size / len(sample.text)
                if sample.whole or len(sample.text) > 64
                else sample.size
                for sample in self._phrases.longest
                if sample.size
            ),
            default=0,
        )
        self.reach = math.ceil(1.5 * longest) + self.detour + 16  # a token such as `[{"` opens several things

    @functools.cached_property
    def _whole_words(self) -> set[int]:
        return {token for word in self._words for token in self.spelling.containing(word)}.union(self._named or ())

    def word_endings(self, tail: bytes) -> set[int]:
        """The tokens that complete a marker or a keyword, which may end free text however plain their bytes are."""
        tokens = set(self._whole_words)
        for word in self._words:
            for size in range(1, min(len(word), len(tail) + 1)):
                if tail.endswith(word[:size]):
                    tokens.update(self.vocabulary.starting_with(word[size:]))
        return tokens

    def after(
        self, state: GrammarState, tail: bytes, old: Plan, token: int, most: int, work: int
    ) -> tuple[Plan | None, int]:
        """Try a token: return the plan after it, unless that runs far past `most`, and the work left.

        Once the token is written, `find` finds this plan too, or a shorter one.
        """
        probe = state.copy()
        probe.try_token(token)
        return self._search(probe, (tail + self.vocabulary[token])[-TAIL:], old, most, work, None)

    def find(self, state: GrammarState, tail: bytes, old: Plan | None, most: int) -> Plan | None:
        """Plan for the state as it stands, trying harder while the plan is longer than `most`."""
        best = None
        for seed in (None, *range(_DETOURS)):
            # The tokenizer may yet shorten a plan. The first goes further, to say how much a limit is short by.
            bound = 2 * most + (16 if tail else 4096) if best is None else len(best)
            plan, _ = self._search(state.copy(), tail, old, bound, _WORK // (1 if seed is None else 8), seed)
            if plan is not None and (best is None or len(plan) < len(best)):
                answer = self.spelling.natural(plan.answer) if self._named is None else plan.answer
                best = Plan(self.vocabulary, plan.preface, answer)
            if best is not None and (len(best) <= most or old is not None):
                break
        return best

    def _search(
        self, probe: GrammarState, tail: bytes, old: Plan | None, most: int, work: int, seed: int | None
    ) -> tuple[Plan | None, int]:
        preface = write_preface(probe, tail) if probe.bound else None
        if preface is None:
            return None, work
        tail = (tail + self.vocabulary.join(preface))[-TAIL:]
        search = Search(probe.matcher, self.vocabulary, self._phrases, tail, work, seed, self._named, self._derivations)
        answer = search.run([] if old is None else old.endings, most - len(preface))
        return None if answer is None else Plan(self.vocabulary, preface, answer), search.work
