"""Find the spans that a model would quote next, and how likely each is.

A quote is settled by its start, so nothing is decoded. The model is shown the text that follows a few likely starts,
and at each word says how likely it is to close the quote there. That weighs whole spans, where greedy decoding commits
to a first token, and it takes a few large passes in place of many small ones.
"""

import itertools
import math
import re
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hf_ext.engine.token_tree import Node, Question
from hf_ext.extraction.asking import Asking, Speller, logprob
from hf_ext.extraction.passage import Passage, is_content
from hf_ext.grammar.schema.shapes import Number, String
from hf_ext.sources import Stretch

_FIRST_TOKENS, _STARTS, _LISTED = 6, 12, 16  # the most that are tried for one quote
_CROWDING = 0.5  # nats against a start, for each better one with the same first token
_MARGIN = 4.0  # nats below the best, past which a span is given up
_LINE_START = 1.5  # nats in favour of trying a start that begins a line
_SIGN = re.compile(r"(?<![^\s(:=])[-./~]\w")  # -5, .NET
_STEPS = (1, 2, 4, 8)  # chunks by which a span grows in a round; the last repeats
_LINES_AROUND, _LONGEST_LINE = 2, 24  # how far a value in several parts may reach past its likeliest; in chunks
# The model does not have to copy: the text's own words follow a start, however odd it finds their spelling.
_COPY_WEIGHT = 0.5


@dataclass(frozen=True)
class Quoting:
    """The log-probabilities of quoting one span."""

    first: float  # its first word, and going on past each line break
    copy: float  # its other tokens
    stay: float  # not closing the quote sooner
    close: float

    @property
    def going_on(self) -> float:
        return math.log1p(-min(math.exp(self.close), 1 - 1e-6))

    @property
    def score(self) -> float:
        return self.first + _COPY_WEIGHT * self.copy + (1 - _COPY_WEIGHT) * self.stay + self.close


class _Growing(NamedTuple):
    """The spans from word `first` to before word `end` have been scored."""

    first: int
    end: int


