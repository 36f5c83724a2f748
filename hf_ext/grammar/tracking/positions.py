"""Where a cursor stands in a schema."""

import functools
from collections.abc import Iterable

from hf_ext.grammar.schema.places import Table
from hf_ext.grammar.tracking.values import Value
from hf_ext.sources import Source


class Position:
    """Every place of a grammar's table that one path into a value can lead to, whichever branches the value takes."""

    def __init__(self, tables: list[Table], names: frozenset[str], known: dict[frozenset[str], "Position"]) -> None:
        self._tables, self._names, self._known = tables, names, known
        self._places = places = [table.places[name] for name in names for table in tables if name in table.places]
        self.unique = any(place.unique for place in places)
        self.scarce_items = any(place.scarce_items for place in places)
        self.scarce_keys = any(place.scarce_keys for place in places)
        self._members: dict[bytes, tuple[Position, bool]] = {}

    @classmethod
    def root(cls, tables: list[Table]) -> "Position":
        """The position of a whole value that may follow any of these grammars."""
        return cls(tables, frozenset(table.start for table in tables), {})

    def most_repeats(self, item: Value) -> int:
        """How often a unique array here may hold this item."""
        if self._source is None or not isinstance(item, bytes | int | float):
            return 1
        return len(self._source.mentions(item.decode(errors="replace") if isinstance(item, bytes) else item))

    @functools.cached_property
    def _source(self) -> Source | None:
        places = ((table, table.places[name]) for name in self._names for table in self._tables if name in table.places)
        return next((Source(table.source) for table, place in places if place.by_mentions), None)

    @functools.cached_property
    def item(self) -> "Position":
        return self._at(name for place in self._places for name in place.items)

    def member(self, key: bytes) -> tuple["Position", bool]:
        """The position of a key's value, and whether only the tracker can keep that key from coming again."""
        if key not in self._listed:
            return self._other
        if key not in self._members:
            self._members[key] = self._member(key.decode(errors="surrogatepass"))
        return self._members[key]

    @functools.cached_property
    def _listed(self) -> set[bytes]:
        keys = (key for place in self._places for key in (*place.members, *place.exceptions))
        return {key.encode(errors="surrogatepass") for key in keys}

    @functools.cached_property
    def _other(self) -> tuple["Position", bool]:
        places = self._places
        return self._at(name for place in places for name in place.others), any(place.tracks_keys for place in places)

    def _member(self, key: str) -> tuple["Position", bool]:
        position = self._at(name for place in self._places for name in place.members.get(key, place.others))
        return position, any(place.tracks_keys != (key in place.exceptions) for place in self._places)

    def _at(self, names: Iterable[str]) -> "Position":
        names = frozenset(names)
        if names not in self._known:
            self._known[names] = Position(self._tables, names, self._known)
        return self._known[names]
