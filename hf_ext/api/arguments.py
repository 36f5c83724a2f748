"""Read `generate()`'s arguments into requests. A bad one raises before the model runs."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from transformers import ContinuousBatchingConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.api.openai_fields import format_purpose, is_openai_request
from hf_ext.api.option_reader import OptionReader
from hf_ext.api.request_dicts import merge_options, split_request, waiting_options
from hf_ext.checks import check_count, check_per_prompt
from hf_ext.devices import input_device
from hf_ext.engine.fast_decode import fast_decode
from hf_ext.engine.model import logits_width
from hf_ext.engine.prefix_cache import PrefixCache
from hf_ext.engine.routes import EngineOptions, Fast, Router
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.grammar import schema_of
from hf_ext.grammar.schema.description import describe_fields, has_descriptions
from hf_ext.grammar.state import eos_masks_for
from hf_ext.options.request import Options, Request, Seed
from hf_ext.options.settings import Settings
from hf_ext.prompts import Prompt, PromptEncoder, list_prompts
from hf_ext.prompts.media import Media
from hf_ext.sequence.transcript import Transcript
from hf_ext.tokens.chats import tokenizer_of
from hf_ext.watermark.picker import draw_seed
from hf_ext.wording import about_prompt

_BATCH_SIZE_CPU, _BATCH_SIZE_ACCELERATOR, _BATCH_SIZE_CONTINUOUS = 16, 32, 256
_LISTED = {"grammar": "grammars", "adapter_names": "adapter names"}


class Arguments:
    """All of a call's arguments but its prompts. A request may override `options`, and none of the others."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        fast: Fast = "auto",
        batch_size: int | None = None,
        seed: int | None = None,
        prefix_cache: PrefixCache | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"Expected a loaded model that can generate, got {type(model).__name__}.")
        _check_route(fast, prefix_cache, continuous_batching_config, options.get("custom_generate"))
        if options.get("custom_generate") is fast_decode:
            fast, options["custom_generate"] = True, None
        self._model, self._encoder, self._seed = model, PromptEncoder(tokenizer), _checked_seed(seed)
        self._listed = _take_lists(options)
        self._tokenizer = tokenizer_of(tokenizer)
        self._given, self._reader = options, OptionReader(model, self._tokenizer)
        self._waiting = waiting_options(options)
        complete = {name: value for name, value in options.items() if name not in self._waiting}
        self._options = self._reader.read(**merge_options(complete, {}))
        if batch_size is None and continuous_batching_config is not None:
            batch_size = _BATCH_SIZE_CONTINUOUS
        elif batch_size is None:  # transformers drafts for one row only
            on_cpu = input_device(model).type == "cpu"
            batch_size = (
                1 if self._options.settings.assisted else _BATCH_SIZE_CPU if on_cpu else _BATCH_SIZE_ACCELERATOR
            )
        check_count("batch_size", batch_size, 1)
        self.engine_options = EngineOptions(fast, batch_size, prefix_cache, continuous_batching_config)

    def afresh(self) -> Self:
        """A copy that holds nothing of the requests read so far, for a reader that lives long."""
        clone = copy.copy(self)
        clone._reader = OptionReader(self._model, self._tokenizer)
        return clone

    def requests(self, prompts: object) -> list[Request]:
        """One request for each output, with a prompt's samples adjacent."""
        listed = list_prompts(prompts)
        for name, values in self._listed.items():
            check_per_prompt(_LISTED.get(name, "lists of stop strings"), len(values), len(listed))
        seed = functools.cache(self._call_seed)  # a greedy call leaves torch's generator alone
        requests: list[Request] = []
        for position, prompt in enumerate(listed):
            requests += self.read(prompt, position, len(requests), seed)
        shown = [request.options for request in requests if request.options.show_schema]
        if shown and not any(map(self._description, shown)):
            raise ValueError("show_schema=True needs a JSON schema or a type as grammar=.")
        controls = [request.options.controls for request in requests if request.options.controls.close_at_limit]
        if controls and "grammar" not in self._listed and not any(item.grammar or item.toolbox for item in controls):
            raise ValueError("close_at_limit=True needs grammar= or tools=, which say what a valid end is.")
        return requests

    def _call_seed(self) -> int:
        if self._seed is not None:
            return self._seed
        seeds = [draw_seed()]
        if getattr(self._model, "tp_size", 0) and torch.distributed.is_initialized():  # all ranks must sample alike
            mesh = getattr(self._model, "_device_mesh", None)
            group = None if mesh is None else mesh.get_group("tp" if mesh.ndim > 1 else None)
            source = 0 if group is None else torch.distributed.get_global_rank(group, 0)
            torch.distributed.broadcast_object_list(seeds, source, group)
        return seeds[0]

    def read(self, item: object, position: int, index: int, call_seed: Callable[[], int]) -> list[Request]:
        """The requests of one item of `prompts`, whose first output has this `index`."""
        try:
            prompts, own = split_request(item, self._model)
            own_seed = _checked_seed(own.pop("seed", None))
            own = {name: values[position] for name, values in self._listed.items()} | own
            options, is_openai = self._options, is_openai_request(item)
            if own or is_openai or self._waiting:
                options = self._reader.read(is_openai, **merge_options(self._given, own))
        except (ValueError, TypeError) as error:
            raise _at(position, error) from error
        requests: list[Request] = []
        for part, prompt in enumerate(prompts):
            first_index = index + len(requests)
            if own_seed is not None:
                seed = Seed(own_seed, 0)
            else:
                seed = Seed(call_seed() if options.settings.do_sample else 0, first_index)
            # Token ids are a prompt that their author has finished, so OpenAI's descriptions have no place in them.
            description = self._description(options, None if isinstance(prompt, Prompt) else format_purpose(item))
            samples = self._samples(prompt, options, description, position, first_index, seed)
            requests += [replace(request, part=part) for request in samples] if part else samples
        return requests

    def _samples(
        self, prompt: object, options: Options, description: str, position: int, index: int, first: Seed
    ) -> list[Request]:
        """The requests of one prompt, the first of which has this `index` and the seed `first`."""
        controls, settings = options.controls, options.settings
        tools = None if controls.toolbox is None else controls.toolbox.descriptions
        encoded = self._encoder.encode(prompt, position, tools, options.template_kwargs, description)
        limit = settings.limit(len(encoded.ids), position, controls.budget.tokens if controls.budget else 0)
        if controls.budget is not None and not controls.close_at_limit:
            controls.budget.check_room(limit)
        variety = options.watermark is not None and options.watermark.varies
        requests = [
            Request(index + sample, position, encoded, options, Seed(first.value, first.label + sample), limit, variety)
            for sample in range(settings.samples)
        ]
        try:
            _check_media(encoded.media, settings)
            Transcript(requests[0])  # checks that the tools' syntax can be read
            dialect = controls.dialect(requests[0].decoder_text)
            if controls.constraint(dialect) is not None:
                eos_masks_for(
                    controls.vocabulary, logits_width(self._model), settings.eos_ids, settings.known_eos_ids
                ).check()
            if controls.needs_source:
                options = replace(options, controls=controls.quoting(self._encoder.source_of(prompt), dialect))
                requests = [replace(request, options=options) for request in requests]
        except ValueError as error:
            raise _at(position, error) from error
        return requests

    def _description(self, options: Options, purpose: str | None = None) -> str:
        """The text to add to the prompt, if any. A response format, which has a `purpose`, is shown if it has words."""
        grammar = options.controls.grammar
        if grammar is None or (schema := schema_of(grammar)) is None:
            return ""
        if purpose:
            return f"{purpose}\n{describe_fields(schema)}"
        is_shown = options.show_schema or (purpose is not None and has_descriptions(schema.schema))
        return describe_fields(schema) if is_shown else ""

    def router(self, requests: list[Request]) -> Router:
        return Router(self._model, requests, self.engine_options)


