"""Turn rules into a Lark grammar, and say which keywords it leaves unenforced."""

from typing import Any, NamedTuple

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.schema.arrays import array_options
from hf_ext.grammar.schema.lark import Needed, Option, literal
from hf_ext.grammar.schema.layout import Layout, either
from hf_ext.grammar.schema.limits import TooManyCases
from hf_ext.grammar.schema.notation import Notation, spellings
from hf_ext.grammar.schema.objects import object_options
from hf_ext.grammar.schema.places import REPEAT_MARK, ArrayRecord, ObjectRecord, write_places
from hf_ext.grammar.schema.quoting import QuoteTerminal
from hf_ext.grammar.schema.rules import Schema
from hf_ext.grammar.schema.shapes import Array, Gap, Node, Number, Object, String, Values, identity, node_of
from hf_ext.grammar.schema.writer import MAX_STATES, Writer


class Translation(NamedTuple):
    lark: str
    gaps: list[Gap]
    quotes: tuple[QuoteTerminal, ...]


def translate(root: Schema, notation: Notation, unquotable: frozenset[QuoteTerminal] = frozenset()) -> Translation:
    writer = Writer(notation, unquotable=unquotable)
    return finish(writer, writer.value(node_of(root)))


def finish(writer: Writer, start: str) -> Translation:
    """Write the rules of every value that `writer` has named, and return the grammar that begins at `start`."""
    while writer.pending:
        node = writer.pending.pop()
        try:
            writer.writing = writer.names[node]
            writer.lark.rules[writer.writing] = _options(node, writer)
        except TooManyCases:
            raise GrammarError(
                f"The schema at {_pointer(node)} has too many properties or prefixItems: their grammar passes "
                f"the limit of {MAX_STATES:,} states. Split it."
            ) from None
    records = [record for own in writer.records.values() for record in own]
    has_marks = any(isinstance(record, ArrayRecord) and record.needs_tracking for record in records)
    for symbol, rule in writer.repeatable.items() if has_marks else ():
        writer.lark.rules[rule].append([symbol, literal(REPEAT_MARK)])
    unproductive = writer.lark.unproductive()
    if start in unproductive:
        raise GrammarError(
            f"The schema is unsatisfiable: no finite JSON value fits {_culprit(start, unproductive, writer)}."
        )
    for record in records:
        if isinstance(record, ObjectRecord) and not record.others.isdisjoint(unproductive):
            record.takes_any_key = False
    places = write_places(writer.records, start, writer.lark.prefix, has_marks and bool(writer.repeatable))
    return Translation("\n".join([writer.lark.text(start, unproductive), *places]), writer.gaps, tuple(writer.quotes))


def _options(node: Node, writer: Writer) -> list[Option]:
    options: list[Option] = []
    scalars: list[str] = []  # joined into one terminal, which costs the parser less than many
    for shapes in writer.logic.union(node).values():
        for shape in shapes:
            writer.gaps += shape.gaps
            match shape:
                case Values():
                    writer.steps.spend(len(shape.texts))
                    for value in shape.values:
                        if isinstance(value, list | dict):
                            options.append([*_tokens(value, writer)])
                        else:
                            scalars += map(literal, writer.notation.scalar(value))
                            # A schema's 2.0 is also the integer 2.
                            scalars += [f'"{int(value)}"'] if isinstance(value, float) and value.is_integer() else []
                case Number():
                    writer.steps.spend(20)
                    options += [[symbol] for symbol in writer.numbers(shape)]
                case String():
                    options += [[name]] if (name := writer.strings([shape], writer.notation.strings)) else []
                case Array():
                    options += array_options(shape, writer)
                case Object():
                    options += object_options(shape, Layout(writer))
    return [*options, [writer.lark.terminal(" | ".join(scalars))]] if scalars else options


def _tokens(value: Any, writer: Writer) -> list[str]:
    marks = writer.marks
    if isinstance(value, dict):
        keys = {key: either(spellings(key, writer.notation.keys)) for key in value}
        parts = [[keys[key], marks[":"], *_tokens(value[key], writer)] for key in value]
    elif isinstance(value, list):
        parts = [_tokens(item, writer) for item in value]
        if len(set(map(identity, value))) < len(value):
            parts = [[writer.repeatable_item(writer.lark.rule([[*part]]))] for part in parts]
    else:
        return [either(writer.notation.scalar(value))]
    inside = [token for part in parts for token in (marks[","], *part)][1:]
    if isinstance(value, dict):
        return [marks["{"], *inside, marks["}"]]
    ways = [[way.open, *inside, way.close if inside else way.close_empty] for way in writer.brackets]
    return ways[0] if len(ways) == 1 else [writer.lark.rule([[*way] for way in ways])]


def _pointer(node: Node) -> str:
    return " and ".join(getattr(schema, "pointer", "false") for schema, _ in node) or "#"


def _culprit(start: str, unproductive: set[str], writer: Writer) -> str:
    """Follow what is required but impossible down to the innermost subschema."""
    nodes = {name: node for node, name in writer.names.items()}
    seen, name, culprit = set(), start, nodes.get(start, ())
    while name and name not in seen:
        seen.add(name)
        culprit = nodes.get(name, culprit)
        parts = (part for option in writer.lark.rules[name] for part in option)
        symbols = (symbol for part in parts for symbol in (part.symbols if isinstance(part, Needed) else [part]))
        needs = [symbol for symbol in symbols if symbol in unproductive]
        name = str(needs[0]) if needs else ""
    return _pointer(culprit)
