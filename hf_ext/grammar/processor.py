"""The logits processor that enforces grammars and tool calls."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from hf_ext.call import Call, CallFinder, check_per_prompt
from hf_ext.grammar.closing import steered
from hf_ext.grammar.grammar import Grammar, as_grammar
from hf_ext.grammar.masks import Masks
from hf_ext.grammar.row import Constraint, Ending, FreeRow, GrammarRow, Row
from hf_ext.grammar.tool_calls import tool_grammar
from hf_ext.grammar.tools import Toolbox
from hf_ext.history import row_states
from hf_ext.kernels import apply_mask
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.tokens import as_ids, vocabulary_of


def read_grammars(grammar: Any) -> tuple[list[Grammar | None], bool]:
    """Return the grammars of a `grammar=` argument, and whether there is one for each prompt."""
    per_prompt = isinstance(grammar, list | tuple)
    return [as_grammar(item) for item in (grammar if per_prompt else [grammar])], per_prompt


class GrammarLogitsProcessor(LogitsProcessor):
    """Lets the model write only what a grammar allows, and then only EOS.

    It works in every decoding mode, and can be reused and shared between threads.

    Args:
        tokenizer: The model's tokenizer.
        grammar: A `Grammar`, a JSON schema or a type; or a list with one of those, or `None`, for each prompt.
        tools: Python functions or JSON schemas, as for `apply_chat_template`. Calls to them are enforced.
        tool_choice: `"auto"`, `"required"`, `"none"` or a tool's name.
        tool_format: The syntax of calls. `"auto"` reads it from the chat template and the prompt.
        close_at_limit: As `max_new_tokens` nears, steer the output so that it ends valid.
        reasoning: `"auto"`, a preset's name, a `ReasoningFormat` or `None`. The grammar binds only the answer.
        prompt_length: Where the output begins. Needed only outside `generate()`.
    """

    def __init__(
        self,
        tokenizer: Any,
        grammar: Any = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: str = "auto",
        tool_format: str = "auto",
        close_at_limit: bool = False,
        reasoning: ReasoningArgument = "auto",
        prompt_length: int | None = None,
    ) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self._grammars, self._per_prompt = read_grammars(grammar)
        self._toolbox = Toolbox.of(tokenizer, tools, tool_choice, tool_format)
        if grammar is None and self._toolbox is None:
            raise ValueError("GrammarLogitsProcessor needs a grammar or tools. For any JSON, pass Grammar.json().")
        self._reasoning = ReasoningChoice(reasoning, tokenizer)
        self._finder = CallFinder(type(self).__name__, prompt_length)
        self._close_at_limit = close_at_limit
        # Hears of each steered output, as its prompt's index and its tokens before the steering began.
        self._on_steer: Callable[[int, tuple[int, ...]], None] = lambda prompt, tokens: None
        self._eos_ids, self._pad_id = as_ids(tokenizer.eos_token_id), tokenizer.pad_token_id
        self._constraints: dict[tuple[Grammar | None, str | None], Constraint] = {}

        # Compile now, so that a bad grammar fails here. Only a prompt can still change the tools' syntax.
        dialect = self._toolbox.guess_dialect() if self._toolbox else None
        if dialect == "harmony" and grammar is None:
            warnings.warn(
                "Harmony tool calls are not enforced. hf_ext.generate() checks them afterwards.", stacklevel=2
            )
        for item in self._grammars:
            self._constraint(item, dialect)

    def _constraint(self, grammar: Grammar | None, dialect: str | None) -> Constraint | None:
        if (grammar, dialect) not in self._constraints:
            if self._toolbox is not None and dialect is not None and dialect != "harmony":
                source = tool_grammar(self._toolbox, dialect, grammar)
            elif grammar is not None:
                source = grammar._source
            else:
                return None
            self._constraints[grammar, dialect] = Constraint(self._vocabulary, source)
        return self._constraints[grammar, dialect]

    def _masks(self, call: Call, width: int) -> Masks:
        def create() -> Masks:
            eos = self._eos_ids if call.own_loop else call.eos_ids
            ending = Ending(self._vocabulary, width, eos, self._eos_ids + call.model_eos_ids)
            strict = call.num_beams == 1 and not call.assisted
            return Masks(ending, self._pad_id if call.own_loop else call.pad_id, strict)

        return call.state((self, width), create)

    def _begin(self, call: Call, prompt: int, ids: list[int]) -> Row:
        text = self._vocabulary.join(ids)
        dialect = self._toolbox.dialect(text) if self._toolbox else None
        constraint = self._constraint(self._grammars[prompt if self._per_prompt else 0], dialect)
        if constraint is None:
            return FreeRow()
        ends = frozenset(self._eos_ids if call.own_loop else call.eos_ids)
        row = GrammarRow(constraint, self._reasoning.begin(text), ends, may_call=dialect == "harmony")
        if not self._close_at_limit:
            return row
        if call.max_length is None:
            raise ValueError("close_at_limit=True needs the length limit of model.generate(). Leave it out here.")
        return steered(row, call.max_length - len(ids), functools.partial(self._on_steer, prompt))

    def _check(self, prompts: int) -> None:
        if self._per_prompt:
            check_per_prompt("grammars", len(self._grammars), prompts)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found = self._finder.find(input_ids)
        if found.foreign_draft:
            return scores
        call = found.call
        self._check(len(input_ids) // call.copies(len(input_ids)))
        masks = self._masks(call, scores.shape[1])
        rows = row_states(self, call, input_ids)
        mask = np.empty((len(rows), masks.ending.words), np.int32)
        for r, row in enumerate(rows):
            masks.fill(row, mask[r])
        scores = masks.share_eos(scores, rows, mask)
        words = torch.from_numpy(mask)
        scores, starved = apply_mask(scores, words if scores.is_cpu else words.to(scores.device, non_blocking=True))
        masks.report(starved, rows)
        return scores
