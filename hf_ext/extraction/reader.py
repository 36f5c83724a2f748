"""Read windows of documents, and give each field its candidates with their probabilities."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from hf_ext.engine.token_tree import Choice, Node, Question, Scorer
from hf_ext.extraction.asking import Asking, Speller, run, together
from hf_ext.extraction.candidates import Proposal, Proposer
from hf_ext.extraction.competition import Candidate
from hf_ext.extraction.evidence import Evidence, Expectation, case_of, gather, weigh, with_kinds
from hf_ext.extraction.fields import Field
from hf_ext.extraction.kinds import ask_kinds
from hf_ext.extraction.passage import Passage
from hf_ext.extraction.prompt import Example, Prompter, value_at
from hf_ext.extraction.values import comparable
from hf_ext.extraction.windows import Window
from hf_ext.sources import Stretch
from hf_ext.tokens import Vocabulary

_NO_TEXT = "N/A"
_NOT_WORTH_ASKING = -2.25  # log-odds from which no answer about its kind saves a span


class Excerpt(NamedTuple):
    """One window of a document, and the fields to look for there."""

    document: str
    window: Window
    fields: list[Field]


class Clue(NamedTuple):
    """A span of a passage that may be a field's value."""

    field: Field
    span: Stretch
    value: str | float
    evidence: Evidence
    odds: float  # their logarithm


class Reader:
    def __init__(
        self,
        scorer: Scorer,
        speller: Speller,
        prompter: Prompter,
        fields: list[Field],
        examples: Sequence[Example],
    ) -> None:
        self._scorer, self._speller, self._prompter = scorer, speller, prompter
        self.fields, self._examples = fields, examples

    def read(self, excerpts: list[Excerpt]) -> list[list[Candidate]]:
        passages = [Passage(document[window.start : window.end]) for document, window, _ in excerpts]
        found = self.clues([(passage, excerpt.fields) for passage, excerpt in zip(passages, excerpts, strict=True)])
        return [
            _candidates(excerpt.window, passage, clues)
            for excerpt, passage, clues in zip(excerpts, passages, found, strict=True)
        ]

    def clues(self, passages: list[tuple[Passage, list[Field]]]) -> list[list[Clue]]:
        try:
            expected = self._expectations
            return run(together(self._clues(passage, fields, expected) for passage, fields in passages), self._scorer)
        finally:
            self._scorer.keep_only(self._answer_to(_NO_TEXT))  # and so the prefix that all prompts share

    def _answer_to(self, text: str) -> Node:
        return self._scorer.root.then(self._prompter.encode_to_answer(text))

    @functools.cached_property
    def _expectations(self) -> dict[Field, Expectation]:
        speller, fields, unseen = self._speller, self.fields, self._answer_to("...")
        cases = speller.vocabulary.derived(_tokens_by_case)
        begun = {f: speller.after(unseen, f'{{"{f.key}": {"[" * (f.array is not None)}"') for f in fields}
        asked = {
            field: {case: Question(node, tokens) for case, tokens in cases.items()} for field, node in begun.items()
        }
        self._scorer.answer(question for own in asked.values() for question in own.values())
        kinds = run(ask_kinds(speller, self._answer_to(_NO_TEXT), _NO_TEXT, fields, fields), self._scorer)
        expectations = {}
        for field in fields:
            values = [value_at(example.answer, field) for example in self._examples]
            values = [item for value in values for item in (value if isinstance(value, list) else [value])]
            lengths = [len(value) for value in values if isinstance(value, str) and value]
            case = {case: question.logprob for case, question in asked[field].items()}
            expectations[field] = Expectation(kinds, case, lengths)
        return expectations

    def _clues(self, passage: Passage, fields: list[Field], expected: dict[Field, Expectation]) -> Asking[list[Clue]]:
        node = self._answer_to(passage.text)
        found = yield from together(Proposer(self._speller, passage, node, field).propose() for field in fields)
        proposals = dict(zip(fields, found, strict=True))
        hopeful: list[tuple[Field, Proposal, Evidence]] = []
        for field, own in proposals.items():
            rivals = [proposal for other in fields if other is not field for proposal in proposals[other]]
            for proposal in own:
                evidence = gather(self._speller, passage, field, proposal, rivals, expected[field])
                if not field.may_be_absent or self._weigh(evidence, field) > _NOT_WORTH_ASKING:
                    hopeful.append((field, proposal, evidence))
        claims: dict[str, list[Field]] = defaultdict(list)
        for field, proposal, _ in hopeful:
            if self._needs_kinds(field):
                claims[passage.written(proposal.subject)].append(field)
        asked = (ask_kinds(self._speller, node, text, self.fields, own) for text, own in claims.items())
        kinds = dict(zip(claims, (yield from together(asked)), strict=True))
        clues = []
        for field, proposal, evidence in hopeful:
            if self._needs_kinds(field):
                evidence = with_kinds(evidence, field, kinds[passage.written(proposal.subject)], expected[field])
            value = passage.value(proposal.span, field.shape)
            clues.append(Clue(field, proposal.span, value, evidence, self._weigh(evidence, field)))
        return clues

    def _weigh(self, evidence: Evidence, field: Field) -> float:
        return weigh(evidence, field, bool(self._examples))

    def _needs_kinds(self, field: Field) -> bool:
        """Examples show well enough which span a field takes, but not whether it takes any."""
        return field.may_be_absent or field.array is not None or not self._examples


def _tokens_by_case(vocabulary: Vocabulary) -> dict[str, Choice]:
    cases = defaultdict(list)
    for token, piece in enumerate(vocabulary.pieces):
        if (text := piece.decode(errors="ignore"))[:1].isalnum():
            cases[case_of(text)].append(token)
    return {case: tuple(tokens) for case, tokens in cases.items()}


def _candidates(window: Window, passage: Passage, clues: list[Clue]) -> list[Candidate]:
    """A single value's spans and its absence share one probability. A list's items each have their own."""

    def in_document(span: Stretch) -> Stretch:
        return Stretch(window.start + span.start, window.start + span.end)

    alike: dict[tuple[Field, Hashable], list[Clue]] = defaultdict(list)
    for clue in sorted(clues, key=lambda clue: -clue.odds):
        alike[clue.field, comparable(clue.value)].append(clue)
    odds = {key: np.logaddexp.reduce([clue.odds for clue in group]) for key, group in alike.items()}
    candidates = []
    for (field, value), (best, *_) in alike.items():
        others = [own for key, own in odds.items() if key[0] is field and key[1] != value and field.array is None]
        probability = float(expit(odds[field, value] - np.logaddexp.reduce([0.0, *others])))
        mentions = [in_document(span) for span in passage.mentions(best.span, field.shape)]
        if mentions := [span for span in mentions if not window.may_cut(span)]:
            candidates.append(Candidate(field, best.value, probability, mentions, window.start))
    return candidates
