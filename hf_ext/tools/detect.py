"""Find a tokenizer's format of tool calls, and check it on fresh calls before it is used."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from hf_ext.grammar import matchers
from hf_ext.reasoning.template import ANSWER, ChatTemplate, after_question
from hf_ext.results import ToolCall
from hf_ext.tools.dialect import dialect_after
from hf_ext.tools.format import ToolFormat
from hf_ext.tools.grammars import AllowedCalls, tool_grammar
from hf_ext.tools.learning import Unlearnable, candidates
from hf_ext.tools.presets import JSON_CALL, PRESETS
from hf_ext.tools.probes import Prober, describe, find_prober
from hf_ext.tools.reader import ToolCallReader
from hf_ext.tools.tool import Tool

_SIMPLE = ToolCall("plan_trip", {"city": "Oslo"})
_EMPTY = ToolCall("now", {})
_VARIED = ToolCall(
    "plan_trip",
    {
        "note": 'say "hi" it\'s C:\\new\né <b> & {x}, (y)',
        "code": "42",
        "days": -3,
        "ratio": 1.5,
        "direct": False,
        "stops": ["a b", 2, True, {"at": "c"}],
        "limits": {"most": [1, 2], "by": {"air": False, "name": "d"}},
    },
)
_FLAT = ToolCall("plan_trip", {k: v for k, v in _VARIED.arguments.items() if not isinstance(v, list | dict)})
_NULL = ToolCall("plan_trip", {"return": None})
_PYTHON_TAG = "<|python_tag|>"


class Detection(NamedTuple):
    """With neither field set, the template writes no calls."""

    format: ToolFormat | None = None
    refusal: str = ""


class _Sample(NamedTuple):
    text: str
    calls: list[ToolCall]


def detect_format(template: ChatTemplate) -> Detection:
    if (prober := find_prober(template)) is None:
        return Detection(_declared_format(template.tokenizer))
    return _checked_format(template, prober, _VARIED)


def detect_flat_format(template: ChatTemplate) -> ToolFormat | None:
    """A format for tools that take no array or object. A template that was refused may still have one."""
    prober = find_prober(template)
    return None if prober is None else _checked_format(template, prober, _FLAT).format


def _checked_format(template: ChatTemplate, prober: Prober, hardest: ToolCall) -> Detection:
    samples = list(_samples(prober, hardest))
    reason, shown = "it rejects a call with ordinary arguments", after_question(prober.rendered([_SIMPLE]) or "")
    try:
        for format_ in _formats(template, prober) if any(hardest in sample.calls for sample in samples) else ():
            if (failed := _first_failure(format_, prober, samples)) is None:
                return Detection(format_)
            reason, shown = "the format learned from it does not read this call back", failed.text
    except Unlearnable as error:
        reason = str(error)
    return Detection(
        refusal=f"The chat template's tool calls cannot be read: {reason}. It writes {shown!r}. "
        "Describe the syntax with tool_format=ToolFormat(...)."
    )


def _formats(template: ChatTemplate, prober: Prober) -> Iterator[ToolFormat]:
    """The learned formats, with what the models are known to write though their templates do not."""
    if prober.reasoning.format == "harmony":
        yield PRESETS["harmony"]
    for format_ in candidates(prober):
        if _PYTHON_TAG in template.text and format_.begin == ("",):  # Llama 3 often puts it before a call
            format_ = replace(format_, begin=("", _PYTHON_TAG))
        yield format_


def _samples(prober: Prober, hardest: ToolCall) -> Iterator[_Sample]:
    """Replies that the learner has not seen. A template need not write an empty call, a null, two calls or text."""
    for calls in ([hardest], [_SIMPLE], [_EMPTY], [_NULL], [_SIMPLE, _EMPTY]):
        reply = prober.reply(calls)
        if reply is not None and (calls != [_NULL] or "null" in reply.text or "None" in reply.text):
            yield _Sample(reply.text, calls)
    reply = prober.reply([_SIMPLE], ANSWER)
    if reply is not None and ANSWER in reply.text.partition(_SIMPLE.name)[0] and _SIMPLE.name in reply.text:
        yield _Sample(reply.text, [_SIMPLE])


def _first_failure(format_: ToolFormat, prober: Prober, samples: list[_Sample]) -> _Sample | None:
    """The first sample that the parser does not return or the grammar does not accept."""
    tools = {tool.name: tool for tool in map(Tool, describe([_VARIED, _SIMPLE, _EMPTY, _NULL]))}
    dialect = dialect_after(format_, prober.reasoning.begin(None), b"")
    samples = [sample for sample in samples if len(sample.calls) == 1 or format_.separator is not None]
    for sample in samples:
        reader = ToolCallReader(dialect, tools, at_start_only=False)
        (reader.feed if dialect.channels is None else reader.feed_message)(sample.text)
        reader.finish()
        if reader.problem or _as_json(reader.calls) != _as_json(sample.calls):
            return sample
    grammar = tool_grammar(dialect, AllowedCalls(tools, required=False, parallel=True), None)
    return next((sample for sample in samples if not matchers.accepts(grammar, sample.text)), None)


def _as_json(calls: list[ToolCall]) -> str:
    """Unlike `==`, this tells 1 from true."""
    return json.dumps([(call.name, call.arguments) for call in calls], sort_keys=True)


def _declared_format(tokenizer: Any) -> ToolFormat | None:
    """The format of the checkpoint's response template: one whose calls transformers' own parser reads back."""
    field = (getattr(tokenizer, "response_template", None) or {}).get("fields", {}).get("tool_calls")
    if field is None:
        return None
    formats = [PRESETS["hermes"], PRESETS["qwen_xml"]]
    opener, closer = field.get("open"), field.get("close")
    if isinstance(opener, str) and isinstance(closer, str):
        for body in (JSON_CALL, JSON_CALL.replace('"arguments"', '"parameters"')):
            formats.append(ToolFormat(f"{opener}\n{body}\n{closer}", separator="\n" if field.get("repeats") else None))
            formats.append(ToolFormat(body, begin=f"{opener}[", separator=", ", end=f"]{closer}"))
    for format_ in formats:
        arguments = json.dumps(_SIMPLE.arguments)
        if format_.argument:
            [(key, value)] = _SIMPLE.arguments.items()
            arguments = format_.string_argument[0].replace("$key", key).replace("$value", value)
        call = format_.call[0].replace("$name", _SIMPLE.name).replace("$arguments", arguments)
        with contextlib.suppress(ValueError, KeyError, TypeError):  # how its parser and the lines here reject a text
            [parsed] = tokenizer.parse_response(format_.begin[0] + call + format_.end[0], prefix="")["tool_calls"]
            if ToolCall(parsed["function"]["name"], parsed["function"]["arguments"]) == _SIMPLE:
                return format_
    return None
