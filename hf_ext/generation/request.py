"""One checked request, run a batch at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hf_ext.call import check_count, check_per_prompt
from hf_ext.decoding import NotFast, fast_decode
from hf_ext.devices import input_device
from hf_ext.generation.prompts import encode_prompt, list_prompts
from hf_ext.generation.reader import Limits, Prefixes, Reader, Reading
from hf_ext.generation.settings import Settings
from hf_ext.grammar.processor import GrammarLogitsProcessor, read_grammars
from hf_ext.grammar.tools import Toolbox
from hf_ext.reasoning.budget import ThinkingBudgetLogitsProcessor
from hf_ext.reasoning.call_reader import CallReader
from hf_ext.reasoning.choice import ReasoningArgument, ReasoningChoice
from hf_ext.reasoning.detect import template_text
from hf_ext.reasoning.results import Delta
from hf_ext.stopping.criteria import StopStringCriteria
from hf_ext.stopping.stops import Stops, read_stops
from hf_ext.tokens import vocabulary_of
from hf_ext.watermark.mark import job_processor, scheme_of
from hf_ext.watermark.picker import Job, draw_seed


class Request:
    """Takes `generate()`'s arguments, and raises for a bad one before the model runs."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Any,
        *,
        grammar: Any = None,
        watermark: Any = None,
        stop: Any = None,
        thinking_budget: int | None = None,
        thinking_lead_in: str = "",
        tools: Sequence[Any] | None = None,
        tool_choice: str = "auto",
        tool_format: str = "auto",
        reasoning: ReasoningArgument = "auto",
        close_at_limit: bool = False,
        fast: bool | str = "auto",
        batch_size: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **generate_kwargs: Any,
    ) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"Expected a loaded model that can generate, got {type(model).__name__}.")
        if fast not in ("auto", True, False):
            raise ValueError(f'fast must be "auto", True or False, got {fast!r}.')
        if "custom_generate" in generate_kwargs:
            if fast is True:
                raise ValueError("fast=True and custom_generate= each name a decoding loop. Pass one of them.")
            fast = False
        self._model, self._tokenizer, self._fast = model, tokenizer, fast
        self.device = input_device(model)
        self._vocabulary = vocabulary_of(tokenizer)
        self.settings = settings = Settings(model, tokenizer, generate_kwargs, watermark, stop)
        if settings.watermark is not None:
            scheme_of(settings.watermark)
        batch_size = settings.batch_size if batch_size is None else batch_size
        check_count("batch_size", batch_size, 1)

        self._toolbox = Toolbox.of(tokenizer, tools, tool_choice, tool_format)
        if close_at_limit and grammar is None and self._toolbox is None:
            raise ValueError("close_at_limit=True needs grammar= or tools=, which say what a valid end is.")
        self._grammar_options: dict[str, Any] = {"tools": tools, "tool_choice": tool_choice, "tool_format": tool_format}
        self._grammar_options |= {"reasoning": reasoning, "close_at_limit": close_at_limit}
        descriptions = None if self._toolbox is None else self._toolbox.descriptions
        self._prompts = [
            encode_prompt(tokenizer, prompt, i, descriptions, chat_template_kwargs or {})
            for i, prompt in enumerate(list_prompts(prompts))
        ]
        self.batches = settings.batches([len(prompt.ids) for prompt in self._prompts], batch_size)
        if len(self.batches) > 1 and (settings["cache"] is not None or settings["past_key_values"] is not None):
            raise ValueError("A cache of yours serves one batch, and these prompts need several. Leave it out.")
        self.rows = len(self._prompts) * settings.copies
        self._grammars = self._for_each_prompt("grammars", *read_grammars(grammar))
        no_stops: tuple[list[Stops], bool] = [()], False
        self._stops = self._for_each_prompt(
            "lists of stop strings", *(no_stops if settings.stop in (None, [], ()) else read_stops(settings.stop))
        )

        self._reasoning_argument = reasoning
        self._reasoning = ReasoningChoice(reasoning, tokenizer)
        self._budget = None
        if thinking_budget is not None:
            self._budget = ThinkingBudgetLogitsProcessor(
                tokenizer, thinking_budget, reasoning=reasoning, lead_in=thinking_lead_in
            )
        elif thinking_lead_in:
            raise ValueError("thinking_lead_in= needs thinking_budget=.")
        for index in range(len(self._prompts)):
            self._reading(index)
        # One seed for all batches, so that watermarked output does not depend on the batch size.
        self._seed = None if settings.watermark is None else draw_seed()

    def _for_each_prompt(self, name: str, values: list[Any], per_prompt: bool) -> list[Any]:
        if per_prompt:
            check_per_prompt(name, len(values), len(self._prompts))
        return values if per_prompt else values * len(self._prompts)

    def _reading(self, index: int) -> Reading:
        prompt, grammar, toolbox = self._prompts[index], self._grammars[index], self._toolbox
        seq2seq = self._model.config.is_encoder_decoder
        text = b"" if seq2seq else self._vocabulary.join(prompt.ids)  # the plug-ins see only the decoder's input
        machine = self._reasoning.begin(text)
        calls = None
        if toolbox is not None:
            dialect = toolbox.dialect(text)
            if dialect == "harmony" and not (machine and machine.markers.channels):
                raise ValueError('Harmony tool calls are read from its channels. Pass reasoning="harmony".')
            calls = CallReader(dialect, toolbox.callable, grammar is not None) if dialect and toolbox.callable else None
        return Reading(
            vocabulary=self._vocabulary,
            machine=machine,
            stops=self._stops[index],
            grammar=grammar,
            calls=calls,
            calls_required=toolbox is not None and toolbox.required,
            template_shows_calls="tool_calls" in template_text(self._tokenizer),
            strip_space=self._vocabulary.strips_space and grammar is None and (prompt.is_chat or seq2seq),
        )

    def _plug_ins(self, batch: range, steered: list[Prefixes]) -> dict[str, Any]:
        settings, toolbox = self.settings, self._toolbox
        processors, criteria = list(settings.processors), list(settings.criteria)
        if self._budget is not None:
            processors.append(self._budget)
        grammars = [self._grammars[i] for i in batch]
        if any(grammars) or (toolbox is not None and toolbox.guess_dialect() != "harmony"):
            processor = GrammarLogitsProcessor(self._tokenizer, grammars, **self._grammar_options)
            processor._on_steer = lambda prompt, tokens: steered[prompt].add(tokens)
            processors.append(processor)
        if self._seed is not None:
            processors.append(job_processor(settings.watermark, Job(self._seed, batch.start * settings.copies)))
        stops = [[stop.decode() for stop in self._stops[i]] for i in batch]
        if any(stops):
            shared = stops[0] if stops.count(stops[0]) == len(stops) else stops
            criteria.append(StopStringCriteria(self._tokenizer, shared, reasoning=self._reasoning_argument))
        return {"logits_processor": processors, "stopping_criteria": criteria}

    def run(self, batch: range, listen: Callable[[Delta | None], None] | None = None) -> list[Reader]:
        """Generate one batch. `listen` hears of every token as it comes, and may raise to stop."""
        settings = self.settings
        width = max(len(self._prompts[i].ids) for i in batch)
        padding = [width - len(self._prompts[i].ids) for i in batch]
        ids = torch.tensor([[settings.pad_id] * n + self._prompts[i].ids for i, n in zip(batch, padding, strict=True)])
        mask = (torch.arange(width) >= torch.tensor(padding)[:, None]).long()
        if self._model.config.is_encoder_decoder:  # encoders are trained with padding on the right
            ids, mask = (torch.stack([row.roll(-n) for row, n in zip(x, padding, strict=True)]) for x in (ids, mask))
        limits = Limits(settings.new_tokens(width), settings.eos_ids, settings.pad_id if settings.criteria else None)
        steered: list[Prefixes] = [set() for _ in batch]
        readers = [
            Reader(i * settings.copies + copy, self._reading(i), limits, steered[i - batch.start])
            for i in batch
            for copy in range(settings.copies)
        ]
        kwargs = settings.kwargs | self._plug_ins(batch, steered)
        kwargs |= {"input_ids": ids.to(self.device), "attention_mask": mask.to(self.device)}
        kwargs["max_new_tokens"] = limits.max_new_tokens
        with _evaluating(self._model):
            output = self._generate(kwargs, listen and (lambda: _Relay(readers, listen)))
        for reader, tokens in zip(readers, output[:, settings.start(width) :].tolist(), strict=True):
            for token in () if listen else tokens:
                reader.feed(token)
            # Whatever else ends a call early is the caller's own criterion or clock.
            last = reader.finish("length" if settings["max_time"] else "stop")
            if listen:
                listen(last)
        return readers

    def _generate(self, kwargs: dict[str, Any], make_relay: Callable[[], "_Relay"] | None) -> torch.Tensor:
        def attempt(**loop: Any) -> torch.Tensor:
            return self._model.generate(**kwargs, **loop, **({"streamer": make_relay()} if make_relay else {}))

        # A refused attempt would already have shown the prompt to a caller's streamer.
        if self._fast is True or (self._fast and kwargs.get("streamer") is None and not self.settings.assisted):
            try:
                return attempt(custom_generate=fast_decode)
            except NotFast:
                if self._fast is True:
                    raise
        return attempt()


class _Relay:
    """A transformers streamer that feeds the readers."""

    def __init__(self, readers: list[Reader], listen: Callable[[Delta | None], None]) -> None:
        self._readers, self._listen = readers, listen
        self._past_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._past_prompt:
            for reader, row in zip(self._readers, tokens.reshape(len(self._readers), -1).tolist(), strict=True):
                for token in row:
                    self._listen(reader.feed(token))
        self._past_prompt = True

    def end(self) -> None:
        pass


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Switch dropout off for a while, and then put each module back as it was."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
