"""Turn a schema into a grammar's rules, and say which keywords it leaves unenforced."""

import math
from typing import Any, NamedTuple

from hf_ext.grammar import tree
from hf_ext.grammar.compiled import Compiled
from hf_ext.grammar.derivations import shortest, substituted
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.places import REPEAT_MARK, ArrayRecord, ObjectRecord, places_to_track
from hf_ext.grammar.schema.arrays import array_options
from hf_ext.grammar.schema.builder import MAX_STATES, Builder, Option, either
from hf_ext.grammar.schema.cases import TooManyCases
from hf_ext.grammar.schema.object_syntax import ObjectSyntax
from hf_ext.grammar.schema.objects import object_options
from hf_ext.grammar.schema.quoting import QuoteTerminal
from hf_ext.grammar.schema.shapes import Array, Claims, Number, Object, String, Unenforced, Values, claims_of, identity
from hf_ext.grammar.schema.subschemas import Schema
from hf_ext.grammar.style import Style, spellings
from hf_ext.grammar.tree import Name, Needed, Node, Rules, Terminal, Text


class Translation(NamedTuple):
    grammar: Compiled
    unenforced: list[Unenforced]
    quotes: tuple[QuoteTerminal, ...]


def translate(root: Schema, style: Style, unquotable: frozenset[QuoteTerminal] = frozenset()) -> Translation:
    builder = Builder(style, unquotable=unquotable)
    return finish(builder, builder.value(claims_of(root)))


def finish(builder: Builder, start: Name) -> Translation:
    """Build the rules of every value that `builder` has named, and return the grammar that begins at `start`."""
    while builder.pending:
        claims = builder.pending.pop()
        try:
            builder.building = builder.names[claims]
            builder.rules[builder.building] = _options(claims, builder)
        except TooManyCases:
            raise GrammarError(
                f"The schema at {_pointer(claims)} has too many properties or prefixItems: their grammar passes "
                f"the limit of {MAX_STATES:,} states. Split it."
            ) from None
    records = [record for own in builder.records.values() for record in own]
    has_marks = any(isinstance(record, ArrayRecord) and record.needs_tracking for record in records)
    for item, rule in builder.repeatable.items() if has_marks else ():
        builder.rules[rule].append([item, tree.literal(REPEAT_MARK)])
    rules, outlines = _bodies(builder.rules), _bodies(builder.outlines)
    # A model would be stuck in a rule that derives nothing, so every option that needs one is dropped.
    lengths = shortest(builder.rules, tree.through(rules), lambda leaf: 0)
    dead = {node for node, length in lengths.items() if length == math.inf}
    if start in dead:
        raise GrammarError(f"The schema is unsatisfiable: no finite JSON value fits {_culprit(start, dead, builder)}.")
    for record in records:
        if isinstance(record, ObjectRecord) and not record.others.isdisjoint(dead):
            record.takes_any_key = False
    resolved: dict[Node, Node] = {
        node: tree.NOTHING if node in dead else tree.EMPTY for node in lengths if isinstance(node, Needed)
    }
    resolved |= {node: tree.NOTHING for node in dead if isinstance(node, Name)}
    grammar = Compiled(
        {"start": start, **substituted(rules, resolved)},
        substituted(outlines, resolved),
        places_to_track(builder.records, start, has_marks and bool(builder.repeatable)),
    )
    return Translation(grammar, builder.unenforced, tuple(builder.quotes))


def _bodies(rules: dict[Name, list[Option]]) -> Rules:
    return {rule.name: tree.choice(map(tree.concat, options)) for rule, options in rules.items()}


def _options(claims: Claims, builder: Builder) -> list[Option]:
    options: list[Option] = []
    scalars: list[str] = []  # joined into one terminal, which costs the parser less than many
    for shapes in builder.logic.union(claims).values():
        for shape in shapes:
            builder.unenforced += shape.unenforced
            match shape:
                case Values():
                    builder.steps.spend(len(shape.texts))
                    for value in shape.values:
                        if isinstance(value, list | dict):
                            options.append([*_tokens(value, builder)])
                        else:
                            scalars += builder.style.scalar(value)
                            # A schema's 2.0 is also the integer 2.
                            scalars += [str(int(value))] if isinstance(value, float) and value.is_integer() else []
                case Number():
                    builder.steps.spend(20)
                    options += [[symbol] for symbol in builder.numbers(shape)]
                case String():
                    options += [[name]] if (name := builder.strings([shape], builder.style.strings)) else []
                case Array():
                    options += array_options(shape, builder)
                case Object():
                    options += object_options(shape, ObjectSyntax(builder))
    return [*options, [Terminal(tree.choice(map(Text, scalars)))]] if scalars else options


def _tokens(value: Any, builder: Builder) -> Option:
    marks = builder.marks
    if isinstance(value, dict):
        keys = {key: either(spellings(key, builder.style.keys)) for key in value}
        parts = [[keys[key], marks[":"], *_tokens(value[key], builder)] for key in value]
    elif isinstance(value, list):
        parts = [_tokens(item, builder) for item in value]
        if len(set(map(identity, value))) < len(value):
            parts = [[builder.repeatable_item(builder.rule([[*part]]))] for part in parts]
    else:
        return [either(builder.style.scalar(value))]
    inside = [token for part in parts for token in (marks[","], *part)][1:]
    if isinstance(value, dict):
        return [marks["{"], *inside, marks["}"]]
    ways = [[way.open, *inside, way.close if inside else way.close_empty] for way in builder.brackets]
    return ways[0] if len(ways) == 1 else [builder.rule([[*way] for way in ways])]


def _pointer(claims: Claims) -> str:
    return " and ".join(getattr(schema, "pointer", "false") for schema, _ in claims) or "#"


def _culprit(start: Name, dead: set[Node], builder: Builder) -> str:
    """Follow what is required but impossible down to the innermost subschema."""
    values = {name: claims for claims, name in builder.names.items()}
    seen: set[Name] = set()
    rule: Name | None = start
    culprit: Claims = ()
    while rule is not None and rule not in seen:
        seen.add(rule)
        culprit = values.get(rule, culprit)
        parts = (part for option in builder.rules[rule] for part in option)
        used = (each for part in parts for each in (part.rules if isinstance(part, Needed) else [part]))
        rule = next((each for each in used if isinstance(each, Name) and each in dead), None)
    return _pointer(culprit)
