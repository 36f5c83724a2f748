"""Where a cursor stands in a schema."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from hf_ext.grammar.places import ArrayRecord, ObjectRecord, Places, Record
from hf_ext.grammar.tracking.values import Value
from hf_ext.grammar.tree import Name
from hf_ext.sources import Source


def root_position(grammars: Sequence[Places], source: str | None) -> "Position":
    """The position of a whole value that may follow any of these grammars, whose quotes are spans of `source`."""
    records = {name: own for places in grammars for name, own in places.records.items()}
    return _Positions(records, source).at(places.start for places in grammars)


class _Positions:
    """Makes each position once."""

    def __init__(self, records: Mapping[Name, list[Record]], source: str | None) -> None:
        self._records, self._source = records, source
        self._known: dict[frozenset[Name], Position] = {}

    @functools.cached_property
    def source(self) -> Source:
        return Source(self._source or "")

    def at(self, rules: Iterable[Name]) -> "Position":
        names = frozenset(filter(self._records.__contains__, rules))
        if names not in self._known:
            self._known[names] = Position([record for name in names for record in self._records[name]], self)
        return self._known[names]


class Position:
    """The records that one path into a value can lead to, whichever branches the value takes.

    Keys or items are *scarce* if the earlier ones can use up every way to finish the next.
    """

    def __init__(self, records: list[Record], positions: _Positions) -> None:
        self._positions = positions
        self._objects = objects = [record for record in records if isinstance(record, ObjectRecord)]
        self._arrays = arrays = [record for record in records if isinstance(record, ArrayRecord)]
        self.unique = any(array.needs_tracking for array in arrays)
        self.scarce_items = any(array.needs_tracking and not array.takes_any_string for array in arrays)
        self.scarce_keys = any(record.has_scarce_keys for record in objects)
        self._named = {key.encode(errors="surrogatepass"): key for each in objects for key in each.named}
        self._members: dict[str | None, tuple[Position, bool]] = {}

    def most_repeats(self, item: Value) -> int:
        """How often a unique array here may hold this item."""
        if not any(array.by_mentions for array in self._arrays) or not isinstance(item, bytes | int | float):
            return 1
        return len(self._positions.source.mentions(item.decode(errors="replace") if isinstance(item, bytes) else item))

    @functools.cached_property
    def item(self) -> "Position":
        return self._positions.at(name for array in self._arrays for name in array.children)

    def member(self, spelled: bytes) -> tuple["Position", bool]:
        """The position of a key's value, and whether only the tracker can keep that key from coming again."""
        if (key := self._named.get(spelled)) not in self._members:  # None stands for every key without a name
            rules: set[Name] = set()
            is_tracked = False
            for record in self._objects:
                if key is not None and key in record.named:
                    rules |= record.named[key]
                    is_tracked |= key in record.forgotten
                else:
                    rules |= record.others
                    is_tracked |= bool(record.others)
            self._members[key] = self._positions.at(rules), is_tracked
        return self._members[key]
