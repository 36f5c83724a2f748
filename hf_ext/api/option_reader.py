"""Turn the keywords that apply to one prompt into checked `Options`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.checks import check_count
from hf_ext.engine.model import logits_width
from hf_ext.engine.processors import recognise_settings
from hf_ext.grammar.grammar import as_grammar
from hf_ext.options.controls import Budget, Controls
from hf_ext.options.request import Options
from hf_ext.options.settings import Settings
from hf_ext.options.stops import StopArgument, Stops, read_stops
from hf_ext.plugins.watermark import GumbelLogitsProcessor
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.tokens import vocabulary_of
from hf_ext.tools.format import ToolFormat
from hf_ext.tools.toolbox import Toolbox, ToolChoice
from hf_ext.watermark.mark import scheme_of
from hf_ext.watermark.picker import check_markable
from hf_ext.watermark.scheme import Scheme
from hf_ext.wording import Term, Wording

_T = TypeVar("_T")


class OptionReader:
    """Serves one call. Whatever its prompts have in common is built once, and shared."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model, self._tokenizer, self._vocabulary = model, tokenizer, vocabulary_of(tokenizer)
        self._built: dict[tuple[object, ...], tuple[Any, tuple[object, ...]]] = {}

    def _once(self, build: Callable[..., _T], *values: object) -> _T:
        """Lists and dicts count as the same only if they are one object, which is kept so that its id stays its own."""
        key = (build, *((type(v), v) if isinstance(v, str | int | float | Budget) else id(v) for v in values))
        if key not in self._built:
            self._built[key] = build(*values), values
        return self._built[key][0]

    def read(
        self,
        is_openai: bool = False,
        /,
        *,
        grammar: object = None,
        watermark: object = None,
        stop: StopArgument | None = None,
        thinking_budget: int | None = None,
        thinking_lead_in: str = "",
        tools: Sequence[object] | None = None,
        tool_choice: ToolChoice = "auto",
        tool_format: str | ToolFormat = "auto",
        parallel_tool_calls: bool = True,
        reasoning: ReasoningArgument = "auto",
        close_at_limit: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
        top_logprobs: int | None = None,
        show_schema: bool | None = False,
        **generate_kwargs: Any,
    ) -> Options:
        if not isinstance(show_schema, bool | None):
            raise TypeError(f"show_schema must be True or False, got {show_schema!r:.80}.")
        if thinking_lead_in and thinking_budget is None:
            raise ValueError("thinking_lead_in= needs thinking_budget=.")
        if isinstance(grammar, list | tuple):
            raise TypeError("A request has one grammar, not a list. For one of several strings, use Grammar.choice.")
        keywords = [part for pair in generate_kwargs.items() for part in pair]
        settings, scheme = self._once(self._settings, watermark, stop is not None, is_openai, *keywords)
        controls = self._once(
            Controls,
            self._vocabulary,
            self._once(ReasoningChoice, reasoning, self._tokenizer),
            self._once(as_grammar, grammar),
            self._once(
                Toolbox.of, self._tokenizer, tools, tool_choice, tool_format, parallel_tool_calls, chat_template_kwargs
            ),
            close_at_limit,
            None if thinking_budget is None else Budget(thinking_budget, thinking_lead_in),
            self._once(_stops, settings.stop_strings if stop is None else stop),
        )
        alternatives = self._alternatives(logprobs, top_logprobs)
        template_kwargs = chat_template_kwargs or {}
        return Options(controls, settings, scheme, template_kwargs, alternatives, bool(show_schema), self._tokenizer)

    def _alternatives(self, logprobs: int | None, top_logprobs: int | None) -> int | None:
        """OpenAI's chat requests have a flag and a count, where we take either one."""
        if top_logprobs and logprobs is not True:
            raise ValueError("top_logprobs needs logprobs=True. Or give the number as logprobs.")
        if logprobs is None or logprobs is False:
            return None
        name, count = ("top_logprobs", top_logprobs or 0) if logprobs is True else ("logprobs", logprobs)
        check_count(name, count)
        if count > (width := logits_width(self._model)):
            asked = f"top_logprobs={count}" if logprobs is True else Term(f"logprobs={count}", f"--logprobs {count}")
            raise ValueError(Wording(asked, f" is more than the model's {width:,} tokens. Ask for fewer."))
        return count

    def _settings(
        self, watermark: object, has_stop: bool, is_openai: bool, *keywords: Any
    ) -> tuple[Settings, Scheme | None]:
        given = dict(zip(keywords[::2], keywords[1::2], strict=True))
        settings = Settings(self._model, self._tokenizer, given, watermark, has_stop, is_openai)
        if any(isinstance(processor, GumbelLogitsProcessor) for processor in settings.processors):
            raise TypeError("A GumbelLogitsProcessor is for model.generate(). Here, pass its mark as watermark=.")
        scheme = None if settings.watermark is None else scheme_of(settings.watermark)
        if scheme is not None:
            check_markable(scheme, settings.beams, settings.is_greedy, settings.has_foreign_assistant)
        recognise_settings(settings)  # which checks their values
        return settings, scheme


def _stops(stop: StopArgument | None) -> Stops:
    if stop is None or stop in ([], ()):
        return ()
    lists, per_prompt = read_stops(stop)
    if per_prompt:
        raise TypeError("A request has one list of stop strings, not a list of lists.")
    return lists[0]
