"""Translate the fields of an OpenAI request into our options."""

from collections.abc import Callable, Mapping
from typing import Any

from hf_ext.checks import check_count

# These concern routing, billing, storage, transport or speed, and cannot change the output.
_HARMLESS = frozenset(
    """model user metadata store stream stream_options service_tier safety_identifier prompt_cache_key
    prompt_cache_retention prompt_cache_options prediction""".split()  # noqa: SIM905
)
# Fields that we cannot honour: the value with which each asks for nothing, and what to do in its place.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "reasoning_effort": (None, "Use thinking_budget, or chat_template_kwargs if the template reads an effort."),
    "verbosity": ("medium", "Ask for it in the prompt."),
    "modalities": (["text"], "The output is text."),
    "audio": (None, "The output is text."),
    "functions": ([], "Use tools."),
    "function_call": (None, "Use tool_choice."),
    "web_search_options": (None, "Give the model a tool that searches."),
    "moderation": (None, "Moderate the text yourself."),
    "best_of": (1, "Use n, or num_beams."),
    "echo": (False, "Leave it out."),
    "suffix": ("", "Write the model's own fill-in-the-middle prompt."),
}
# For OpenAI a null is no value at all. In our other options, None turns off what the call has set.
_NULLABLE = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "tool_choice", "parallel_tool_calls")
# The fields that OpenAI's requests and ours have in common.
_SHARED = frozenset(
    """messages prompt temperature top_p seed stop tools tool_choice parallel_tool_calls logprobs
    top_logprobs presence_penalty frequency_penalty""".split()  # noqa: SIM905
)


def _count(name: str, value: Any) -> int:
    check_count(name, value, 1)
    return value


def _seed(name: str, value: Any) -> Any:
    """OpenAI's seeds are signed, and ours are the same 64 bits without a sign."""
    return value + 2**64 if isinstance(value, int) and -(2**63) <= value < 0 else value


def _response_format(name: str, value: Any) -> Any:
    """A grammar reads OpenAI's wrappers itself. OpenAI's own client also takes a pydantic class here."""
    if not isinstance(value, Mapping):
        return value
    if value.get("type") not in ("text", "json_object", "json_schema"):
        raise ValueError(
            f'The type of {name} must be "text", "json_object" or "json_schema", got {value.get("type")!r}. '
            'A bare schema goes in "grammar".'
        )
    wrapper = value.get("json_schema", value)
    if value["type"] == "json_schema" and not (isinstance(wrapper, Mapping) and wrapper.get("schema") is not None):
        raise ValueError(f'{name} has no schema. Write {{"type": "json_schema", "json_schema": {{"schema": ...}}}}.')
    return value


def _logit_bias(name: str, value: Any) -> dict[tuple[int], float] | None:
    try:
        return {(int(token),): float(bias) for token, bias in value.items()} or None
    except (AttributeError, TypeError, ValueError):
        raise TypeError(f'{name} must map token ids to numbers, like {{"50256": -100}}.') from None


_RENAMED: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
    "max_tokens": ("max_new_tokens", _count),
    "max_completion_tokens": ("max_new_tokens", _count),
    "n": ("num_return_sequences", _count),
    "seed": ("seed", _seed),
    "response_format": ("grammar", _response_format),
    "logit_bias": ("sequence_bias", _logit_bias),
}
OPENAI_FIELDS = {*_HARMLESS, *_RENAMED}
IDLE_FIELDS = {*_HARMLESS, *_UNSUPPORTED}  # which change nothing, or else are refused


def is_openai_request(item: object) -> bool:
    """Whether a request has a field that only OpenAI has, or sets its sampling and has no field that OpenAI lacks."""
    if not isinstance(item, Mapping):
        return False
    sets_sampling = "temperature" in item or "top_p" in item
    return bool(item.keys() & (OPENAI_FIELDS - _SHARED)) or (sets_sampling and item.keys() <= _SHARED)


def format_purpose(item: object) -> str | None:
    """What a request's `response_format` says that it is for, or None if there is no such format to show."""
    if not isinstance(item, Mapping) or item.get("response_format") is None or item.get("show_schema") is False:
        return None
    format_ = item["response_format"]
    return str(format_.get("json_schema", format_).get("description") or "") if isinstance(format_, Mapping) else ""


def translate_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Rename, drop or refuse OpenAI's fields. The others pass through."""
    options: dict[str, Any] = {}
    spelled: dict[str, str] = {}
    for name, value in fields.items():
        if name in _HARMLESS or (value is None and name in (*_NULLABLE, *_RENAMED, *_UNSUPPORTED)):
            continue
        if name in _UNSUPPORTED:
            neutral, advice = _UNSUPPORTED[name]
            if value != neutral:
                raise ValueError(f"{name}={value!r:.80} is not supported. {advice}")
            continue
        ours = name
        if name in _RENAMED:
            ours, read = _RENAMED[name]
            value = read(name, value)
        if options.get(ours) is None:
            options[ours], spelled[ours] = value, name
        elif value is not None and value != options[ours]:
            raise ValueError(f"The request has both {spelled[ours]} and {name}, which disagree. Keep one.")
    return options
