"""The grammar of one tool's arguments, in a `ToolFormat`."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hf_ext.grammar import tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.builder import Builder, Option
from hf_ext.grammar.schema.object_syntax import ObjectSyntax
from hf_ext.grammar.schema.objects import object_options
from hf_ext.grammar.schema.quoting import QuoteTerminal, no_span_error, unquotable
from hf_ext.grammar.schema.shapes import Claims, Number, Object, Shape, Union, Values, both, claims_of
from hf_ext.grammar.schema.subschemas import Schema, Subschema
from hf_ext.grammar.schema.translate import Translation, finish
from hf_ext.grammar.tree import Node, Regex, Terminal, Text
from hf_ext.tools.format import PLACEHOLDER, TYPE_PATTERN, ToolFormat, argument_key, bare_string, style_of

_NOT_A_STRING = claims_of(Subschema("#", {"type": ["null", "boolean", "number", "array", "object"]}))
_LINE_BREAK = re.compile(r"([ \t]*\n[ \t]*|[ \t]{2,})")  # or indentation that a template leaks
_CHARACTERS = re.compile(r".", re.DOTALL)
_JSON_LEXEMES = re.compile(r'"[^"\s]+"|[,:] |.', re.DOTALL)


@functools.lru_cache(maxsize=4096)  # a text that every tool has is then one rule, and llguidance's symbols last longer
def spelled(text: str, as_json: bool = False) -> Node:
    """A symbol for exactly `text`.

    The lexer is greedy and never backs up, so one literal that begins like another could hide it. Single characters
    leave every choice to the parser. `as_json` cuts as a JSON grammar does, for text that competes with one.
    """
    return tree.concat(map(tree.literal, (_JSON_LEXEMES if as_json else _CHARACTERS).findall(text)))


def symbols(template: str, placeholders: Mapping[str, Node], as_json: bool = False) -> Option:
    """The symbols of a template, given one for each placeholder. Line breaks that delimit nothing are optional."""
    parts = [part for text in PLACEHOLDER.split(template) for part in _LINE_BREAK.split(text) if part]
    result = []
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        words = {before, after} <= {"$id", "$index", "$key", "$type"}
        marks_off_value = after == "$value" or (before == "$value" and not after.startswith("<"))
        optional = bool(_LINE_BREAK.fullmatch(part)) and not marks_off_value and not words
        symbol = placeholders[part] if part in placeholders else spelled(part, as_json)
        result.append(tree.repeat(symbol, 0, 1) if optional else symbol)
    return result


class _KeyValueSyntax(ObjectSyntax):
    """Arguments as elements or keywords, with no brackets around them."""

    def __init__(self, builder: Builder, format_: ToolFormat) -> None:
        super().__init__(builder)
        self._format = format_
        self.open, self.comma, self.close = [], symbols(format_.argument_separator, {}), []

    def member(self, key: str, value: Claims) -> Option:
        return self._member(tree.literal(key), key, value)

    def keys(self, shapes: Sequence[Shape]) -> Terminal | None:
        templates = (*self._format.argument, *self._format.string_argument)
        if any(template.count("$key") > 1 for template in templates):
            return None  # no grammar can repeat a free name in a closing tag
        return self.builder.strings(shapes, (argument_key(self._format),))

    def other_member(self, keys: Terminal, value: Claims) -> Option:
        return self._member(keys, "", value)

    def _member(self, key_symbol: Terminal, key: str, claims: Claims) -> Option:
        builder, format_ = self.builder, self._format
        placeholders: dict[str, Node] = {"$key": key_symbol, "$type": Terminal(Regex(TYPE_PATTERN))}
        value = builder.value(both(claims, _NOT_A_STRING) if format_.string_argument else claims)
        options: list[Option] = [symbols(text, placeholders | {"$value": value}) for text in format_.argument]
        union = builder.logic.union(claims)
        for template in format_.string_argument:
            head, ways, blank = bare_string(format_, template, key)
            # The lexer would read all that a string may hold as more of the string, and never back up. So a wrapper
            # such as CDATA, and the closer, are part of its terminal, and a number or constant has such a terminal too.
            heads = (other.partition("$value")[0] for other in format_.string_argument)
            shared = min((other for other in heads if head.startswith(other)), key=len)
            ways = tuple(replace(quotes, opener=head[len(shared) :]) for quotes in ways)
            terminals = [builder.strings(union.get("string", ()), ways)]
            if template in format_.argument and (scalars := self._scalars(union)):
                closers = tree.choice(Text(quotes.closer) for quotes in ways)
                terminals.append(Terminal(tree.concat([tree.choice(scalars), closers])))
            for terminal in filter(None, terminals):
                options.append([*symbols(f"{shared}$value", placeholders | {"$value": terminal}), *symbols(blank, {})])
        return [builder.rule(options)]

    def _scalars(self, union: Union) -> list[Node]:
        """Expressions for the numbers and constants of `union`."""
        builder = self.builder
        found: list[Node] = []
        for shape in (shape for kind in ("null", "boolean", "number") for shape in union.get(kind, ())):
            if isinstance(shape, Values):
                found += [Text(text) for value in shape.values for text in builder.style.scalar(value)]
            elif isinstance(shape, Number):
                found += [symbol.body for symbol in builder.numbers(shape) if isinstance(symbol, Terminal)]
        return found


def arguments_grammar(root: Schema, format_: ToolFormat, prefix: str, source: str | None) -> Compiled:
    """Given the `source` of its quotes, it leaves out those that no span fits."""
    whole = _translate(root, format_, prefix, frozenset())
    if source is None or not (impossible := unquotable(whole.quotes, source)):
        return whole.grammar
    try:
        return _translate(root, format_, prefix, impossible).grammar
    except GrammarError:
        raise no_span_error(impossible, source) from None


@functools.lru_cache(maxsize=512)
def _translate(root: Schema, format_: ToolFormat, prefix: str, impossible: frozenset[QuoteTerminal]) -> Translation:
    builder = Builder(style_of(format_), prefix, impossible)
    if format_.argument:
        syntax = _KeyValueSyntax(builder, format_)
        shapes = [
            shape for shape in builder.logic.union(claims_of(root)).get("object", ()) if isinstance(shape, Object)
        ]
        start = builder.building = builder.rule()
        builder.rules[start] = [option for shape in shapes for option in object_options(shape, syntax)]
    else:
        start = builder.value(claims_of(root))
    return finish(builder, start)
