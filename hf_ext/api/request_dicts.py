"""Read an item of `prompts` that is a dict: a prompt, and options for it alone."""

import difflib
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.configuration_utils import BaseWatermarkingConfig

from hf_ext.api.openai_fields import OPENAI_FIELDS, translate_fields
from hf_ext.prompts import Prompt

_PROMPTS = ("messages", "prompt", "input_ids")
_CONTROLS = (
    "grammar watermark stop thinking_budget thinking_lead_in tools tool_choice tool_format reasoning close_at_limit "
    "parallel_tool_calls chat_template_kwargs seed logprobs top_logprobs show_schema logits_processor "
    "stopping_criteria presence_penalty frequency_penalty adapter_names"
)
_OPTIONS = {*_CONTROLS.split(), *(name for name in vars(GenerationConfig()) if name[0] != "_")}
_WHOLE_CALL = ("batch_size", "fast", "progress", "prefix_cache", "continuous_batching_config")
_MARKS = {"watermark", "watermarking_config"}
# A request that gives one of a pair overrides the call's other.
_SYNONYMS = [{"stop", "stop_strings"}, _MARKS, {"max_new_tokens", "max_length"}]
_DEPENDENTS = {
    "thinking_budget": ["thinking_lead_in"],
    "tools": ["tool_choice", "tool_format", "parallel_tool_calls"],
    "logprobs": ["top_logprobs"],
}
_SAMPLING = {"temperature": None, "top_k": 0, "top_p": 1, "min_p": 0}  # each with the value that cuts nothing off
_UNSET = (None, "", "auto")


def split_request(item: object, model: PreTrainedModel) -> tuple[list[object], dict[str, Any]]:
    """Return an item's prompts, and its own options. Only OpenAI's `"prompt"` can hold several."""
    if not isinstance(item, Mapping):
        return [item], {}
    kinds = [name for name in _PROMPTS if item.get(name) is not None]
    if "role" in item or len(kinds) != 1:
        raise ValueError(
            'A request needs exactly one of "messages", "prompt" and "input_ids". A chat is a list of messages, '
            'each with a "role".'
        )
    options = translate_fields({name: value for name, value in item.items() if name not in _PROMPTS})
    for name in options:
        if name in _WHOLE_CALL:
            raise ValueError(f"{name} applies to the whole call. Pass it to generate().")
        if name not in _OPTIONS:
            close = difflib.get_close_matches(str(name), _OPTIONS | OPENAI_FIELDS, 1)
            raise ValueError(f"A request has no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
    prompt = item[kinds[0]]
    if kinds == ["input_ids"]:
        return [_read_ids(prompt, "input_ids", model)], options
    if kinds == ["messages"] and not isinstance(prompt, str):
        return [prompt], options
    if kinds == ["prompt"]:
        is_several = isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], int)
        prompts = prompt if is_several else [prompt]
        if all(isinstance(each, str | list | tuple) for each in prompts):
            return [each if isinstance(each, str) else _read_ids(each, "prompt", model) for each in prompts], options
    raise TypeError('"prompt" is a string of raw text or a list of them, and "messages" is a list of messages.')


def _read_ids(value: object, name: str, model: PreTrainedModel) -> Prompt:
    ids = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(ids, list | tuple) or not ids or not all(type(token) is int for token in ids):
        raise TypeError(f'"{name}" must be one flat list of integers, with at least one.')
    size = len(model.get_input_embeddings().weight)
    if not 0 <= min(ids) <= max(ids) < size:
        raise ValueError(f'"{name}" must be from 0 to {size - 1}. Check that they come from this model\'s tokenizer.')
    return Prompt(list(ids), begins_text=False)


def merge_options(call: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A request's options over the call's.

    Without `do_sample`, sampling settings turn sampling on, and temperature 0 off. The request's decide first.
    """
    own = _keeping_the_mark(call, own)
    overridden = {name for pair in _SYNONYMS if pair & own.keys() for name in pair}
    merged = {name: value for name, value in call.items() if name not in overridden} | own
    if own.get("chat_template_kwargs") and call.get("chat_template_kwargs"):
        merged["chat_template_kwargs"] = {**call["chat_template_kwargs"], **own["chat_template_kwargs"]}
    for name, dependents in _DEPENDENTS.items():
        # With a control off, the call's settings for it go too. A setting that is None goes back to its default.
        off = name in own and (own[name] is None or own[name] is False)
        for dependent in dependents:
            if own.get(dependent) is None and (off or dependent in own):
                merged.pop(dependent, None)
    if own.get("do_sample") is not None:
        return _with_own_temperature(merged, own)
    several = (merged.get("num_return_sequences") or 1) != 1 and (merged.get("num_beams") or 1) == 1
    if own.get("temperature") == 0:
        return _greedy(merged, several)
    asks_for_samples = several and "num_return_sequences" in own
    if asks_for_samples or any(own.get(name) is not None for name in (*_SAMPLING, "watermark")):
        return _with_own_temperature(merged, own) | {"do_sample": True}
    if call.get("do_sample") is not None or getattr(call.get("generation_config"), "do_sample", None) is not None:
        return merged
    if call.get("temperature") == 0:
        return _greedy(merged, several)
    if any(call.get(name) not in (None, off) for name, off in _SAMPLING.items()):
        return merged | {"do_sample": True}
    return merged


def _keeping_the_mark(call: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A request may bring a watermark of its own. But it may come from a stranger, so it cannot remove the call's."""
    own = {name: value for name, value in own.items() if name not in _MARKS or value is not None}
    for name in _MARKS & own.keys():
        if not isinstance(own[name], BaseWatermarkingConfig):  # such as false, or JSON for transformers' watermark
            raise TypeError(
                f"A request's {name!r} must be a watermark such as GumbelWatermark(key), got "
                f"{type(own[name]).__name__}. A request cannot remove the call's watermark."
            )
    return own


def _with_own_temperature(merged: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Where a request decides whether to sample, the call's temperature of 0 has no more to say."""
    overruled = merged.get("temperature") == 0 and "temperature" not in own
    return {name: value for name, value in merged.items() if name != "temperature" or not overruled}


def _greedy(options: dict[str, Any], several: bool) -> dict[str, Any]:
    if options.get("watermark") is not None:
        raise ValueError("A temperature of 0 is greedy decoding, which cannot be watermarked. Raise the temperature.")
    kept = {name: value for name, value in options.items() if name not in _SAMPLING}
    # transformers refuses copies of a greedy output, which sampling from the best token alone gives.
    return kept | ({"do_sample": True, "top_k": 1} if several else {"do_sample": False})


def waiting_options(call: dict[str, Any]) -> set[str]:
    """The call's settings that are errors without a control that it lacks, but that each request may bring."""
    needs = {"tool_choice": "tools", "thinking_lead_in": "thinking_budget", "top_logprobs": "logprobs"}
    return {name for name, control in needs.items() if call.get(control) is None and call.get(name) not in _UNSET}
