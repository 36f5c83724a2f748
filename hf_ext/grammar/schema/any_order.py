"""Objects whose keys come in any order, each at most once.

One parametric rule remembers what has been written, in llguidance's 64 bits. Keys get a bit each while bits last. The
tracker keeps the others from repeating, so it is enough to count them: n distinct required keys out of n are all.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hf_ext.grammar import tree
from hf_ext.grammar.schema.builder import Option, applied, repeated
from hf_ext.grammar.schema.cases import TooManyCases, limit_cases
from hf_ext.grammar.schema.members import Cell, MemberBuilder
from hf_ext.grammar.schema.shapes import NO_VALUE, Members, Object, both, holds, joined
from hf_ext.grammar.tree import Condition, Name, Needed, Terminal

_BITS = 64

_Groups = tuple[tuple[Members, ...], ...]  # for each, one member with an unnamed key meets these entries of `some`


def in_any_order(members: MemberBuilder) -> list[Option]:
    """A model may choose any member that is offered, so a demand that one choice could spoil is first split up."""
    cases: list[tuple[Object, _Groups]] = [(members.shape, ())]
    for wanted in members.shape.some:
        if wanted.value or members.most < math.inf:
            cases = [case for shape, groups in cases for case in _choose_witness(shape, groups, wanted, members)]
            limit_cases(4 * len(cases))
    for key in dict(members.shape.implies) if members.most < math.inf else ():
        cases = [(case, groups) for shape, groups in cases for case in _decide_presence(shape, key)]
        limit_cases(4 * len(cases))
    options = []
    for shape, groups in dict.fromkeys(cases):
        own = members if shape is members.shape else MemberBuilder(shape, members.syntax)
        options += _AnyOrder(own, groups).options()
    return options


def _choose_witness(
    shape: Object, groups: _Groups, wanted: Members, members: MemberBuilder
) -> Iterator[tuple[Object, _Groups]]:
    """One case for each member that could be the one that `wanted` asks for."""
    shape = dataclasses.replace(shape, some=tuple(other for other in shape.some if other != wanted))
    for key in members.values:
        if holds(wanted.keys, key) and both(shape.member(key), wanted.value) != NO_VALUE:
            case = shape.meet(Object(named=((key, wanted.value),), required=(key,)))
            yield from [(case, groups)] if case else ()
    for index, group in enumerate((*groups, ())):
        if members.others((*group, wanted)):
            yield shape, (*groups[:index], (*group, wanted), *groups[index + 1 :])


def _decide_presence(shape: Object, key: str) -> Iterator[Object]:
    needed = tuple(other for own, other in shape.implies if own == key)
    shape = dataclasses.replace(shape, implies=tuple(pair for pair in shape.implies if pair[0] != key))
    yield from filter(None, map(shape.meet, (Object(named=((key, NO_VALUE),)), Object(required=(key, *needed)))))


@dataclass(frozen=True)
class _Counter:
    low: int
    width: int
    most: float

    def __str__(self) -> str:
        return f"[{self.low}:{self.low + self.width}]"


@dataclass
class _Entry:
    """One kind of member, and what writing it does to the rule's state."""

    rule: Name
    key: str | None = None
    required: bool = False
    flags: int = 0  # a mask of the entries of `some` that it meets
    bit: int | None = None
    counter: _Counter | None = None


