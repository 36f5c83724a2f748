"""The columns of an exported table: their names, their types, and where each finds its value."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hf_ext.jobs.records import Record
from hf_ext.jobs.tables.table import TableRow
from hf_ext.jobs.text_files import is_utf8

KeyPath = tuple[str, ...]  # a field of a record, and the keys that lead into its value

_LEFT_OUT = ("version", "job", "id", "media")
_SPREAD = ("parsed", "probabilities", "confidence", "quotes")  # these get a column for each key
_FIRST = ("label", *_SPREAD, "content", "valid", "error")
_MOST_KEYS = 2000  # an object whose keys are data would have no end of columns, so it stays whole
_SCALARS = {bool: "bool", float: "float64"}


@dataclass
class Column:
    name: str = ""
    _kinds: set[str] = field(default_factory=set)  # of its values, or of their items if they are lists
    _lists: set[bool] = field(default_factory=set)

    def see(self, value: Any) -> None:
        if value is not None:
            self._lists.add(isinstance(value, list))
            self._kinds.update(_kind(item) for item in (value if isinstance(value, list) else [value]))

    @property
    def is_empty(self) -> bool:
        return not self._lists

    @property
    def is_list(self) -> bool:
        return self._lists == {True}

    @property
    def arrow_type(self) -> str | None:
        """The type that holds all of its values, or their items, exactly. None means that only JSON text does."""
        kinds = self._kinds - {"null"}
        if len(self._lists) > 1 or "json" in kinds:
            return None
        if "small" in kinds and kinds & {"int64", "float64"}:
            kinds.remove("small")
        kinds = {"int64" if kind == "small" else kind for kind in kinds} or {"string"}
        return kinds.pop() if len(kinds) == 1 else None


def _kind(value: Any) -> str:
    if type(value) is int:  # a small one is exact as a float too
        return "small" if abs(value) <= 2**53 else "int64" if -(2**63) <= value < 2**63 else "json"
    if isinstance(value, str):
        return "string" if is_utf8(value) else "json"
    return "null" if value is None else _SCALARS.get(type(value), "json")


class ColumnLayout:
    """The input's columns, and then the results'. Finding them takes a pass over all rows."""

    def __init__(self, names: list[str], rows: Iterable[tuple[TableRow, Record | None]]) -> None:
        self.inputs = {name: Column(_printable(name)) for name in names}
        self.records = 0
        whole: dict[str, Column] = {}
        spread: dict[str, dict[KeyPath, Column]] = {name: {} for name in _SPREAD}
        for row, record in rows:
            for name, value in row.cells.items():
                self.inputs[name].see(value)
            self.records += record is not None
            for name, value in (record or {}).items():
                _column(whole, name).see(value)
                if name in spread:
                    for keys, leaf in _leaves((name,), value):
                        _column(spread[name], keys).see(leaf)
                    if len(spread[name]) > _MOST_KEYS:
                        del spread[name]

        self._spread = set(spread)
        self.results: dict[KeyPath, Column] = {}
        for name in dict.fromkeys([*(name for name in _FIRST if name in whole), *whole]):
            if name not in _LEFT_OUT and not (name in _SPREAD and whole[name].is_empty):
                self.results |= _without_parents(spread[name]) if name in spread else {(name,): whole[name]}
        taken = {column.name.casefold() for column in self.inputs.values()}
        for keys, column in self.results.items():
            column.name = _name(keys)
            while column.name.casefold() in taken:
                column.name = f"result.{column.name}"
            taken.add(column.name.casefold())

    @property
    def columns(self) -> list[Column]:
        return [*self.inputs.values(), *self.results.values()]

    def values(self, row: TableRow, record: Record | None) -> list[Any]:
        found: dict[KeyPath, Any] = {}
        for name, value in (record or {}).items():
            found.update(_leaves((name,), value) if name in self._spread else [((name,), value)])
        return [*map(row.cells.get, self.inputs), *map(found.get, self.results)]


def _column(columns: dict[Any, Column], key: object) -> Column:
    if key not in columns:
        columns[key] = Column()
    return columns[key]


def _leaves(keys: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
    if not isinstance(value, dict) or (not value and len(keys) > 1):
        yield keys, value
        return
    for key, item in value.items():
        yield from _leaves((*keys, key), item)


def _without_parents(columns: dict[KeyPath, Column]) -> dict[KeyPath, Column]:
    """An object that is null in some rows needs no column of its own."""
    parents = {keys[:end] for keys in columns for end in range(1, len(keys))}
    return {keys: column for keys, column in columns.items() if not (keys in parents and column.is_empty)}


def _name(keys: KeyPath) -> str:
    if keys[0] in ("confidence", "quotes") and len(keys) == 2:  # whose keys are JSON pointers
        keys = keys[0], *(step.replace("~1", "/").replace("~0", "~") for step in keys[1].split("/")[1:])
    return _printable(".".join(keys))


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()
