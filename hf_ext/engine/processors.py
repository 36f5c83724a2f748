"""Recognise every logits processor and stopping criterion of a call, so that our engine can do their work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import transformers as hf

from hf_ext.engine.model import logits_width
from hf_ext.kernels import Truncation
from hf_ext.options.sampling import Biases, Sampling
from hf_ext.options.settings import Settings
from hf_ext.plugins.budget import ThinkingBudgetLogitsProcessor
from hf_ext.plugins.driver import Driver, driver_of
from hf_ext.plugins.grammar import GrammarLogitsProcessor
from hf_ext.plugins.stops import StopStringCriteria
from hf_ext.plugins.watermark import GumbelLogitsProcessor, picker_of
from hf_ext.tokens import as_ids
from hf_ext.watermark.picker import Picker

_CUT_OFFS = {hf.TopKLogitsWarper: "top_k", hf.TopPLogitsWarper: "top_p", hf.MinPLogitsWarper: "min_p"}
_MINIMUM_LENGTHS = (hf.MinLengthLogitsProcessor, hf.MinNewTokensLengthLogitsProcessor)
_BIASES = (hf.SequenceBiasLogitsProcessor, hf.NoBadWordsLogitsProcessor, hf.SuppressTokensLogitsProcessor)
# The order in which the engine applies them. Types are matched exactly, since a subclass may do anything.
_STAGES = {
    **dict.fromkeys([*_MINIMUM_LENGTHS, *_BIASES, hf.RepetitionPenaltyLogitsProcessor], 0),
    hf.NoRepeatNGramLogitsProcessor: 0,
    ThinkingBudgetLogitsProcessor: 1,
    GrammarLogitsProcessor: 1,
    **{warper: 2 + i for i, warper in enumerate([hf.TemperatureLogitsWarper, *_CUT_OFFS])},
    Picker: 6,
    hf.LogitNormalization: 7,  # changes no pick
}

_Makers = list[tuple[str, object, Callable[[Any], hf.LogitsProcessor]]]


@dataclass
class Recognised:
    """What a call's processors and criteria amount to. With an `obstacle`, the rest is incomplete."""

    obstacle: str | None = None
    sampling: Sampling = field(default_factory=Sampling)
    drivers: list[Driver] = field(default_factory=list)  # a grammar's first
    pickers: list[Picker] = field(default_factory=list)
    eos_ids: set[int] = field(default_factory=set)
    max_length: int | None = None
    deadline: float | None = None  # by `time.time`
    has_own_warpers: bool = False  # which act before a grammar or a budget of `generate()`'s

    def start_obstacle(self, prompt_lengths: set[int]) -> str | None:
        given = {driver.finder.prompt_length for driver in self.drivers} - {None}
        return (
            "a plug-in has another prompt_length than the call" if given and len(given | prompt_lengths) > 1 else None
        )


def recognise(
    processors: list[hf.LogitsProcessor],
    criteria: list[hf.StoppingCriteria],
    do_sample: bool,
    width: int,
    eos_ids: tuple[int, ...],
) -> Recognised:
    """`width` is the number of logits."""
    found = Recognised(_obstacle(processors, width, eos_ids))
    if found.obstacle is not None:
        return found
    found.sampling = _sampling({type(processor): processor for processor in processors}, do_sample, width)
    for processor in processors:
        if type(processor) in (GrammarLogitsProcessor, ThinkingBudgetLogitsProcessor):
            found.drivers.insert(
                0 if type(processor) is GrammarLogitsProcessor else len(found.drivers), driver_of(processor)
            )
        elif type(processor) in (GumbelLogitsProcessor, Picker):
            found.pickers.append(processor if type(processor) is Picker else picker_of(processor))
    for criterion in criteria:
        kind = type(criterion)
        if kind is hf.MaxLengthCriteria:
            found.max_length = criterion.max_length
        elif kind is hf.EosTokenCriteria:
            found.eos_ids.update(as_ids(criterion.eos_token_id.flatten()))
        elif kind is hf.MaxTimeCriteria:
            found.deadline = criterion.initial_timestamp + criterion.max_time
        elif kind is StopStringCriteria:
            found.drivers.append(driver_of(criterion))
        else:
            found.obstacle = f"it has not been tested with the stopping criterion {kind.__module__}.{kind.__name__}"
    return found


def _obstacle(processors: list[hf.LogitsProcessor], width: int, eos_ids: tuple[int, ...]) -> str | None:
    reached, seen = 0, set()
    for processor in processors:
        kind = type(processor)
        if kind is GumbelLogitsProcessor:  # acts last, wherever it stands
            continue
        if kind not in _STAGES:
            return f"it has not been tested with the logits processor {kind.__name__}"
        if _STAGES[kind] < reached or kind in seen:
            return f"its {kind.__name__} is repeated or out of the usual order"
        reached = _STAGES[kind]
        seen.add(kind)
        if (
            getattr(processor, "min_tokens_to_keep", 1) != 1
            or getattr(processor, "filter_value", -math.inf) != -math.inf
            or isinstance(getattr(processor, "prompt_ignore_length", None), int)
            or (kind in _MINIMUM_LENGTHS and set(as_ids(processor.eos_token_id)) != set(eos_ids))
        ):
            return f"its {kind.__name__} has unusual settings"
    return None