class _AnyOrder:
    """The bits are, from the lowest: one for each entry of `some`, those of members, and the two counters."""

    def __init__(self, members: MemberBuilder, groups: _Groups) -> None:
        self.members, self.shape, self.syntax = members, members.shape, members.syntax
        self.builder = members.syntax.builder
        self.entries = [_Entry(self.builder.rule(members.others(group)), required=True) for group in groups]
        self.entries += self._named()
        self.entries += [_Entry(self.builder.rule(members.others(cells=cells)), flags=f) for f, cells in self._cells()]
        self.required = [entry for entry in self.entries if entry.required]
        self.optional = [entry for entry in self.entries if not entry.required]
        self.least, self.most = max(0, self.shape.least - len(self.required)), members.most - len(self.required)

    def _named(self) -> list[_Entry]:
        members, some = self.members, self.shape.some
        required = set(self._implied(self.shape.required))
        keys = [key for key, claims in members.values.items() if claims != NO_VALUE or key in required]
        rules = {key: self.builder.rule(members.named(key)) for key in keys}
        never = self.builder.rule()
        entries = []
        for key in keys:
            rule = rules[key]
            if needed := tuple(rules.get(other, never) for other in self._implied([key])[1:]):
                rule = self.builder.rule([[Needed(needed, len(needed)), rule]])
            flags = sum(1 << index for index, wanted in enumerate(some) if holds(wanted.keys, key))
            entries.append(_Entry(rule, key, key in required, flags))
        return entries

    def _implied(self, keys: Iterable[str]) -> tuple[str, ...]:
        """`keys`, and then the keys that they need."""
        found = tuple(keys)
        while more := tuple(needed for key, needed in self.shape.implies if key in found and needed not in found):
            found += tuple(dict.fromkeys(more))
        return found

    def _cells(self) -> list[tuple[int, list[Cell]]]:
        """The unnamed keys, by the flags that they set."""
        parts = [(0, self.members.cells)]
        for index, wanted in enumerate(self.shape.some):
            halves = [(flags, self.members.split(cells, wanted)) for flags, cells in parts]
            parts = [part for flags, (met, unmet) in halves for part in ((flags | 1 << index, met), (flags, unmet))]
            parts = [part for part in parts if part[1]]
            limit_cases(16 * len(parts))
        return [part for part in parts if part[1]]

    def options(self) -> list[Option]:
        if self.most < 0:
            return []
        builder, syntax = self.builder, self.syntax
        conditions = self._allocate()
        rest = builder.rule()
        builder.rules[rest] = [[*syntax.close, *_only_if(conditions)]]
        may_be_empty = not (self.required or self.least or self.shape.some)
        starts: list[Option] = [syntax.close] if may_be_empty else []
        counted: dict[_Counter, Name] = {}
        for entry in self.entries if self.most else self.required:
            bits = entry.flags | (0 if entry.bit is None else 1 << entry.bit)
            starts.append([entry.rule, applied(rest, f"{bits | (1 << entry.counter.low if entry.counter else 0):#x}")])
            state = f"bit_or({bits:#x})" if bits else "_"
            option: Option = [*syntax.comma, entry.rule, applied(rest, state)]
            option += [] if entry.bit is None else [Condition(f"bit_clear({entry.bit})")]
            if entry.counter and entry.counter not in counted:
                counted[entry.counter] = self._counting_rule(rest, entry.counter)
            builder.rules[counted[entry.counter] if entry.counter else rest].append(option)
        demands = self._demands()
        whole = builder.rule(starts)
        self._outline(whole, rest, demands)
        builder.record(self.members.record)
        return [[Needed(tuple(demands), len(demands)), *syntax.open, whole]]

    def _counting_rule(self, rest: Name, counter: _Counter) -> Name:
        """A rule for the members that add to `counter`. One reference can make only one change to the state."""
        rule = self.builder.rule()
        # This option never applies. llguidance would inline a rule of one option, and lose a change.
        self.builder.rules[rule] = [[Terminal(tree.NOTHING), applied(rest, "_"), Condition(f"lt({counter}, 0)")]]
        room = f"lt({counter}, {counter.most})" if counter.most < math.inf else f"ge({counter}, 0)"
        self.builder.rules[rest].append([applied(rule, f"incr({counter})"), Condition(room)])
        return rule

    def _allocate(self) -> list[str]:
        """Give the entries their bits and counters. Returns the conditions on which the object may close."""
        linked = {key for pair in self.shape.implies for key in pair}
        once = [entry for entry in self.entries if entry.required or entry.key is not None]
        pressing = [entry for entry in once if entry.key is None or entry.key in linked]
        plain = sorted((entry for entry in once if entry.key not in (None, *linked)), key=lambda e: not e.required)
        flags = len(self.shape.some)
        width = int(self.most if self.most < math.inf else self.least).bit_length()
        optional = _Counter(_BITS - width, width, self.most)
        fits = flags + len(pressing) + sum(entry.required for entry in plain) <= optional.low
        width = 0 if fits else len(self.required).bit_length()
        if flags + len(pressing) > optional.low - width:
            raise TooManyCases
        for bit, entry in zip(range(flags, optional.low - width), pressing + plain, strict=False):
            entry.bit = bit
        counted = [entry for entry in self.required if entry.bit is None]
        required = _Counter(optional.low - width, width, len(counted))
        for entry in counted:
            entry.counter = required
        for entry in self.optional if optional.width else ():
            entry.counter = optional
        self.members.record.forgotten.update(entry.key for entry in once if entry.bit is None and entry.key is not None)

        bits = {entry.key: entry.bit for entry in pressing}
        needed = sorted([*range(flags), *(entry.bit for entry in self.required if entry.bit is not None)])
        conditions = [f"is_ones([{low}:{high}])" for low, high in _runs(needed)]
        conditions += [f"eq({required}, {len(counted)})"] if counted else []
        conditions += [f"ge({optional}, {self.least})"] if self.least else []
        pairs = (pair for pair in self.shape.implies if bits.keys() >= set(pair))
        return conditions + [f"or(bit_clear({bits[key]}), bit_set({bits[other]}))" for key, other in pairs]

    def _demands(self) -> list[Name]:
        """Rules that must all derive something for the object to exist."""
        demands = [entry.rule for entry in self.required]
        for index in range(len(self.shape.some)):
            demands.append(self.builder.rule([[entry.rule] for entry in self.entries if entry.flags >> index & 1]))
        if self.least > self.most:
            demands.append(self.builder.rule())
        elif self.least:
            named = tuple(entry.rule for entry in self.optional if entry.key is not None)
            others: list[Option] = [[entry.rule] for entry in self.optional if entry.key is None]
            demands.append(enough := self.builder.rule([[Needed(named, self.least)], *others]))
            one = self.builder.rule([[entry.rule] for entry in self.optional])
            self.builder.outlines[enough] = [[one, repeated([*self.syntax.comma, one], self.least - 1, math.inf)]]
        return demands

    def _outline(self, whole: Name, rest: Name, demands: list[Name]) -> None:
        comma, close = self.syntax.comma, self.syntax.close
        in_order = [symbol for rule in demands for symbol in (*comma, rule)][len(comma) :]
        self.builder.outlines[whole] = [[*in_order, *close]]
        implied = {needed for _, needed in self.shape.implies}
        wanted = joined(tuple(demands), tuple(entry.rule for entry in self.entries if entry.key in implied))
        singly: list[Option] = [[*comma, rule, tree.PROGRESS] for rule in wanted]
        self.builder.outlines[rest] = [close, *singly]


def _runs(numbers: list[int]) -> Iterator[tuple[int, int]]:
    """Sorted numbers as half-open ranges."""
    present = set(numbers)
    return zip(
        (number for number in numbers if number - 1 not in present),
        (number + 1 for number in numbers if number + 1 not in present),
        strict=True,
    )


def _only_if(conditions: list[str]) -> Option:
    def all_of(parts: list[str]) -> str:
        half = len(parts) // 2
        return f"and({all_of(parts[:half])}, {all_of(parts[half:])})" if half else parts[0]

    return [Condition(all_of(conditions))] if conditions else []
