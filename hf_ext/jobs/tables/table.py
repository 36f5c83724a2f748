"""What all formats of input have in common."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

MAX_CHARACTERS = 2**26  # in a line, a cell or a text file; a line may hold photographs as base64
OLD_MAX_CHARACTERS = 2**22  # in earlier releases, whose digests leave out what was longer
MAX_COLUMNS = 2**14  # as in a spreadsheet


class TableRow(NamedTuple):
    """A row that is not blank. With an `error`, it has only the cells that could be read."""

    line: int  # where it begins, from 1; in a format without lines, its number
    cells: dict[str, Any]
    error: str = ""


class Table:
    """An input. Opening it reads it through, and so does each iteration, in memory that does not grow with it."""

    name: str
    folder: Path  # where the paths in its cells start
    columns: list[str]
    count: int
    digest: str  # stored with each job, so it must never change for an input that a release could read
    prompt_column = "prompt"
    plain_text = False  # cells are all text, whose line ends and outer whitespace depend on what saved it
    separator = ""  # between the cells of a CSV or TSV file
    advice = ""  # for when a column is missing

    def __iter__(self) -> Iterator[TableRow]:
        raise NotImplementedError


class FileTable(Table):
    def __init__(self, file: IO[Any]) -> None:
        self.name, self.folder = file.name, Path(file.name).absolute().parent
        self._descriptor = file.fileno()
        self._stamp = stamp_of(self._descriptor)

    def check_unchanged(self) -> None:
        if stamp_of(self._descriptor) != self._stamp:
            raise InputChanged(self.name)


def stamp_of(file: int | Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


class InputChanged(ValueError):
    """It stops the job, where other faults fail one row."""

    def __init__(self, name: object) -> None:
        super().__init__(f"{name} changed while the job ran. Put it back as it was to resume.")


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column of this name, or else the only one that differs from it just in case or in outer spaces."""
    if name in columns:
        return name
    alike = [column for column in columns if _folded(column) == _folded(name)]
    return alike[0] if len(alike) == 1 else None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()
