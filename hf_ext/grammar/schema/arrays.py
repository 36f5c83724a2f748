"""Grammar rules for the arrays of a shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

from hf_ext.grammar.places import ArrayRecord
from hf_ext.grammar.schema.builder import Brackets, Builder, Option, applied, either, repeated
from hf_ext.grammar.schema.cases import MAX_CASES, TooManyCases, limit_cases
from hf_ext.grammar.schema.counting import Counter, Tally, takes_any_string
from hf_ext.grammar.schema.shapes import NO_VALUE, Array, Claims, Number, String, Unenforced, Values, both, claims_of
from hf_ext.grammar.tree import Condition, Name

_MAX_LISTED = 64  # llguidance gives a rule 64 bits of state
_PLENTY = 256  # so many values are taken never to run out

_State = tuple[int, tuple[int, ...]]  # items so far, and how many of them fit each `contains`


def array_options(shape: Array, builder: Builder) -> list[Option]:
    unique = bool(shape.unique) and shape.most > 1
    if unique and (options := _listed(shape, builder)) is not None:
        return options
    if unique and not shape.unique[0][0]:
        unique, reason = False, "no grammar can demand that an item repeats"
        builder.unenforced += [Unenforced(where, reason) for _, where in shape.unique]
    if unique and (enough := _has_enough_values(shape, builder)) is not True:
        if enough is False:
            return []
        unique, reason = False, "earlier items might use up the values that minItems or contains needs later"
        builder.unenforced += [Unenforced(where, reason) for _, where in shape.unique]
    if not shape.unique and _lists_quotes(shape, builder):
        return _ordinary(shape, builder, unique=True, by_mentions=True)
    try:
        return _ordinary(shape, builder, unique)
    except TooManyCases as error:
        builder.unenforced += [Unenforced(count.where, error.reason) for count in shape.counts]
        return _ordinary(dataclasses.replace(shape, counts=()), builder, unique)


def _lists_quotes(shape: Array, builder: Builder) -> bool:
    """Whether its items are all quotes, and the source has enough different ones for the shortest such array."""
    if shape.prefix or shape.counts or shape.most < 2:
        return False
    parts = [part for shapes in builder.logic.union(shape.rest).values() for part in shapes]
    all_quotes = bool(parts) and all(isinstance(part, String | Number) and part.quote for part in parts)
    return all_quotes and _has_enough_values(shape, builder) is True


def _has_enough_values(shape: Array, builder: Builder) -> bool | None:
    """Whether distinct items, however they are chosen, can always be completed. False if there is no such array."""

    def tally(claims: Claims, enough: int) -> Tally:
        return Counter(builder.logic, enough, builder.has_spans).values(claims) if enough > 1 else Tally(enough)

    if not shape.prefix and (found := tally(shape.rest, shape.least)).least < shape.least:
        return False if found.exact else None
    earlier: list[set[str]] = []  # the types of each item so far
    for index in range(shape.least if shape.prefix else 0):
        types = set(builder.logic.union(shape.item(index)))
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
        claims, needed = slot, 0
        for hit, count in zip(hits, shape.counts, strict=True):
            if hit or count.most < math.inf:
                claims = both(claims, claims_of(count.schema, count.fits == bool(hit)))
                needed = max(needed, count.least if hit else shape.least - count.least)
        if needed > 0 and builder.logic.union(claims):
            demands.append((claims, max(needed, room)))
    return True if all(tally(claims, enough).least >= enough for claims, enough in demands) else None


def _listed(shape: Array, builder: Builder) -> list[Option] | None:
    """Arrays without repeats, if their items come from a short list: one bit remembers each."""
    union = builder.logic.union(shape.rest)
    parts = [part for shapes in union.values() for part in shapes]
    listed = [part for part in parts if isinstance(part, Values) and not part.unenforced]
    values = Values.of(value for part in listed for value in part.values).values
    simple = shape.unique[0][0] and not (shape.prefix or shape.counts or "array" in union or "object" in union)
    if not simple or len(listed) < len(parts) or len(values) > _MAX_LISTED:
        return None
    texts = [either(builder.style.scalar(value)) for value in values]
    if shape.least > len(texts):
        return []
    comma, room = builder.marks[","], f"bit_count_lt(_, {min(shape.most, len(texts))})"
    options: list[Option] = []
    for brackets in builder.brackets:
        options += [[brackets.open, brackets.close_empty]] if shape.least == 0 else []
        rest = builder.rule([[brackets.close, Condition(f"bit_count_ge(_, {shape.least})")]])
        for bit, text in enumerate(texts):
            options.append([brackets.open, text, applied(rest, f"{1 << bit:#x}")])
            is_unused = Condition(f"and(bit_clear({bit}), {room})")
            builder.rules[rest].append([comma, text, applied(rest, f"set_bit({bit})"), is_unused])
    return options


def _ordinary(shape: Array, builder: Builder, unique: bool, by_mentions: bool = False) -> list[Option]:
    """With `unique`, the tracker keeps the items distinct, or `by_mentions`, no more frequent than in the source."""
    comma, counts = builder.marks[","], shape.counts
    limit_cases(4 ** len(counts))
    # Past this index, one position is like the next.
    uniform = max(1, len(shape.prefix), *(count.start for count in counts))
    last = shape.most if shape.most < math.inf else max(uniform, shape.least)

    record = ArrayRecord(needs_tracking=unique, by_mentions=by_mentions)
    if unique and not (shape.prefix or counts):
        union = builder.logic.union(shape.rest)
        record.takes_any_string = union.keys() == {"string"} and any(map(takes_any_string, union["string"]))

    def item(claims: Claims) -> Name:
        record.children.add(rule := builder.value(claims))
        return rule if unique else builder.repeatable_item(rule)

    def moves(brackets: Brackets, state: _State, name: Callable[[_State], Name]) -> list[Option]:
        index, tallies = state
        close = brackets.close if index else brackets.close_empty
        enough = all(tally >= count.least for tally, count in zip(tallies, counts, strict=True))
        if index >= uniform and enough and all(count.most == math.inf for count in counts):
            return [[repeated([comma, item(shape.rest)], shape.least - index, shape.most - index), close]]
        options: list[Option] = [[close]] if enough and index >= shape.least else []
        for hits in itertools.product((0, 1), repeat=len(counts)) if index < shape.most else ():
            claims = shape.item(index)
            for hit, tally, count in zip(hits, tallies, counts, strict=True):
                bounded = count.most < math.inf
                if hit:
                    useful = index >= count.start and tally < (count.most if bounded else count.least)
                    claims = both(claims, claims_of(count.schema, count.fits) if useful else NO_VALUE)
                elif bounded and index >= count.start:
                    claims = both(claims, claims_of(count.schema, not count.fits))
            if claims != NO_VALUE:
                following = name((int(min(index + 1, last)), tuple(map(sum, zip(tallies, hits, strict=True)))))
                options.append([*([comma] if index else []), item(claims), following])
        return options

    start = (0, (0,) * len(counts))
    arrays: list[Option] = [
        [brackets.open, *builder.automaton([start], functools.partial(moves, brackets))]
        for brackets in builder.brackets
    ]
    builder.record(record)
    return arrays
