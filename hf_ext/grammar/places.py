"""What a grammar leaves to `tracking`: where in a value a key or an item could repeat, and where values begin."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hf_ext.grammar.style import Quotes
from hf_ext.grammar.tree import Name

# No model writes this. The tracker passes it to the parser after an item that repeats an earlier one, and only arrays
# without `uniqueItems` take it. So where a schema offers both kinds, a repeat rules out just the right branches.
REPEAT_MARK = "\x1f"
OTHER_KEY = "other_key"  # llguidance captures each undeclared key under this name, which is what wakes the tracker


@dataclass
class ObjectRecord:
    """The value rules under the objects of one shape, and which of its keys the grammar cannot keep from repeating."""

    named: dict[str, set[Name]]
    others: set[Name] = field(default_factory=set)  # empty if the object is closed
    forgotten: set[str] = field(default_factory=set)  # named keys that the grammar only counts
    takes_any_key: bool = False

    @property
    def children(self) -> set[Name]:
        return self.others.union(*self.named.values())

    @property
    def needs_tracking(self) -> bool:
        return bool(self.others or self.forgotten)

    @property
    def has_scarce_keys(self) -> bool:
        """Whether the earlier keys can use up every way to finish the next."""
        return bool(self.forgotten or (self.others and not self.takes_any_key))


@dataclass
class ArrayRecord:
    children: set[Name] = field(default_factory=set)
    needs_tracking: bool = False
    takes_any_string: bool = False
    by_mentions: bool = False  # an item may still come once for each mention in the source of quotes


Record = ObjectRecord | ArrayRecord


@dataclass(frozen=True, eq=False)
class Places:
    """The records of each value rule that leads to a key or an item that could repeat."""

    records: Mapping[Name, list[Record]]
    start: Name
    has_marks: bool  # whether some array takes `REPEAT_MARK`

    @property
    def only_other_keys(self) -> bool:
        """Whether nothing can go wrong until an undeclared key has been written."""
        return not any(
            record.has_scarce_keys if isinstance(record, ObjectRecord) else record.needs_tracking
            for own in self.records.values()
            for record in own
        )


def places_to_track(records: Mapping[Name, list[Record]], start: Name, has_marks: bool) -> Places | None:
    """None if the grammar needs no tracker."""
    parents: dict[Name, set[Name]] = defaultdict(set)
    pending = []
    for name, own in records.items():
        for record in own:
            for child in record.children:
                parents[child].add(name)
            if record.needs_tracking:
                pending.append(name)
    needed: dict[Name, list[Record]] = {}
    while pending:
        if (name := pending.pop()) not in needed:
            needed[name] = records[name]
            pending += parents[name]
    return Places(needed, start, has_marks) if start in needed else None


@dataclass(frozen=True)
class CallSyntax:
    """Regular expressions for the text around the values of a reply that may hold tool calls.

    Those with defaults are for arguments without brackets.
    """

    strings: tuple[Quotes, ...]
    tuples: bool
    heads: tuple[tuple[str, tuple[Places, ...]], ...]  # what precedes arguments, and one byte more; and whose they are
    answer: Places | None
    answer_source: str | None  # of its quotes
    answer_head: str  # as in `heads`, if the answer has a header
    answer_first: bool  # whether the reply may begin with the answer
    after_value: str = ""  # the rest of an argument, after a value in the style
    before_key: str = ""  # from the end of an argument, or the start of the first
    key: str = ""
    before_value: str = ""  # from the end of the key, for a value in the style
    bare_strings: tuple[tuple[str, str], ...] = ()  # the text before such a string, and what ends it, with `$key`

    @property
    def places(self) -> list[Places]:
        of_tools = [places for _, own in self.heads for places in own]
        return [*of_tools, self.answer] if self.answer else of_tools

    @functools.cached_property
    def has_marks(self) -> bool:
        return any(places.has_marks for places in self.places)