def _sampling(processors: dict[type, hf.LogitsProcessor], do_sample: bool, width: int) -> Sampling:
    def setting(kind: type, name: str, default: Any) -> Any:
        return getattr(processors.get(kind), name, default)

    early: list[tuple[tuple[int, ...], float]] = []
    late: list[tuple[tuple[int, ...], float]] = []
    biases = early
    for kind, processor in processors.items():
        if kind is hf.RepetitionPenaltyLogitsProcessor:
            biases = late
        elif kind is hf.SuppressTokensLogitsProcessor:
            biases += [((token,), -math.inf) for token in as_ids(processor.suppress_tokens) if 0 <= token < width]
        elif kind in _BIASES:
            if (highest := max(map(max, processor.sequence_bias))) >= width:
                raise ValueError(f"sequence_bias or bad_words_ids has the id {highest}, but the model has {width}.")
            biases += processor.sequence_bias.items()
    least, least_new = _MINIMUM_LENGTHS
    cut_offs = {name: getattr(processors[kind], name) for kind, name in _CUT_OFFS.items() if kind in processors}
    return Sampling(
        early_biases=Biases(early),
        repetition_penalty=setting(hf.RepetitionPenaltyLogitsProcessor, "penalty", 1.0),
        penalty_starts=as_ids(setting(hf.RepetitionPenaltyLogitsProcessor, "prompt_ignore_length", None)),
        biases=Biases(late),
        no_repeat_ngram_size=setting(hf.NoRepeatNGramLogitsProcessor, "ngram_size", 0),
        min_length=max(
            setting(least, "min_length", 0),
            setting(least_new, "prompt_length_to_skip", 0) + setting(least_new, "min_new_tokens", 0),
        ),
        temperature=setting(hf.TemperatureLogitsWarper, "temperature", 1.0),
        cut_offs=Truncation(**cut_offs) if do_sample else None,
    )


def is_off(value: object, off: object) -> bool:
    return value is None or (isinstance(value, Real) and value == off)


_recognised: WeakKeyDictionary[Settings, Recognised] = WeakKeyDictionary()


def recognise_settings(settings: Settings) -> Recognised:
    """Recognise the list that `model.generate` would make of these settings, once. Making it checks their values."""
    if settings not in _recognised:
        _recognised[settings] = _read(settings)
    return _recognised[settings]


def _read(settings: Settings) -> Recognised:
    eos = list(settings.eos_ids)
    # Each setting, the value that turns it off, and its processor, in transformers' order.
    before: _Makers = [
        ("sequence_bias", None, hf.SequenceBiasLogitsProcessor),
        ("repetition_penalty", 1, lambda penalty: hf.RepetitionPenaltyLogitsProcessor(float(penalty))),
        ("no_repeat_ngram_size", 0, hf.NoRepeatNGramLogitsProcessor),
        ("bad_words_ids", None, lambda words: hf.NoBadWordsLogitsProcessor(words, eos)),
        ("min_length", 0, lambda length: hf.MinLengthLogitsProcessor(0 if settings.min_new_tokens else length, eos)),
        ("suppress_tokens", None, hf.SuppressTokensLogitsProcessor),
    ]
    after: _Makers = [
        ("temperature", 1, lambda temperature: hf.TemperatureLogitsWarper(float(temperature))),
        ("top_k", 0, hf.TopKLogitsWarper),
        ("top_p", 1, hf.TopPLogitsWarper),
        ("min_p", None, hf.MinPLogitsWarper),
        ("typical_p", 1, hf.TypicalLogitsWarper),
    ]

    def made(table: _Makers) -> list[hf.LogitsProcessor]:
        return [make(settings[name]) for name, off, make in table if not is_off(settings[name], off)]

    # As in transformers, a processor of the user's takes the place of a built-in one of the same type.
    own = {type(processor): processor for processor in settings.processors}
    built_in = [own.get(type(processor), processor) for processor in made(before)]
    processors = built_in + [processor for processor in settings.processors if processor not in built_in]
    found = recognise(
        processors + made(after if settings.do_sample else []),
        settings.criteria,
        settings.do_sample,
        logits_width(settings.model),
        settings.eos_ids,
    )
    found.has_own_warpers = any(_STAGES.get(kind, 0) > 1 for kind in own)
    found.sampling = replace(found.sampling, min_new_tokens=settings.min_new_tokens, penalties=settings.penalties)
    return found
