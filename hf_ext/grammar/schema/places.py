"""What a grammar leaves to `grammar.tracking`: where in a value a key or an item could repeat.

The table travels in a comment of the Lark text. It has one `Place` for each value rule that leads to such a spot.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field

PLACES = "//places "
SOURCE = "//source "  # of the quotes, since a list may repeat one as often as that mentions it
# No model writes this. The tracker passes it to the parser after an item that repeats an earlier one, and only arrays
# without `uniqueItems` take it. So where a schema offers both kinds, a repeat rules out just the right branches.
REPEAT_MARK = "\x1f"


@dataclass
class ObjectRecord:
    """The value rules under the objects of one shape, and which of its keys the grammar cannot keep from repeating."""

    named: dict[str, set[str]]
    others: set[str] = field(default_factory=set)  # empty if the object is closed
    forgotten: set[str] = field(default_factory=set)  # named keys that the grammar only counts
    takes_any_key: bool = False

    @property
    def children(self) -> set[str]:
        return self.others.union(*self.named.values())

    @property
    def needs_tracking(self) -> bool:
        return bool(self.others or self.forgotten)


@dataclass
class ArrayRecord:
    children: set[str] = field(default_factory=set)
    needs_tracking: bool = False
    takes_any_string: bool = False
    by_mentions: bool = False


Record = ObjectRecord | ArrayRecord


@dataclass(frozen=True)
class Place:
    """The records of one value rule, merged. Other places are named by their rules.

    Keys or items are *scarce* if the earlier ones can use up every way to finish the next.
    """

    members: Mapping[str, list[str]] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # under the keys that `members` does not list
    items: list[str] = field(default_factory=list)
    tracks_keys: bool = False  # for every key but `exceptions`
    exceptions: list[str] = field(default_factory=list)
    scarce_keys: bool = False
    unique: bool = False
    scarce_items: bool = False
    by_mentions: bool = False  # a unique item may still come once for each mention in the source


@dataclass(frozen=True)
class Table:
    prefix: str  # of the grammar's rules
    start: str
    has_marks: bool  # whether some array takes `REPEAT_MARK`
    places: Mapping[str, Place]
    source: str = ""


def write_places(records: Mapping[str, list[Record]], start: str, prefix: str, has_marks: bool) -> list[str]:
    """The comment line that holds the table, or none if the grammar needs no tracker."""
    parents: dict[str, set[str]] = defaultdict(set)
    pending = []
    for name, own in records.items():
        for record in own:
            for child in record.children:
                parents[child].add(name)
            if record.needs_tracking:
                pending.append(name)
    needed: set[str] = set()
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += parents[name]
    if start not in needed:
        return []
    places = {name: _merge(records[name], needed) for name in sorted(needed)}
    table = {name: {key: value for key, value in vars(place).items() if value} for name, place in places.items()}
    return [PLACES + json.dumps(asdict(Table(prefix, start, has_marks, {})) | {"places": table})]


def read_places(lark: str) -> list[Table]:
    tables, sources = (
        [json.loads(line.removeprefix(start)) for line in lark.split("\n") if line.startswith(start)]
        for start in (PLACES, SOURCE)
    )
    source = {"source": "".join(sources)}
    return [
        Table(**table | source | {"places": {name: Place(**place) for name, place in table["places"].items()}})
        for table in tables
    ]


def _merge(records: list[Record], needed: set[str]) -> Place:
    def kept(groups: Iterable[set[str]]) -> list[str]:
        return sorted(needed.intersection(set().union(*groups)))

    objects = [record for record in records if isinstance(record, ObjectRecord)]
    arrays = [record for record in records if isinstance(record, ArrayRecord)]
    others = kept(record.others for record in objects)
    keys = dict.fromkeys(key for record in objects for key in record.named)
    members = {key: kept(record.named.get(key, record.others) for record in objects) for key in keys}
    open_objects = [record for record in objects if record.others]
    exceptions = set[str]().union(*(record.forgotten for record in objects))
    if open_objects:
        exceptions = set(keys).intersection(*(record.named for record in open_objects)) - exceptions
    return Place(
        members={key: places for key, places in members.items() if places != others},
        others=others,
        items=kept(record.children for record in arrays),
        tracks_keys=bool(open_objects),
        exceptions=sorted(exceptions),
        scarce_keys=any(record.forgotten or (record.others and not record.takes_any_key) for record in objects),
        unique=any(record.needs_tracking for record in arrays),
        scarce_items=any(record.needs_tracking and not record.takes_any_string for record in arrays),
        by_mentions=any(record.by_mentions for record in arrays),
    )