def _at(position: int, error: Exception) -> Exception:
    kind = next(kind for kind in (GrammarError, ValueError, TypeError) if isinstance(error, kind))
    return kind(about_prompt(position, error))


def _check_media(media: Media | None, settings: Settings) -> None:
    if media is None:
        return
    if settings.user_cache is not None:
        raise ValueError("A cache of yours cannot tell one image or sound from another. Leave it out.")
    if settings.beams > 1 and media.kinds.count("audio") > 1:
        raise ValueError("transformers' beam search reorders a prompt's audio clips. Join them, or pass num_beams=1.")


def _checked_seed(seed: int | None) -> int | None:
    if seed is not None:
        check_count("seed", seed)
        if seed >= 2**64:
            raise ValueError("seed must be below 2**64.")
    return seed


def _check_route(fast: object, prefix_cache: object, batching: object, custom_generate: object) -> None:
    if fast not in ("auto", True, False):
        raise ValueError(f'fast must be "auto", True or False, got {fast!r}.')
    if not isinstance(prefix_cache, PrefixCache | None):
        raise TypeError(f"prefix_cache must be a PrefixCache, got {type(prefix_cache).__name__}.")
    if not isinstance(batching, ContinuousBatchingConfig | None):
        raise TypeError(
            f"continuous_batching_config must be a ContinuousBatchingConfig, got {type(batching).__name__}."
        )
    loops = {"fast=True": fast is True, "custom_generate=": custom_generate, "continuous_batching_config=": batching}
    if len(named := [name for name, given in loops.items() if given]) > 1:
        raise ValueError(f"{named[0]} and {named[1]} each name a decoding loop. Pass one of them.")
    if batching is not None and prefix_cache is not None:
        raise ValueError("Continuous batching has a cache of its own. Leave out prefix_cache=.")
    if batching is not None and batching.use_async_batching:
        raise ValueError(
            "Each token must be known before the next step is prepared. Leave out use_async_batching=True."
        )


def _take_lists(options: dict[str, Any]) -> dict[str, list[Any]]:
    """Remove and return the options that are given as a list with a value for each prompt."""
    if (config := options.get("generation_config")) is not None and getattr(config, "stop_strings", None):
        options.setdefault("stop_strings", config.stop_strings)
        options["generation_config"] = copy.copy(config)
        options["generation_config"].stop_strings = None
    names = [name for name in ("grammar", "adapter_names") if isinstance(options.get(name), list | tuple)]
    for name in ("stop", "stop_strings"):
        stops = options.get(name)
        if stops and isinstance(stops, list | tuple) and all(isinstance(item, list | tuple) for item in stops):
            names.append(name)
    return {name: list(options.pop(name)) for name in names}
