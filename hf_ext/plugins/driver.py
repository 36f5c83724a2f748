"""What the grammar, budget and stop plug-ins share: a sequence for each row of the running call."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_ext.checks import check_per_prompt
from hf_ext.frame import Call, CallFinder
from hf_ext.grammar.state import EosMasks, eos_masks_for
from hf_ext.options.controls import Controls
from hf_ext.plugins.history import GrowingRows, History
from hf_ext.plugins.paged import RefusesPaging
from hf_ext.reasoning.template import ChatTemplate, after_question
from hf_ext.sequence.masks import Mask, Masker
from hf_ext.sequence.sequence import Sequence
from hf_ext.tokens import as_ids


class _StepMasks(NamedTuple):
    input_ids: torch.Tensor
    sequences: list[Sequence]
    masks: list[Mask]


class Driver:
    """`listed` names what the user gave one of for each prompt. Without it, all prompts have the first controls."""

    def __init__(
        self, finder: CallFinder, tokenizer: PreTrainedTokenizerBase, controls: list[Controls], listed: str | None
    ) -> None:
        self.finder, self._controls, self._listed = finder, controls, listed
        self.vocabulary = controls[0].vocabulary
        self.has_grammar = any(item.grammar or item.toolbox for item in controls)
        self._eos_ids, self._pad_id = as_ids(tokenizer.eos_token_id), tokenizer.pad_token_id
        # Only a grammar's first space makes it matter whether a prompt asks for a reply.
        header = after_question(ChatTemplate(tokenizer).prompt() or "") if self.has_grammar else ""
        self._reply_headers = (header.encode(),) if header.strip() else ()

    def check(self, prompts: int) -> None:
        if self._listed is not None:
            check_per_prompt(self._listed, len(self._controls), prompts)

    def begin(self, prompt: int, ids: list[int], eos_ids: Collection[int], limit: int | None, minimum: int) -> Sequence:
        """Only a grammar needs to know how the output ends."""
        controls, text = self._controls[prompt if self._listed else 0], self.vocabulary.join(ids)
        begins_text = self.vocabulary.special.issuperset(ids) or text.endswith(self._reply_headers)
        if controls.budget is not None and limit is not None:
            controls.budget.check_room(limit)
        eos_ids, limit = eos_ids if self.has_grammar else (), limit if controls.close_at_limit else None
        sequence = Sequence(controls, text, begins_text, eos_ids, limit, minimum)
        sequence.warns = True
        return sequence

    def sequences(self, call: Call, input_ids: torch.Tensor) -> list[Sequence]:
        rows = input_ids.shape[0]
        start, copies = self.finder.start(call), call.copies(rows)
        self.check(rows // copies)

        def begin(prompt: int, ids: list[int]) -> Sequence:
            eos_ids = self._eos_ids if call.own_loop else call.eos_ids
            return self.begin(
                prompt, ids, eos_ids, call.max_length and call.max_length - start, call.min_length - start
            )

        def follow() -> History | GrowingRows:
            if call.appends_only:
                return GrowingRows(
                    [begin(r // copies, ids) for r, ids in enumerate(input_ids[:, :start].tolist())], start
                )
            # A user's own loop may come back with another prompt, so there the prompt is part of the key.
            return History(begin, start, 0 if call.own_loop else start)

        return call.state(self, follow).sequences(input_ids, copies)

    def eos_masks(self, call: Call, width: int) -> EosMasks:
        eos_ids = self._eos_ids if call.own_loop else call.eos_ids
        return eos_masks_for(self.vocabulary, width, eos_ids, self._eos_ids + call.model_eos_ids)

    def constrain(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Do a logits processor's work."""
        found = self.finder.find(input_ids)
        if found.foreign_draft:
            return scores
        call = found.call
        width = scores.shape[1]
        ends, masker = call.state((self, width), lambda: (self.eos_masks(call, width), self._masker(call)))
        grammar = None if self.has_grammar else _grammar_among(found.processors)
        if grammar is None:
            _, sequences, masks = self._step(call, input_ids, ends)
            return masker.apply(scores, sequences, masks, ends)
        # A budget keeps within the call's grammar, even one that comes later in the list, so their order is free.
        sequences = self.sequences(call, input_ids)
        pairs = zip(sequences, grammar._step(call, input_ids, ends).masks, strict=True)
        return masker.apply(scores, sequences, [_budget_mask(item, ends, within) for item, within in pairs], ends)

    def _masker(self, call: Call) -> Masker:
        pad_id, strict = self._pad_id if call.own_loop else call.pad_id, call.num_beams == 1 and not call.assisted
        return Masker(pad_id, strict)

    def _step(self, call: Call, input_ids: torch.Tensor, ends: EosMasks) -> _StepMasks:
        """A step is kept until the next, since a budget asks for it too."""
        latest: list[_StepMasks] = call.state((self, _StepMasks), list)
        if call.own_loop or not latest or latest[0].input_ids is not input_ids:
            sequences = self.sequences(call, input_ids)
            latest[:] = [_StepMasks(input_ids, sequences, [sequence.fill(ends) for sequence in sequences])]
        return latest[0]


def _grammar_among(processors: list[LogitsProcessor]) -> Driver | None:
    drivers = (driver_of(plugin) for plugin in processors if isinstance(plugin, Plugin))
    return next((driver for driver in drivers if driver.has_grammar), None)


def _budget_mask(budget: Sequence, ends: EosMasks, within: Mask) -> Mask:
    """The budget's mask. What only the grammar forbids is left for the grammar, in its own place in the list."""
    mask = budget.fill(ends, within)
    if mask is None or within is None:
        return mask
    return None if mask is within else mask if budget.forcing else mask | ~within


class Plugin(RefusesPaging):
    """A plug-in that drives sequences. Its driver is private, as the plug-ins are public."""

    _driver: Driver


def driver_of(plugin: Plugin) -> Driver:
    return plugin._driver
