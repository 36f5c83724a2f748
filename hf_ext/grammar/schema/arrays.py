"""Grammar rules for the arrays of a shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

from hf_ext.grammar.schema.counting import Counter, Tally, takes_any_string
from hf_ext.grammar.schema.lark import Option, repeated
from hf_ext.grammar.schema.layout import either
from hf_ext.grammar.schema.limits import MAX_CASES, TooManyCases, limit_cases
from hf_ext.grammar.schema.places import ArrayRecord
from hf_ext.grammar.schema.shapes import NOTHING, Array, Gap, Node, Number, String, Values, both, node_of
from hf_ext.grammar.schema.writer import Brackets, Writer

_MAX_LISTED = 64  # llguidance gives a rule 64 bits of state
_PLENTY = 256  # so many values are taken never to run out

_State = tuple[int, tuple[int, ...]]  # items so far, and how many of them fit each `contains`


def array_options(shape: Array, writer: Writer) -> list[Option]:
    unique = bool(shape.unique) and shape.most > 1
    if unique and (options := _listed(shape, writer)) is not None:
        return options
    if unique and not shape.unique[0][0]:
        unique, reason = False, "no grammar can demand that an item repeats"
        writer.gaps += [Gap(where, reason) for _, where in shape.unique]
    if unique and (enough := _has_enough_values(shape, writer)) is not True:
        if enough is False:
            return []
        unique, reason = False, "earlier items might use up the values that minItems or contains needs later"
        writer.gaps += [Gap(where, reason) for _, where in shape.unique]
    if not shape.unique and _lists_quotes(shape, writer):
        return _ordinary(shape, writer, unique=True, by_mentions=True)
    try:
        return _ordinary(shape, writer, unique)
    except TooManyCases as error:
        writer.gaps += [Gap(count.where, error.reason) for count in shape.counts]
        return _ordinary(dataclasses.replace(shape, counts=()), writer, unique)


def _lists_quotes(shape: Array, writer: Writer) -> bool:
    """Whether its items are all quotes, and the source has enough different ones for the shortest such array."""
    if shape.prefix or shape.counts or shape.most < 2:
        return False
    parts = [part for shapes in writer.logic.union(shape.rest).values() for part in shapes]
    all_quotes = bool(parts) and all(isinstance(part, String | Number) and part.quote for part in parts)
    return all_quotes and _has_enough_values(shape, writer) is True


def _has_enough_values(shape: Array, writer: Writer) -> bool | None:
    """Whether distinct items, however they are chosen, can always be completed. False if there is no such array."""

    def tally(node: Node, enough: int) -> Tally:
        return Counter(writer.logic, enough, writer.has_spans).values(node) if enough > 1 else Tally(enough)

    if not shape.prefix and (found := tally(shape.rest, shape.least)).least < shape.least:
        return False if found.exact else None
    earlier: list[set[str]] = []  # the types of each item so far
    for index in range(shape.least if shape.prefix else 0):
        types = set(writer.logic.union(shape.item(index)))
        rivals = sum(not types.isdisjoint(other) for other in earlier) if index < len(shape.prefix) else shape.least - 1
        if tally(shape.item(index), rivals + 1).least <= rivals:
            return None
        if index == len(shape.prefix):
            break
        earlier.append(types)
    if not shape.counts:
        return True
    if 4 ** len(shape.counts) > MAX_CASES:
        return None
    # An item that fits a lone `contains` counts towards it, so it uses up nothing that is still needed.
    lone = len(shape.counts) == 1 and not shape.prefix and not shape.counts[0].start
    room = int(min(shape.most, _PLENTY)) if not lone else 0
    demands = []
    for slot, hits in itertools.product(
        {*shape.prefix, shape.rest}, itertools.product((0, 1), repeat=len(shape.counts))
    ):
        node, needed = slot, 0
        for hit, count in zip(hits, shape.counts, strict=True):
            if hit or count.most < math.inf:
                node = both(node, node_of(count.schema, count.fits == bool(hit)))
                needed = max(needed, count.least if hit else shape.least - count.least)
        if needed > 0 and writer.logic.union(node):
            demands.append((node, max(needed, room)))
    return True if all(tally(node, enough).least >= enough for node, enough in demands) else None


def _listed(shape: Array, writer: Writer) -> list[Option] | None:
    """Arrays without repeats, if their items come from a short list: one bit remembers each."""
    union = writer.logic.union(shape.rest)
    parts = [part for shapes in union.values() for part in shapes]
    listed = [part for part in parts if isinstance(part, Values) and not part.gaps]
    values = Values.of(value for part in listed for value in part.values).values
    simple = shape.unique[0][0] and not (shape.prefix or shape.counts or "array" in union or "object" in union)
    if not simple or len(listed) < len(parts) or len(values) > _MAX_LISTED:
        return None
    texts = [either(writer.notation.scalar(value)) for value in values]
    if shape.least > len(texts):
        return []
    comma, room = writer.marks[","], f"bit_count_lt(_, {min(shape.most, len(texts))})"
    more = [f"{comma} {t} \0::set_bit({i}) %if and(bit_clear({i}), {room})" for i, t in enumerate(texts)]
    options: list[Option] = []
    for brackets in writer.brackets:
        options += [[brackets.open, brackets.close_empty]] if shape.least == 0 else []
        if texts:
            later = [f"{brackets.close} %if bit_count_ge(_, {shape.least})", *more]
            rule = writer.lark.finished_rule("\n  | ".join(later), parametric=True)
            options += [[brackets.open, text, f"{rule}::{1 << bit:#x}"] for bit, text in enumerate(texts)]
    return options


def _ordinary(shape: Array, writer: Writer, unique: bool, by_mentions: bool = False) -> list[Option]:
    """With `unique`, the tracker keeps the items distinct, or `by_mentions`, no more frequent than in the source."""
    comma, counts = writer.marks[","], shape.counts
    limit_cases(4 ** len(counts))
    # Past this index, one position is like the next.
    uniform = max(1, len(shape.prefix), *(count.start for count in counts))
    last = shape.most if shape.most < math.inf else max(uniform, shape.least)

    record = ArrayRecord(needs_tracking=unique, by_mentions=by_mentions)
    if unique and not (shape.prefix or counts):
        union = writer.logic.union(shape.rest)
        record.takes_any_string = union.keys() == {"string"} and any(map(takes_any_string, union["string"]))

    def item(node: Node) -> str:
        record.children.add(rule := writer.value(node))
        return rule if unique else writer.repeatable_item(rule)

    def moves(brackets: Brackets, state: _State, name: Callable[[_State], str]) -> list[Option]:
        index, tallies = state
        close = brackets.close if index else brackets.close_empty
        enough = all(tally >= count.least for tally, count in zip(tallies, counts, strict=True))
        if index >= uniform and enough and all(count.most == math.inf for count in counts):
            return [[*repeated((comma, item(shape.rest)), shape.least - index, shape.most - index), close]]
        options: list[Option] = [[close]] if enough and index >= shape.least else []
        for hits in itertools.product((0, 1), repeat=len(counts)) if index < shape.most else ():
            node = shape.item(index)
            for hit, tally, count in zip(hits, tallies, counts, strict=True):
                bounded = count.most < math.inf
                if hit:
                    useful = index >= count.start and tally < (count.most if bounded else count.least)
                    node = both(node, node_of(count.schema, count.fits) if useful else NOTHING)
                elif bounded and index >= count.start:
                    node = both(node, node_of(count.schema, not count.fits))
            if node != NOTHING:
                following = name((int(min(index + 1, last)), tuple(map(sum, zip(tallies, hits, strict=True)))))
                options.append([*([comma] if index else []), item(node), following])
        return options

    start = (0, (0,) * len(counts))
    arrays: list[Option] = [
        [brackets.open, *writer.automaton([start], functools.partial(moves, brackets))] for brackets in writer.brackets
    ]
    writer.record(record)
    return arrays
