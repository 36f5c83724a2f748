"""The grammar of one tool's arguments, in a `ToolFormat`."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.lark import Option, literal
from hf_ext.grammar.schema.layout import Layout, either
from hf_ext.grammar.schema.objects import object_options
from hf_ext.grammar.schema.quoting import QuoteTerminal, no_span_error, unquotable
from hf_ext.grammar.schema.rules import Rule, Schema
from hf_ext.grammar.schema.shapes import Node, Number, Object, Shape, Union, Values, both, node_of
from hf_ext.grammar.schema.translate import finish
from hf_ext.grammar.schema.writer import Writer
from hf_ext.tools.format import PLACEHOLDER, TYPE_PATTERN, ToolFormat, argument_key, bare_string, notation_of

_NOT_A_STRING = node_of(Rule("#", {"type": ["null", "boolean", "number", "array", "object"]}))
_LINE_BREAK = re.compile(r"([ \t]*\n[ \t]*|[ \t]{2,})")  # or indentation that a template leaks
_CHARACTERS = re.compile(r".", re.DOTALL)
_JSON_LEXEMES = re.compile(r'"[^"\s]+"|[,:] |.', re.DOTALL)


def spelled(text: str, as_json: bool = False) -> str:
    """A symbol for exactly `text`.

    The lexer is greedy and never backs up, so one literal that begins like another could hide it. Single characters
    leave every choice to the parser. `as_json` cuts as a JSON grammar does, for text that competes with one.
    """
    return f"({' '.join(map(literal, (_JSON_LEXEMES if as_json else _CHARACTERS).findall(text)))})" if text else ""


def symbols(template: str, placeholders: Mapping[str, str], as_json: bool = False) -> list[str]:
    """The symbols of a template, given one for each placeholder. Line breaks that delimit nothing are optional."""
    parts = [part for text in PLACEHOLDER.split(template) for part in _LINE_BREAK.split(text) if part]
    result = []
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        words = {before, after} <= {"$id", "$index", "$key", "$type"}
        marks_off_value = after == "$value" or (before == "$value" and not after.startswith("<"))
        optional = bool(_LINE_BREAK.fullmatch(part)) and not marks_off_value and not words
        result.append(placeholders[part] if part in placeholders else spelled(part, as_json) + "?" * optional)
    return list(filter(None, result))


class _KeyValueLayout(Layout):
    """Arguments as elements or keywords, with no brackets around them."""

    def __init__(self, writer: Writer, format_: ToolFormat) -> None:
        super().__init__(writer)
        self._format = format_
        self.open, self.comma, self.close = [], [*symbols(format_.argument_separator, {})], []

    def member(self, key: str, value: Node) -> Option:
        return self._member(literal(key), key, value)

    def keys(self, shapes: Sequence[Shape]) -> str | None:
        templates = (*self._format.argument, *self._format.string_argument)
        if any(template.count("$key") > 1 for template in templates):
            return None  # no grammar can repeat a free name in a closing tag
        return self.writer.strings(shapes, (argument_key(self._format),))

    def other_member(self, keys: str, value: Node) -> Option:
        return self._member(keys, "", value)

    def _member(self, key_symbol: str, key: str, node: Node) -> Option:
        writer, format_ = self.writer, self._format
        placeholders = {"$key": key_symbol, "$type": f"/{TYPE_PATTERN}/"}
        value = writer.value(both(node, _NOT_A_STRING) if format_.string_argument else node)
        options: list[Option] = [[*symbols(text, placeholders | {"$value": value})] for text in format_.argument]
        union = writer.logic.union(node)
        for template in format_.string_argument:
            head, ways, blank = bare_string(format_, template, key)
            # The lexer would read all that a string may hold as more of the string, and never back up. So a wrapper
            # such as CDATA, and the closer, are part of its terminal, and a number or constant has such a terminal too.
            heads = (other.partition("$value")[0] for other in format_.string_argument)
            shared = min((other for other in heads if head.startswith(other)), key=len)
            ways = tuple(replace(quotes, opener=head[len(shared) :]) for quotes in ways)
            terminals = [writer.strings(union.get("string", ()), ways)]
            if template in format_.argument and (scalars := self._scalars(union)):
                closers = either([quotes.closer for quotes in ways])
                terminals.append(writer.lark.terminal(f"({' | '.join(scalars)}) {closers}"))
            for terminal in filter(None, terminals):
                options.append([*symbols(f"{shared}$value", placeholders | {"$value": terminal}), *symbols(blank, {})])
        return [writer.lark.rule(options)]

    def _scalars(self, union: Union) -> list[str]:
        """Terminals for the numbers and constants of `union`."""
        writer = self.writer
        found: list[str] = []
        for shape in (shape for kind in ("null", "boolean", "number") for shape in union.get(kind, ())):
            if isinstance(shape, Values):
                found += [literal(text) for value in shape.values for text in writer.notation.scalar(value)]
            elif isinstance(shape, Number):  # in Lark, the names in capitals are terminals
                found += filter(str.isupper, writer.numbers(shape))
        return found


class ArgumentsGrammar(NamedTuple):
    lark: str  # rules that begin at `{prefix}start`
    quotes: tuple[QuoteTerminal, ...]


def arguments_grammar(root: Schema, format_: ToolFormat, prefix: str, source: str | None) -> ArgumentsGrammar:
    """Given the `source` of its quotes, it leaves out those that no span fits. It is still to be bound."""
    whole = _translate(root, format_, prefix, frozenset())
    if source is None or not (impossible := unquotable(whole.quotes, source)):
        return whole
    try:
        return _translate(root, format_, prefix, impossible)
    except GrammarError:
        raise no_span_error(impossible, source) from None


@functools.lru_cache(maxsize=512)
def _translate(
    root: Schema, format_: ToolFormat, prefix: str, impossible: frozenset[QuoteTerminal]
) -> ArgumentsGrammar:
    writer = Writer(notation_of(format_), prefix, impossible)
    if format_.argument:
        layout = _KeyValueLayout(writer, format_)
        shapes = [shape for shape in writer.logic.union(node_of(root)).get("object", ()) if isinstance(shape, Object)]
        start = writer.writing = writer.lark.rule()
        writer.lark.rules[start] = [option for shape in shapes for option in object_options(shape, layout)]
    else:
        start = writer.value(node_of(root))
    translation = finish(writer, start)
    return ArgumentsGrammar(translation.lark, translation.quotes)
