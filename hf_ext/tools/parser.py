"""Parse calls in a `ToolFormat`. Anything malformed, unknown or unfinished raises `BadToolCall`."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from hf_ext.results import ToolCall
from hf_ext.tools.format import (
    INDEX_PATTERN,
    PLACEHOLDER,
    TYPE_PATTERN,
    ToolFormat,
    argument_key,
    bare_string,
    style_of,
)
from hf_ext.tools.tool import Tool
from hf_ext.tools.values import BadToolCall, add_member, read_bare_string, read_value

_MAX_COMBINATIONS = 256  # of the readings of ambiguous values, such as a bare 42 that may be a string
_COUNTED_ID = re.compile(r"(?:[\w.:-]|\$name)*\$index")  # such as Kimi's functions.get_weather:0
_TYPE_TAGS: dict[str, tuple[type, ...]] = {
    name: kinds
    for names, kinds in (
        ("string str any", (str,)),
        ("integer int", (int,)),
        ("number float", (int, float)),
        ("boolean bool", (bool,)),
        ("object dict", (dict,)),
        ("array list", (list,)),
        ("null", (type(None),)),
    )
    for name in names.split()
}

_Fields = dict[str, str]  # the text that each placeholder has matched


class Parser:
    def __init__(self, format_: ToolFormat, tools: Mapping[str, Tool]) -> None:
        self._format, self._tools, self._style = format_, tools, style_of(format_)
        named_keys = _any_of({key for tool in tools.values() for key in tool.keys})
        self._patterns = {
            "$name": _any_of(tools),
            "$id": format_.id_pattern,
            "$index": INDEX_PATTERN,
            "$type": TYPE_PATTERN,
            "$key": f"{named_keys}|{argument_key(format_).key_pattern}",
        }
        self._compiled: dict[str, re.Pattern[str]] = {}

    def call(self, text: str, first: bool) -> tuple[ToolCall, str]:
        """Parse the call that `text` begins with, after `begin` or the separator, and return the text after it."""
        separator = self._format.separator
        leads = self._format.begin if first else [] if separator is None else [separator]
        problem = BadToolCall("it names no tool that may be called")
        for lead, template in itertools.product(leads, self._format.call):
            head, has_arguments, tail = template.partition("$arguments")
            fields: _Fields = {}
            if (at := self._match(f"\n{lead}{head}", text, 0, fields)) is None:
                continue
            try:
                readings: Iterable[Any] = [{}]
                if has_arguments:
                    readings, at = self._arguments(text, at, tail, fields)
                return self._checked(template, fields, readings), text[at:]
            except (ValueError, RecursionError) as error:
                problem = BadToolCall(str(error))
        raise problem

    def is_ending(self, text: str) -> bool:
        """Whether `text`, after the last call, is `end` and some beginning of `end_of_turn`."""
        turn_ends = ["", *("".join(turn_end.split()) for turn_end in self._format.end_of_turn)]
        text = "".join(text.split())
        return any(
            text.startswith(end) and turn_end.startswith(text[len(end) :])
            for end in ("".join(end.split()) for end in self._format.end)
            for turn_end in turn_ends
        )

    def _match(self, template: str, text: str, at: int, fields: _Fields) -> int | None:
        """Step over `template`, and note its fields. A `$value` at either end only says that a value stands there."""
        if template not in self._compiled:
            self._compiled[template] = re.compile(self._regex(template))
        if (found := self._compiled[template].match(text, at)) is None:
            return None
        for group, part in found.groupdict().items():
            name = f"${group.partition('_')[0]}"
            if fields.setdefault(name, part) != part and name in ("$name", "$key"):
                return None
        return found.end()

    def _regex(self, template: str) -> str:
        """Whitespace is free, but next to a value, where it must be told from the value's own."""
        parts = [part for text in PLACEHOLDER.split(template) for part in re.split(r"(\s+)", text) if part]
        pieces = []
        for index, part in enumerate(parts):
            exact = "$value" in parts[max(0, index - 1) : index + 2]
            if part in self._patterns:
                pieces.append(f"(?P<{part[1:]}_{index}>{self._patterns[part]})")
            elif part.isspace() and exact and "".join(parts[index + 1 :]).startswith("<"):
                pieces.append(f"(?:{re.escape(part)})?")  # the closing tag shows where the value ends
            elif part != "$value":
                pieces.append(r"\s*" if part.isspace() and not exact else re.escape(part))
        return "".join(pieces)

    def _arguments(self, text: str, at: int, tail: str, fields: _Fields) -> tuple[Iterable[Any], int]:
        """Every way to read the arguments, the likeliest first, and the index after the call."""
        if not self._format.argument:
            arguments, at = read_value(text, at, self._style)
            if (end := self._match(tail, text, at, fields)) is None:
                raise BadToolCall(f"{tail.strip()!r} is missing")
            return [arguments], end
        tool = self._tools[fields["$name"]]
        readings: dict[str, list[Any]] = {}
        while (end := self._match(tail, text, at, fields)) is None:
            start = self._match(self._format.argument_separator if readings else "", text, at, {})
            if start is None or (argument := self._argument(tool, text, start)) is None:
                raise BadToolCall(f"an argument of {tool.name} is unfinished or does not fit, or {tail!r} is missing")
            key, values, at = argument
            add_member(readings, key, values)
        return (dict(zip(readings, values, strict=True)) for values in itertools.product(*readings.values())), end

    def _argument(self, tool: Tool, text: str, start: int) -> tuple[str, list[Any], int] | None:
        """A key, the values that its text can stand for, and the index after it."""
        readings = filter(None, (self._written_value(text, start), self._bare_string(text, start)))
        found = [(fields, value, end) for fields, value, end in readings if tool.permits(fields["$key"], value)]
        if not found:
            return None
        fields, _, end = found[0]
        values = [value for _, value, other_end in found if other_end == end]
        tagged = _TYPE_TAGS.get(fields.get("$type", "").partition("[")[0].strip().lower(), ())
        return fields["$key"], sorted(values, key=lambda value: type(value) not in tagged), end

    def _written_value(self, text: str, start: int) -> tuple[_Fields, Any, int] | None:
        for template in self._format.argument:
            head, _, tail = template.partition("$value")
            fields: _Fields = {}
            if (at := self._match(f"{head}$value", text, start, fields)) is not None:
                with contextlib.suppress(ValueError):
                    value, at = read_value(text, at, self._style)
                    end = self._match(f"$value{tail}", text, at, fields)
                    if end is not None and not (isinstance(value, str) and self._format.string_argument):
                        return fields, value, end
        return None

    def _bare_string(self, text: str, start: int) -> tuple[_Fields, Any, int] | None:
        # The longest goes first, because a wrapper such as CDATA could also pass for part of the string.
        for template in sorted(self._format.string_argument, key=len, reverse=True):
            fields: _Fields = {}
            if (at := self._match(template.partition("$value")[0] + "$value", text, start, fields)) is not None:
                _, ways, blank = bare_string(self._format, template, fields["$key"])
                with contextlib.suppress(BadToolCall):
                    value, at = read_bare_string(text, at, ways)
                    return fields, value, self._match(blank, text, at, {}) or at
        return None

    def _checked(self, template: str, fields: _Fields, readings: Iterable[Any]) -> ToolCall:
        tool, problems = self._tools[fields["$name"]], []
        call_id = fields.get("$id")
        if call_id is None and (counted := _COUNTED_ID.search(template)):
            call_id = PLACEHOLDER.sub(lambda placeholder: fields[placeholder[0]], counted[0])
        for arguments in itertools.islice(readings, _MAX_COMBINATIONS):
            if not (problem := tool.problem(arguments)):
                return ToolCall(tool.name, arguments, call_id)
            problems.append(problem)
        raise BadToolCall(f"the arguments of {tool.name} do not fit ({problems[0]})")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
