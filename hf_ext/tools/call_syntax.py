"""Tell the grammar's tracker where a format's values begin. The grammar enforces the syntax, so these can be loose."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.places import CallSyntax, Places
from hf_ext.grammar.style import BARE_KEY_PATTERN
from hf_ext.reasoning.machine import Section
from hf_ext.tools.dialect import Dialect
from hf_ext.tools.format import INDEX_PATTERN, PLACEHOLDER, TYPE_PATTERN, ToolFormat, bare_string, style_of

_TYPE = TYPE_PATTERN.rpartition("{")[0] + "+"  # its bound counts characters, and the tracker matches bytes


def call_syntax(dialect: Dialect, arguments: Mapping[str, Compiled], answer: Compiled | None) -> CallSyntax | None:
    """`arguments` has each tool's grammar, by its name. None if no key or item of the reply needs tracking."""
    format_, channels = dialect.format, dialect.channels
    heads: dict[str, tuple[Places, ...]] = {}
    for name in sorted(arguments, key=len, reverse=True):  # one name may end another
        for head in _heads(format_):
            longer = {other[len(name)] for other in arguments if other != name and other.startswith(name)}
            following = f"[^{re.escape(''.join(sorted(longer)))}]" if longer and head.endswith("$name") else "."
            pattern, places = _regex(head.replace("$name", name), format_) + following, _places(arguments[name])
            heads[pattern] = heads.get(pattern, ()) + ((places,) if places else ())
    headers = [] if channels is None else [text for text, to in channels.headers.items() if to is Section.CONTENT]
    answer_head = _either(re.escape(header.decode()) for header in headers) + "." if headers else ""
    answer_first = channels is None or dialect.start == "content"
    style = style_of(format_)
    answer_places, answer_source = (None, None) if answer is None else (_places(answer), answer.source)
    syntax = CallSyntax(
        style.strings, style.tuples, tuple(heads.items()), answer_places, answer_source, answer_head, answer_first
    )
    if not syntax.places:
        return None
    return _with_arguments(syntax, format_) if format_.argument else syntax


def _places(grammar: Compiled) -> Places | None:
    return grammar.tracked if isinstance(grammar.tracked, Places) else None


def _heads(format_: ToolFormat) -> list[str]:
    heads = [call.partition("$arguments")[0].strip() for call in format_.call if "$arguments" in call]
    leads = [lead.strip() for lead in (*format_.begin, format_.separator or "") if lead.strip()]
    return [text for head in heads for text in ([head] if head else leads)]


def _with_arguments(syntax: CallSyntax, format_: ToolFormat) -> CallSyntax:
    templates = [*format_.argument, *format_.string_argument]
    tails = _either(_regex(template.partition("$value")[2], format_) for template in format_.argument)
    leads = _either(_regex(template.partition("$key")[0], format_) for template in templates)
    separator = _regex(format_.argument_separator, format_)

    def middle(template: str) -> str:
        return template.partition("$value")[0].partition("$key")[2]

    def ending(template: str) -> str:
        ways = bare_string(format_, template, "$key")[1]
        closers = _either("$key".join(map(re.escape, quotes.closer.split("$key"))) for quotes in ways)
        return f"{closers}(){_either(map(re.escape, ways[0].followers))}"

    def before_value(template: str) -> str:
        """Whitespace next to a value is exact, since more of it would be the value's own."""
        text = middle(template)
        return _regex(text.rstrip(), format_) + re.escape(text[len(text.rstrip()) :])

    key_ends = "".join(middle(template)[:1] + middle(template).lstrip()[:1] for template in templates)
    return replace(
        syntax,
        after_value=tails,
        before_key=rf"\s*(?:{separator})?\s*{leads}",
        key=rf"[^\n{re.escape(key_ends)}]*",
        before_value=_either(map(before_value, format_.argument)),
        bare_strings=tuple((before_value(template), ending(template)) for template in format_.string_argument),
    )


def _regex(template: str, format_: ToolFormat) -> str:
    patterns = {"$id": format_.id_pattern, "$index": INDEX_PATTERN, "$type": _TYPE, "$key": BARE_KEY_PATTERN}
    parts = [part for text in PLACEHOLDER.split(template) for part in re.split(r"(\s+)", text) if part]
    return "".join(
        f"(?:{patterns[part]})" if part in patterns else r"\s*" if part.isspace() else re.escape(part) for part in parts
    )


def _either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(dict.fromkeys(options))})"