class Search:
    """For one quote, whose opening quotation mark ends `node`."""

    def __init__(self, speller: Speller, passage: Passage, node: Node) -> None:
        self._speller, self._passage, self._node = speller, passage, node
        self.found: dict[Stretch, Quoting] = {}

    def run(self, shape: String | Number, skipped: list[Stretch]) -> Asking[dict[Stretch, Quoting]]:
        """No span starts inside one of `skipped`."""
        passage, listed = self._passage, self._passage.listed(shape)
        starts = listed if listed is not None else [w for w in passage.words if _can_begin(passage.text, w.start)]
        starts = [span for span in starts if not any(other.start <= span.start < other.end for other in skipped)]
        starts = yield from self._likeliest(starts, _STARTS if listed is None else _LISTED)
        if listed is not None:
            yield from self._score([[span] for span in starts])
            return self.found
        growing = [_Growing(index := bisect_left(passage.words, word), index) for word in starts]
        for step in itertools.chain(_STEPS, itertools.repeat(_STEPS[-1])):
            if not growing:
                break
            growing = [_Growing(first, min(end + step, len(passage.words))) for first, end in growing]
            yield from self._score(list(map(self._spans, growing)))
            best = max(quoting.score for quoting in self.found.values())
            growing = [spans for spans in growing if spans.end < len(passage.words) and self._may_improve(spans, best)]
        return self.found

    def add_lines_around(self, span: Stretch) -> Asking[None]:
        """Score the runs of whole lines that hold `span`. A small model often starts an address halfway."""
        words, lines = self._passage.words, self._passage.lines
        held = [
            n for n, (first, end) in enumerate(lines) if Stretch(words[first].start, words[end - 1].end).overlaps(span)
        ]
        is_short = [end - first <= _LONGEST_LINE for first, end in lines].__getitem__
        if not all(map(is_short, held)):
            return
        above = itertools.takewhile(is_short, range(held[0], -1, -1)[: _LINES_AROUND + 1])
        *_, last = itertools.takewhile(is_short, range(held[-1], len(lines))[: _LINES_AROUND + 1])
        yield from self._score([self._spans(_Growing(lines[n][0], lines[last][1])) for n in above])

    def _likeliest(self, spans: list[Stretch], most: int) -> Asking[list[Stretch]]:
        """By their first tokens."""
        passage = self._passage
        firsts = {span: self._tokens(span)[:1] for span in spans}
        questions = {span: Question(self._node, tuple(first)) for span, first in firsts.items() if first}
        yield list(questions.values())
        scores = {
            span: question.logprob + _LINE_START * (passage.is_laid_out and passage.begins_line(span.start))
            for span, question in questions.items()
        }
        levels = sorted(set(scores.values()), reverse=True)[:_FIRST_TOKENS]
        floor = max(levels[-1], levels[0] - _MARGIN - 1) if levels else 0
        ranked = sorted((span for span in scores if scores[span] >= floor), key=lambda span: -scores[span])
        crowd, worth = Counter[int](), dict[str, float]()
        for span in ranked:
            if (text := passage.written(span)) not in worth:
                worth[text] = scores[span] - _CROWDING * crowd[firsts[span][0]]
                crowd[firsts[span][0]] += 1
        kept = set(sorted(worth, key=lambda text: -worth[text])[:most])
        return [span for span in ranked if passage.written(span) in kept][: 3 * most]

    def _spans(self, growing: _Growing) -> list[Stretch]:
        words = self._passage.words
        return [Stretch(words[growing.first].start, word.end) for word in words[growing.first : growing.end]]

    def _score(self, runs: list[list[Stretch]]) -> Asking[None]:
        """The spans of a run have one start, and each is a word longer than the last."""
        asked: dict[Stretch, tuple[list[Question], set[int]]] = {}
        for run in runs:
            choices, breaks = set(range(len(self._tokens(run[0])))), set[int]()
            for previous, span in zip([None, *run], run, strict=False):
                if previous is not None and "\n" in self._passage.text[previous.end : span.end]:
                    breaks.add(len(self._tokens(previous)))
                if span not in self.found:
                    questions = self._speller.questions(self._node, f'{self._passage.written(span)}"', may_run_on=True)
                    questions[:-1] = (self._past_break(q) if n in breaks else q for n, q in enumerate(questions[:-1]))
                    asked[span] = questions, choices | breaks
        yield [question for questions, _ in asked.values() for question in questions]
        for run in runs:
            stay = 0.0
            for span in run:
                if span in asked:
                    (*questions, close), choices = asked[span]
                    first = logprob(question for n, question in enumerate(questions) if n in choices)
                    self.found[span] = Quoting(first, logprob(questions) - first, stay, close.logprob)
                stay += self.found[span].going_on

    def _tokens(self, span: Stretch) -> list[int]:
        return self._speller.tokens(self._passage.written(span))

    def _past_break(self, question: Question) -> Question:
        """For a line break the model may also write a comma, or an escape."""
        others = (token for mark in (b",", b"\\") for token in self._speller.vocabulary.starting_with(mark))
        return Question(question.node, tuple({*question.choice, *others}))

    def _may_improve(self, growing: _Growing, best: float) -> bool:
        """Whether a longer span could be the best from its start, and near the `best` of all."""
        own = [self.found[span] for span in self._spans(growing) if self._passage.says_anything(span)]
        if not own:
            return True
        last = own[-1]
        ceiling = last.score - last.close + last.going_on
        return ceiling > max(quoting.score for quoting in own) + 0.5 and ceiling > best - _MARGIN + 1


def _can_begin(text: str, offset: int) -> bool:
    is_sign = _SIGN.match(text, offset) is not None
    return is_content(text[offset]) or text[offset] in "#@(§" or is_sign
