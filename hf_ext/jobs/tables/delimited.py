"""CSV and TSV, as spreadsheets save them. Every cell is text."""

import contextlib
import csv
import hashlib
import itertools
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import TextIO

from hf_ext.jobs.tables.table import MAX_CHARACTERS, MAX_COLUMNS, FileTable, TableRow
from hf_ext.jobs.text_files import is_utf8, undecodable

# A header that splits well at two of these means the earlier one, which is the less likely to be part of a name.
_SEPARATORS = "\t;,|"
_SEPARATOR_LINE = re.compile(r"sep=([^\r\n\"])\1*\s*", re.IGNORECASE)  # Excel's way to name the separator
_SAMPLE_ROWS = 1000
_QUOTING = "A cell that holds the separator, a line break or a quote must be in quotes, with its own quotes doubled."


class _BadQuotes(ValueError):
    pass


class DelimitedTable(FileTable):
    plain_text = True
    advice = "The first row must name the columns: delete any title or notes above it."

    def __init__(self, file: TextIO, encoding: str | None) -> None:
        super().__init__(file)
        self._file, self._encoding = file, encoding
        csv.field_size_limit(MAX_CHARACTERS)
        named = _SEPARATOR_LINE.fullmatch(next(self._lines(), ""))
        self._skipped = 1 if named else 0
        self._quoted = True
        self.separator = named[1] if named else max(_SEPARATORS, key=self._fit)
        self._quoted = self.separator != "\t" or not self._quotes_are_text()
        _, header = next(self._records(self.separator), (0, []))
        self._spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # as in "id, text"
        _, header = next(self._records(self.separator, self._spaced), (0, []))
        self._names, self._width = self._read_header(header), len(header)
        if not named and (other := next((sign for sign in ";,|" if sign in "".join(header)), None)):
            self.advice += f" If its cells are separated by {other!r}, put the line sep={other} above the header."

        digest, columns, self.count = hashlib.sha256(), dict.fromkeys(self._names), 0
        for row in self:
            digest.update(json.dumps(row[:2]).encode())
            columns |= dict.fromkeys(row.cells)
            self.count += 1
        self.digest, self.columns = digest.hexdigest(), list(columns)
        if not self.count:
            raise ValueError(f"{self.name} has no rows. The first line names the columns, and the rows follow it.")

    def __iter__(self) -> Iterator[TableRow]:
        named, width = len(self._names), None
        for line, cells in itertools.islice(self._records(self.separator, self._spaced), 1, None):
            width = width or max(self._width, len(cells))  # some programs end each row but the header with a separator
            error = ""
            if not named <= len(cells) <= width or any(map(str.strip, cells[self._width :])):
                error = f"The row has {len(cells)} cell(s), and the header has {self._width}. {_QUOTING}"
            unnamed = {_unnamed(i): cell for i, cell in enumerate(cells[named:], named) if cell.strip()}
            yield TableRow(line, dict(zip(self._names, cells, strict=False)) | unnamed, error)

    def _fit(self, separator: str) -> tuple[bool, float]:
        """Whether the separator splits the header, and what share of the first rows it splits likewise."""
        widths = []
        with contextlib.suppress(_BadQuotes):
            for _, cells in itertools.islice(self._records(separator, spaced=separator != "\t"), _SAMPLE_ROWS):
                widths.append(len(cells))
            return (widths[0] > 1, widths.count(widths[0]) / len(widths)) if widths else (False, 0)
        return bool(widths) and widths[0] > 1, 0

    def _quotes_are_text(self) -> bool:
        """Many programs write TSV without quoting. There every line is a whole row, which quoting would spoil."""
        lines = itertools.islice(self._lines(), self._skipped, None)
        tabs = {text.count("\t") for text in lines if text.strip()}
        if len(tabs) != 1 or 0 in tabs:
            return False
        try:
            joined = next((line for line, cells in self._records("\t") if "\t" in "".join(cells)), None)
        except _BadQuotes:
            return True
        if joined is None:
            return False
        warnings.warn(
            f"{self.name}, line {joined}: quotes would join cells, though each line is a whole row. So all quotes "
            "are read as text. If a cell does hold tabs, save the table as CSV.",
            stacklevel=1,
        )
        return True

    def _read_header(self, cells: list[str]) -> list[str]:
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        names = [name or _unnamed(position) for position, name in enumerate(names)]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(f"{self.name} has {count} columns named {name[:40]!r}. Rename them. {self.advice}")
        return names

    def _records(self, separator: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
        """The cells of each row that is not blank, with the line where it begins."""
        lines = itertools.islice(self._lines(), self._skipped, None)
        quote = '"' if self._quoted else None
        reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=spaced, strict=True)
        line = self._skipped + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) > MAX_COLUMNS and any(cells[MAX_COLUMNS:]):
                        raise csv.Error(f"more than {MAX_COLUMNS:,} cells")
                    yield line, cells
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:  # after which nothing tells where the next row begins
            raise _BadQuotes(f"{self.name}, line {line}: cannot read the row ({error}). {_QUOTING}") from None

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        for number, text in enumerate(iter(lambda: self._file.readline(MAX_CHARACTERS + 1), ""), 1):
            self.check_unchanged()
            if not is_utf8(text) or (number == 1 and "\0" in text):  # UTF-16 can be valid UTF-8
                raise ValueError(f"{self.name}, line {number}: {undecodable(self._encoding)}")
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"{self.name}, line {number}: longer than the limit of {MAX_CHARACTERS:,} characters.")
            yield text
        self.check_unchanged()


def _unnamed(position: int) -> str:
    return f"column {position + 1}"
