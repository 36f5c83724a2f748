"""One output's controls, driven token by token."""

import copy
import warnings
from collections.abc import Collection
from typing import Self

import numpy as np

from hf_ext.grammar.closing.steering import Steering
from hf_ext.grammar.grammar import quoted_text, schema_of
from hf_ext.grammar.schema.spans import pointer_of
from hf_ext.grammar.state import EosMasks, GrammarState, get_bit, set_bit
from hf_ext.options.controls import Controls
from hf_ext.options.request import Request
from hf_ext.reasoning.machine import Piece, Section, content_of
from hf_ext.results import FinishReason, TokenScore
from hf_ext.sequence.budget import BudgetState
from hf_ext.sequence.numbers import TAIL, NumberPart, number_part
from hf_ext.sequence.overruling import Overruling
from hf_ext.sequence.stops import StopFilter
from hf_ext.sequence.transcript import Transcript
from hf_ext.wording import Term, Wording


class Sequence:
    """Runs an output's one reasoning machine, and tells the grammar, budget, stop strings and transcript what it finds.

    Precedence is settled in `fill`: the grammar, the end of a runaway, `close_at_limit`, and then the budget. Each
    narrows what the ones before allow, and gives way if that would leave nothing. Tokens after the end are ignored.
    No stop string ends the output within its first `minimum` tokens.
    """

    def __init__(
        self,
        controls: Controls,
        prompt: bytes,
        begins_text: bool,
        eos_ids: Collection[int],
        limit: int | None,
        minimum: int,
    ) -> None:
        self._vocabulary, self._eos_ids, self._limit, self._minimum = controls.vocabulary, eos_ids, limit, minimum
        self._machine = machine = controls.reasoning.begin(prompt)
        self._grammar = self._steering = self._budget = None
        schema, self._overruling = None if controls.grammar is None else schema_of(controls.grammar), None
        if controls.grammar is not None and schema is not None:
            self._overruling = Overruling(self._vocabulary, schema, quoted_text(controls.grammar))
        if (constraint := controls.constraint(controls.dialect(prompt))) is not None:
            # SentencePiece puts a space before a text's first word, and any model puts one after "The answer is".
            follows_word = schema is not None and bool(prompt[-1:].strip())
            spaced = self._vocabulary.strips_space if begins_text else follows_word and constraint.opens_with_choice
            self._grammar = GrammarState(constraint, machine, spaced)
            if controls.close_at_limit:
                if limit is None:
                    raise ValueError(
                        "close_at_limit=True needs the length limit of model.generate(). Leave it out here."
                    )
                self._steering = Steering(self._grammar, limit)
        if controls.budget is not None and machine is not None:
            self._budget = BudgetState(self._vocabulary, controls.budget, machine)
        elif controls.budget is not None and controls.grammar is None:
            problem = "The thinking budget does not apply to a prompt of raw text in a format with channels. "
            advice = Term(
                "Use the chat template, or name the format with reasoning=.",
                "Leave out --raw, or name the format with --reasoning.",
            )
            warnings.warn(Wording(problem, advice), stacklevel=2)
        self._stops = StopFilter(controls.stop_scanner)
        self._tokens = self._bytes = 0
        self._writes_json = controls.toolbox is not None or schema is not None
        self._tail = b""
        self.transcript: Transcript | None = None
        self.warns = False  # of overruled values, where no completion will name them
        self.finish_reason: FinishReason | None = None

    def copy(self) -> Self:
        """An independent copy, for a beam or a draft. It has no transcript."""
        clone = copy.copy(self)
        clone._grammar = self._grammar and self._grammar.copy()
        clone._machine = (clone._grammar and clone._grammar.machine) or (self._machine and self._machine.copy())
        if clone._grammar is not None:
            clone._steering = self._steering and self._steering.copy(clone._grammar)
        clone._budget, clone._stops, clone.transcript = copy.copy(self._budget), copy.copy(self._stops), None
        clone._overruling = copy.copy(self._overruling)
        return clone

    @property
    def bound(self) -> bool:
        """Whether a grammar still decides the tokens."""
        return self._grammar is not None and self._grammar.bound and self.finish_reason is None

    @property
    def number_part(self) -> NumberPart:
        """Only JSON and tool calls have numbers."""
        return number_part(self._tail) if self._writes_json and self.bound else NumberPart.NONE

    @property
    def scores(self) -> list[TokenScore] | None:
        """Where its engine puts the score of each token, if those were asked for."""
        return None if self.transcript is None else self.transcript.scores

    @property
    def _forced(self) -> set[int] | None:
        """Where to note each token that has no alternative, or that `close_at_limit` steers, if that was asked for."""
        return None if self.transcript is None else self.transcript.forced

    @property
    def forbidden(self) -> int | None:
        """The token that broke the grammar, if one has."""
        return None if self._grammar is None else self._grammar.forbidden

    @property
    def forcing(self) -> bool:
        """Whether the budget is spent, and demands certain tokens."""
        return self._budget is not None and self._machine is not None and bool(self._budget.required(self._machine))

    @property
    def may_force(self) -> bool:
        """False if the next mask all but surely allows several tokens. It takes far less time than the mask."""
        return self.forcing or self._steering is not None or (self._grammar is not None and self._grammar.may_force())

    @property
    def watches(self) -> bool:
        """Whether `note_likeliest` has any use for the next step's scores."""
        return self._overruling is not None and self.bound and not (self._machine and self._machine.thinking)

    def may_overrule(self, forced: int) -> bool:
        """Whether the model's scores are needed although the mask leaves only this token."""
        return self._overruling is not None and self.watches and self._overruling.may_overrule(self._bytes_of(forced))

    def note_likeliest(self, token: int, mask: np.ndarray) -> bool:
        """Learn what the model would write next but for `mask`. True if that overrules a value."""
        if self._overruling is None or self._grammar is None or not self.watches:
            return False
        self._overruling.forget()
        if get_bit(mask, token) or not (self._vocabulary[token] or token in self._eos_ids):
            return False
        event = self._overruling.judge(token, self._bytes_of(token), self._grammar.matcher)
        if event is not None and self.warns:
            warnings.warn(
                f"The value at {pointer_of(event.path)!r} is not what the model wanted to write: a bound of the schema "
                "forbade that, or it was running away. Loosen the bound, or check Completion.overruled from "
                "hf_ext.generate().",
                stacklevel=2,
            )
        return event is not None

    def _bytes_of(self, token: int) -> bytes:
        return b"" if token in self._eos_ids else self._vocabulary[token]

    def feed(self, token: int) -> None:
        if self.finish_reason is not None:
            return
        self._tokens += 1
        if self.transcript is not None:
            self.transcript.add(token, is_eos=token in self._eos_ids)
        if token in self._eos_ids:
            self.finish("stop")
            return
        machine, data = self._machine, self._vocabulary[token]
        plain, thinking = machine is None or machine.plain, machine is not None and machine.thinking
        pieces = [Piece(Section.CONTENT, self._bytes, data)] if machine is None else machine.feed(data)
        self._bytes, self._tail = self._bytes + len(data), (self._tail + data)[-TAIL:]
        if self._grammar is not None:
            self._grammar.feed(token, None if plain else content_of(pieces))
            if self._grammar.dropped_space and self.transcript is not None:
                self.transcript.strips_space = True
            if self._overruling is not None:
                self._overruling.feed(content_of(pieces)[self._grammar.dropped_space :])
        if self._steering is not None:
            self._steering.feed(token)
        if self._budget is not None and machine is not None:
            self._budget.feed(token, thinking, machine)
        if self._tokens <= self._minimum:
            self._stops.exempt = self._bytes
        self._route(pieces)
        if self._stops.found is not None or self._tokens == self._limit:
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        """End the output here, unless it has ended. A stop string or steering overrides `reason`."""
        if self.finish_reason is not None:
            return
        if self._machine is not None:
            self._route(self._machine.feed(b"", final=True))
        steered_from = None if self._steering is None else self._steering.steered_from
        if self._stops.found is not None:
            reason = "stop"
        elif steered_from is not None:
            reason = "length"
        self.finish_reason = reason
        if self.transcript is not None:
            self.transcript.write(self._stops.flush())
            thinking = self._machine is not None and self._machine.thinking
            overruled = [] if self._overruling is None else self._overruling.found
            self.transcript.close(reason, self._stops.found, thinking, steered_from, overruled)

    def _route(self, pieces: list[Piece]) -> None:
        clear = [passed for piece in pieces for passed in self._stops.feed(piece)]
        if self.transcript is not None:
            self.transcript.find_answer(pieces)
            self.transcript.write(clear)

    def fill(self, ends: EosMasks, within: np.ndarray | None = None) -> np.ndarray | None:
        """The mask of the tokens that may come next, or None for all. It is a new array, or `within` itself.

        `within` is the mask of another sequence on the same row, which takes precedence.
        """
        mask = self._mask(ends, within)
        if (forced := self._forced) is not None and mask is not None and _leaves_no_choice(mask, ends):
            forced.add(self._tokens)
        return mask

    def _mask(self, ends: EosMasks, within: np.ndarray | None) -> np.ndarray | None:
        mask = within
        if self._grammar is not None:
            own = self._grammar_mask(self._grammar, ends)
            mask = own if within is None else _unless_empty(own & within, within)
        if self._budget is None or self._machine is None or self.finish_reason is not None:
            return mask
        required, discouraged = self._budget.required(self._machine), self._budget.discouraged(self._machine)
        if not required and not discouraged:
            return mask
        allowed = np.full(ends.words, -1, np.int32) if mask is None else mask
        narrowed = np.zeros_like(allowed) if required else allowed.copy()
        for token in required or discouraged:
            set_bit(narrowed, token, bool(required) and get_bit(allowed, token))
        return _unless_empty(narrowed, allowed)

    def _grammar_mask(self, grammar: GrammarState, ends: EosMasks) -> np.ndarray:
        ends.check()
        if self.finish_reason is not None:
            return ends.eos_mask.copy()
        mask = np.empty(ends.words, np.int32)
        grammar.fill(mask, ends)
        if self._overruling is not None and grammar.bound:
            self._overruling.narrow(mask)
        if self._steering is not None:
            forced = self._forced
            unsteered = mask if forced is None else mask.copy()
            self._steering.narrow(mask, ends)
            if forced is not None and not np.array_equal(mask, unsteered):
                forced.add(self._tokens)
        return mask


def _leaves_no_choice(mask: np.ndarray, ends: EosMasks) -> bool:
    """Several EOS ids count as one token."""
    text = np.bitwise_count((mask & ends.text_mask).view(np.uint32)).sum()
    return bool(text + (mask & ends.eos_mask).any() <= 1)


def _unless_empty(narrowed: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return narrowed if narrowed.any() else mask


def begin(request: Request) -> tuple[Sequence, Transcript]:
    """A request's sequence before any output, and the transcript that it will write."""
    options = request.options
    sequence = Sequence(
        options.controls,
        request.decoder_text,
        request.begins_text,
        options.settings.eos_ids,
        request.limit,
        request.minimum,
    )
    sequence.transcript = Transcript(request)
    return sequence, sequence.transcript
