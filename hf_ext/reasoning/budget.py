"""Limit how many tokens a model may think for."""

import codecs
import copy
import math
import warnings
from typing import Any, Self

import torch
from transformers import LogitsProcessor

from hf_ext.call import Call, CallFinder, check_count
from hf_ext.history import row_states
from hf_ext.kernels import LAST_RESORT
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.reasoning.machine import Machine
from hf_ext.tokens import Vocabulary, vocabulary_of


def unfinished_character(data: bytes) -> bytes:
    """The bytes at the end of `data` that begin a character without completing it."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(data[-3:])
    return decoder.getstate()[0]


def _continuations(vocabulary: Vocabulary) -> list[int]:
    return [i for i, piece in enumerate(vocabulary.pieces) if 0 < len(piece) <= 3 and all(b >> 6 == 2 for b in piece)]


def finishing_tokens(vocabulary: Vocabulary, unfinished: bytes) -> list[int]:
    """The tokens that continue an unfinished character validly, and begin no other."""

    def fits(data: bytes) -> bool:
        return unfinished_character(data) == data or data.decode(errors="ignore").encode() == data

    return [i for i in vocabulary.derived(_continuations) if fits(unfinished + vocabulary[i])]


class BudgetRow:
    """One row's count of reasoning tokens, and what the budget demands of its next token."""

    def __init__(self, vocabulary: Vocabulary, machine: Machine | None, budget: int, lead_in: bytes) -> None:
        self._vocabulary = vocabulary
        self._machine = machine
        self._left = budget
        self._lead_in = lead_in
        self._tail = b""  # enough of the output to see a character or a start marker under way
        self._closing: tuple[int, ...] = ()
        self._closed_before = False
        self._plan()

    def copy(self) -> Self:
        clone = copy.copy(self)
        clone._machine = self._machine and self._machine.copy()
        return clone

    def feed(self, token: int) -> None:
        if self._machine is None:
            return
        self._left -= self._machine.thinking
        piece = self._vocabulary[token]
        self._machine.feed(piece)
        self._tail = (self._tail + piece)[-max(3, self._machine.markers.leading.longest) :]
        on_course = self._closing[:1] == (token,) and not self._machine.answering  # a lead-in may close it early
        self._closing = self._closing[1:] if on_course else ()
        self._plan()

    def _plan(self) -> None:
        machine = self._machine
        if machine is None or self._closing or self._left > 0 or not machine.thinking or self._finishing():
            return
        # After a channel's first close the model may still call a tool. If it thinks again, it must answer.
        closing = machine.closing(into_answer=self._closed_before)
        if not self._closed_before and closing in machine.markers.end:
            closing = self._lead_in + closing
        self._closing = tuple(self._vocabulary.encode(closing, self._vocabulary.special))
        if self._vocabulary.join(self._closing) != closing:
            raise ValueError(f"This tokenizer cannot spell {closing.decode(errors='replace')!r} to end the reasoning.")
        self._closed_before = True

    def _finishing(self) -> list[int]:
        unfinished = unfinished_character(self._tail)
        return finishing_tokens(self._vocabulary, unfinished) if unfinished else []

    def required(self) -> list[int]:
        """The next token must be one of these, unless there are none."""
        if self._closing:
            return [self._closing[0]]
        return self._finishing() if self._machine and self._machine.thinking and self._left <= 0 else []

    def discouraged(self) -> list[int]:
        """The tokens that would complete a start marker in the answer, and so reopen the reasoning."""
        if self._machine is None or not self._machine.answering:
            return []
        tokens: list[int] = []
        for marker in self._machine.markers.start:
            tokens += self._vocabulary.containing(marker)
            for size in range(1, len(marker)):
                if self._tail.endswith(marker[:size]):
                    tokens += self._vocabulary.starting_with(marker[size:])
        return tokens


def enforce_budgets(rows: list[BudgetRow], scores: torch.Tensor) -> torch.Tensor:
    """Return the scores with each row's demands applied."""
    width = scores.shape[1]
    required = [(r, token) for r, row in enumerate(rows) for token in row.required()]
    discouraged = [(r, token) for r, row in enumerate(rows) for token in row.discouraged() if token < width]
    if not required and not discouraged:
        return scores
    pairs = torch.tensor(required + discouraged, device=scores.device).T
    keep, lower = tuple(pairs[:, : len(required)]), tuple(pairs[:, len(required) :])
    result = scores.clone()
    # Lowered and not banned, so that a grammar which spells the marker on purpose still can.
    result[lower] = scores[lower].clamp(max=LAST_RESORT)
    result[keep[0]] = -math.inf
    result[keep] = scores[keep].clamp(min=LAST_RESORT)
    return result


class ThinkingBudgetLogitsProcessor(LogitsProcessor):
    """Closes the reasoning after `budget` generated tokens, and keeps the model from reopening it.

    A character under way is finished first. The closing marker comes on top of the budget.

    Args:
        tokenizer: The model's tokenizer.
        budget: How many reasoning tokens to allow.
        reasoning: `"auto"`, a preset's name or a `ReasoningFormat`.
        lead_in: Text to force before the closing marker, such as `"\\nTime to answer.\\n"`.
        prompt_length: Where the output begins. Needed only outside `generate()`.
    """

    def __init__(
        self,
        tokenizer: Any,
        budget: int,
        *,
        reasoning: ReasoningArgument = "auto",
        lead_in: str = "",
        prompt_length: int | None = None,
    ) -> None:
        check_count("The thinking budget", budget)
        if not isinstance(lead_in, str):
            raise TypeError(f"lead_in must be a string, got {type(lead_in).__name__}.")
        self._vocabulary = vocabulary_of(tokenizer)
        self._reasoning = ReasoningChoice(reasoning, tokenizer)
        if not self._reasoning:
            raise ValueError(
                "A thinking budget needs a reasoning format, and none is known for this tokenizer. "
                'Pass reasoning= a preset such as "think", or a ReasoningFormat.'
            )
        self._budget, self._lead_in = budget, lead_in.encode()
        self._finder = CallFinder(type(self).__name__, prompt_length)

    def _begin(self, call: Call, prompt: int, ids: list[int]) -> BudgetRow:
        machine = self._reasoning.begin(self._vocabulary.join(ids))
        if machine is None:
            warnings.warn(
                "The thinking budget does not apply to a prompt of raw text. "
                "Use the chat template, or name the format with reasoning=.",
                stacklevel=2,
            )
        return BudgetRow(self._vocabulary, machine, self._budget, self._lead_in)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found = self._finder.find(input_ids)
        if found.foreign_draft:
            return scores
        return enforce_budgets(row_states(self, found.call, input_ids), scores)
