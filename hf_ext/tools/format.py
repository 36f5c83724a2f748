"""A syntax of tool calls, as data. `grammars` and `parser` both work from it."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from hf_ext.grammar.style import BARE_KEY, JSON_QUOTES, PHRASE_KEY, PYTHON_QUOTES, Quotes, Style
from hf_ext.reasoning.template import MARKER

PLACEHOLDER = re.compile(r"(\$(?:name|arguments|id|index|key|value|type))")
INDEX_PATTERN, TYPE_PATTERN = "[0-9]{1,6}", r"[^<>\n\x22]{1,40}"
_CALL_WORD = re.compile("tool|call|func|action|invoke", re.IGNORECASE)
_PLACEHOLDERS = {
    "call": {"$name", "$arguments", "$id", "$index"},
    "begin": set(),
    "end": set(),
    "end_of_turn": set(),
    "argument": {"$key", "$value", "$type"},
    "string_argument": {"$key", "$value", "$type"},
}


@dataclass(frozen=True)
class ToolFormat:
    """How a model writes tool calls: `begin`, then calls with `separator` between them, then `end`.

    `call`, `begin`, `end`, `end_of_turn`, `argument` and `string_argument` are each a string or a list of
    alternatives. A line break in them is optional, except where it marks off a `$value`.

    Attributes:
        call: One call, with `$name`, `$arguments`, and perhaps `$id` or the counter `$index`. An alternative without
            `$arguments` is a call that has none.
        begin: Comes before the first call.
        separator: Comes between calls. With `None`, a reply has one call at most.
        end: Comes after the last call.
        end_of_turn: May follow `end`, where it is not the EOS token.
        argument: One argument, with `$key`, `$value` and perhaps the word `$type`. Without it, `$arguments` is one
            object.
        string_argument: The same for a string, which is then written as it is, with no quotes or escapes.
        argument_separator: Comes between arguments.
        notation: `"python"` allows single quotes, `True`, `False` and `None` besides JSON.
        quote: Stands on both sides of a string, which then has no escapes. Keys may go without it.
        whitespace: Inside arrays and objects, as in `Grammar.json`.
        id_pattern: The regular expression of `$id`.
        after_text: Whether a call that begins with a bare bracket or its name can follow text. Others always can.

    Example:
        >>> from hf_ext import ToolFormat, generate
        >>> own = ToolFormat('<call name="$name">$arguments</call>')
        >>> tools = [{"name": "get_time", "parameters": {"type": "object", "properties": {}}}]
        >>> chat = [{"role": "user", "content": "Use get_time."}]
        >>> [reply] = generate(model, tokenizer, chat, tools=tools, tool_choice="get_time", tool_format=own)
        >>> tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        '<call name="get_time">{}</call>'
    """

    call: Sequence[str]
    _: KW_ONLY
    begin: Sequence[str] = ""
    separator: str | None = None
    end: Sequence[str] = ""
    end_of_turn: Sequence[str] = ()
    argument: Sequence[str] = ()
    string_argument: Sequence[str] = ()
    argument_separator: str = ""
    notation: Literal["json", "python"] = "json"
    quote: str = ""
    whitespace: Literal["fixed", "flexible"] = "fixed"
    id_pattern: str = "[A-Za-z0-9_.:-]{1,64}"
    after_text: bool = False

    def __post_init__(self) -> None:
        for name, allowed in _PLACEHOLDERS.items():
            value = getattr(self, name)
            texts = tuple(value) if isinstance(value, list | tuple) else (value,)
            if not all(isinstance(text, str) for text in texts):
                raise TypeError(f"{name} must be a string or a list of strings.")
            if other := {found for text in texts for found in PLACEHOLDER.findall(text)} - allowed:
                raise ValueError(f"{name} cannot hold {min(other)}. It may hold: {sorted(allowed)}.")
            object.__setattr__(self, name, tuple(dict.fromkeys(texts or [""] * (name in ("begin", "end")))))
        if not all(isinstance(text, str) for text in (self.separator or "", self.argument_separator, self.quote)):
            raise TypeError("separator, argument_separator and quote must each be one string.")
        if self.notation not in ("json", "python") or self.whitespace not in ("fixed", "flexible"):
            raise ValueError('notation must be "json" or "python", and whitespace "fixed" or "flexible".')
        try:
            if re.fullmatch(self.id_pattern, ""):
                raise ValueError("id_pattern must not match the empty string.")
        except re.error as error:
            raise ValueError(f"id_pattern is not a regular expression: {error}.") from None
        self._check_calls()
        self._check_arguments()

    def _check_calls(self) -> None:
        if not any("$arguments" in call for call in self.call):
            raise ValueError("call needs $name and $arguments.")
        for call in self.call:
            if (
                "$name" not in call.partition("$arguments" if self.argument else "\0")[0]
                or call.count("$arguments") > 1
            ):
                raise ValueError("call needs $name and one $arguments. With argument=, $name must come first.")
            *_, last, tail = PLACEHOLDER.split(call)
            if not tail.strip() and (last != "$arguments" or self.argument):
                raise ValueError(f"Nothing shows where the call {call!r} ends. Add the text that closes it.")
            for begin in self.begin:
                if not PLACEHOLDER.split((begin + call).replace("$name", "name"))[0].strip():
                    raise ValueError(f"Nothing shows where the call {call!r} begins. Add the text that opens it.")

    def _check_arguments(self) -> None:
        if self.string_argument and not self.argument:
            raise ValueError("string_argument needs argument, which says how the other values are written.")
        for text in (*self.argument, *self.string_argument):
            if text.count("$value") != 1 or "$key" not in text.partition("$value")[0]:
                raise ValueError(f"The argument {text!r} needs $key and then one $value.")
        for text in self.string_argument:
            tail = text.partition("$value")[2]
            if not tail.strip() or "$type" in tail:
                raise ValueError(f"Nothing shows where the string in {text!r} ends. Add fixed text after $value.")


def style_of(format_: ToolFormat) -> Style:
    """How the format writes values."""
    strings: tuple[Quotes, ...] = PYTHON_QUOTES if format_.notation == "python" else (JSON_QUOTES,)
    keys = strings
    if format_.quote:
        strings = (Quotes(format_.quote, format_.quote),)
        keys = (PHRASE_KEY, *strings)
    is_json = format_.notation == "json" and not format_.quote and not format_.argument
    # Beside strings that have no quotes, a round bracket is text.
    tuples = "$name($arguments)" in format_.call[0] or (format_.notation == "python" and not format_.string_argument)
    return Style(format_.whitespace, strings, keys, python_constants=not is_json, any_order=True, tuples=tuples)


def argument_key(format_: ToolFormat) -> Quotes:
    """How the key of an argument that the schema does not name is written."""
    rests = (template.partition("$key")[2] for template in (*format_.argument, *format_.string_argument))
    return PHRASE_KEY if all(rest.startswith(tuple('<>":')) for rest in rests) else BARE_KEY


def bare_string(format_: ToolFormat, template: str, key: str) -> tuple[str, tuple[Quotes, ...], str]:
    """Split a `string_argument` into the text before the string, the ways to end it, and the whitespace after."""
    head, _, tail = template.partition("$value")
    closer, blank = tail.rstrip().replace("$key", key), tail[len(tail.rstrip()) :]
    if closer.startswith("\n") and closer.lstrip().startswith("<"):
        # Models forget the line break before a closing tag, so one after it will do.
        at_line_end = f"{closer.lstrip()}\n"
        return head, (Quotes("", closer, other_closer=at_line_end), Quotes("", at_line_end, other_closer=closer)), blank
    if len(closer.strip()) > 2:
        return head, (Quotes("", closer),), blank
    # A lone quotation mark is common inside text, so it closes the string only before what may come next.
    following = [format_.argument_separator or template, *(call.partition("$arguments")[2] for call in format_.call)]
    followers = tuple(sorted({(blank + text)[0] for text in following if text}))
    return head, (Quotes("", closer, followers=followers),), blank


class Opening(NamedTuple):
    """A first call, split where it becomes certain that the text is a call."""

    opener: str
    rest: str
    marked: bool  # whether the opener is a marker, and not just the bracket and name that ordinary text may hold
    anywhere: bool  # whether it may follow text


def opening(format_: ToolFormat, begin: str, call: str, name: str) -> Opening:
    text = (begin + call).lstrip()
    fixed = PLACEHOLDER.split(text)[0]
    named = text.replace("$name", name)
    if MARKER.search(fixed) or "<" in fixed:
        markers = list(MARKER.finditer(fixed))
        telling = [marker for marker in markers if _CALL_WORD.search(marker[0])] or markers[-1:]
        size = telling[0].end() if telling else len(fixed)
        return Opening(named[:size], named[size:], True, True)
    size = len(PLACEHOLDER.split(named)[0])
    if text.startswith("$name", len(fixed)):
        size = min(size, len(fixed) + len(name) + 1)  # one more character tells `get` from `get_all`
    return Opening(named[:size], named[size:], False, format_.after_text or fixed[:1] not in ("", "{", "[", "`"))


def openings(format_: ToolFormat, names: Sequence[str]) -> list[Opening]:
    return [opening(format_, begin, call, name) for name in names for begin in format_.begin for call in format_.call]


def fixed_texts(format_: ToolFormat) -> list[str]:
    """All the text that the format itself prescribes."""
    templates = [text for name in _PLACEHOLDERS for text in getattr(format_, name)]
    return [*templates, format_.separator or "", format_.argument_separator, format_.quote]
