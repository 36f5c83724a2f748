"""Decide whether a call may take the shortcuts, by recognising every processor and criterion in it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as hf
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from hf_ext.call import Call
from hf_ext.grammar.processor import GrammarLogitsProcessor
from hf_ext.kernels import Truncation
from hf_ext.reasoning.budget import ThinkingBudgetLogitsProcessor
from hf_ext.stopping.criteria import StopStringCriteria
from hf_ext.watermark.mark import GumbelLogitsProcessor
from hf_ext.watermark.picker import Picker


class NotFast(ValueError):
    """The call needs transformers' own loop. It is raised before any token is streamed."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"fast_decode cannot run this call: {reason}. Use transformers' loop: leave out custom_generate=, "
            'or pass fast="auto" to hf_ext.generate().'
        )


# These look at one row at a time and keep no state, so any rows can be shown to them in any order.
_MINIMUM_LENGTHS = (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)
_PENALTY = hf.RepetitionPenaltyLogitsProcessor
_ROW_WISE = (
    *_MINIMUM_LENGTHS,
    _PENALTY,
    hf.NoBadWordsLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.SequenceBiasLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
)
_WARPERS = {
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
# The order in which the loop applies them. Types are matched exactly, since a subclass may do anything.
_STAGES = {
    **dict.fromkeys(_ROW_WISE, 0),
    ThinkingBudgetLogitsProcessor: 1,
    GrammarLogitsProcessor: 1,
    **{warper: 2 + i for i, warper in enumerate(_WARPERS)},
    Picker: 6,
    hf.LogitNormalization: 7,  # changes no pick
}


@dataclass
class Plan:
    """A call's processors and criteria, sorted by what the loop does with them."""

    do_sample: bool
    max_length: int
    truncation: Truncation = field(default_factory=Truncation)
    row_wise: list[Any] = field(default_factory=list)
    budget: ThinkingBudgetLogitsProcessor | None = None
    grammar: GrammarLogitsProcessor | None = None
    pickers: list[Picker] = field(default_factory=list)
    eos_ids: set[int] = field(default_factory=set)
    stops: list[StopStringCriteria] = field(default_factory=list)
    clocks: list[Any] = field(default_factory=list)

    def may_ban(self, token: int) -> bool:
        """Whether one of the row-wise processors could ban this token."""
        return any(
            token in self.eos_ids if isinstance(processor, _MINIMUM_LENGTHS) else not isinstance(processor, _PENALTY)
            for processor in self.row_wise
        )


def make_plan(model: Any, call: Call, processors: list[Any], criteria: list[Any], config: Any) -> Plan:
    sharded = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)
    shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    for applies, reason in (
        (call.num_beams > 1, "it uses beam search"),
        (call.assisted, "it uses assisted or prompt-lookup decoding"),
        (sharded and shared if call.synced_gpus is None else call.synced_gpus, "its processes must step together"),
        (config.return_dict_in_generate, "it asks for return_dict_in_generate"),
        (config.prefill_chunk_size, "it reads the prompt in chunks"),
    ):
        if applies:
            raise NotFast(reason)
    plan = Plan(bool(config.do_sample), config.max_length)
    _read_processors(plan, processors)
    _read_criteria(plan, criteria)
    for plugin in (plan.budget, plan.grammar, *plan.stops):
        if plugin is not None and plugin._finder.start(call) != call.prompt_length:
            raise NotFast(f"its {type(plugin).__name__} has another prompt_length than the call")
    return plan


def _read_processors(plan: Plan, processors: list[Any]) -> None:
    reached, seen, settings = 0, set(), {}
    for processor in processors:
        kind = type(processor)
        if kind is GumbelLogitsProcessor:  # acts last, wherever it stands
            plan.pickers.append(processor._picker)
            continue
        if kind not in _STAGES:
            raise NotFast(f"it has not been tested with the logits processor {kind.__name__}")
        if _STAGES[kind] < reached or kind in seen:
            raise NotFast(f"its {kind.__name__} is repeated or out of the usual order")
        reached = _STAGES[kind]
        seen.add(kind)
        if (
            getattr(processor, "min_tokens_to_keep", 1) != 1
            or getattr(processor, "filter_value", -math.inf) != -math.inf
            or isinstance(getattr(processor, "prompt_ignore_length", None), int)
        ):
            raise NotFast(f"its {kind.__name__} has unusual settings")
        if kind in _WARPERS:
            settings[_WARPERS[kind]] = getattr(processor, _WARPERS[kind])
        elif kind in _ROW_WISE:
            plan.row_wise.append(processor)
        elif kind is ThinkingBudgetLogitsProcessor:
            plan.budget = processor
        elif kind is GrammarLogitsProcessor:
            plan.grammar = processor
        elif kind is Picker:
            plan.pickers.append(processor)
    plan.truncation = Truncation(**settings)


def _read_criteria(plan: Plan, criteria: list[Any]) -> None:
    for criterion in criteria:
        kind = type(criterion)
        if kind is hf.MaxLengthCriteria:
            plan.max_length = criterion.max_length
        elif kind is hf.EosTokenCriteria:
            plan.eos_ids.update(criterion.eos_token_id.flatten().tolist())
        elif kind is hf.MaxTimeCriteria:
            plan.clocks.append(criterion)
        elif kind is StopStringCriteria:
            plan.stops.append(criterion)
        else:
            raise NotFast(f"it has not been tested with the stopping criterion {kind.__module__}.{kind.__name__}")
    if not plan.eos_ids:
        raise NotFast("it has no EOS token to pad finished rows with")
