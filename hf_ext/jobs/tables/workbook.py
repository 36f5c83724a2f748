"""An `.xlsx` workbook with one sheet of data. Its cells are read as text, as a CSV's are."""

import datetime
import hashlib
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.utils.exceptions import InvalidFileException
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from hf_ext.jobs.tables.table import FileTable, TableRow

_MAX_UNPACKED = 2**31  # bytes
_CONTINUATION = re.compile(r"(.*) \(continued [0-9]+\)", re.DOTALL)


def continuation(name: str, part: int) -> str:
    """The name of the column that holds this part, from 0, of text that is too long for one cell."""
    return f"{name} (continued {part})" if part else name


class TypedText(str):
    """The text of a number, a date or a truth value. Written to a workbook, it is that value again."""

    value: Any
    number_format: str


class _Sheet(NamedTuple):
    """openpyxl reads either the values that formulas last gave, or the formulas."""

    values: Any
    formulas: Any


class WorkbookTable(FileTable):
    plain_text = True

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED:
                raise ValueError(f"{self.name} unpacks to more than the limit of 2 GiB. Save it as CSV.")
            sheets = list(map(_Sheet, _worksheets(file, data_only=True), _worksheets(file, data_only=False)))
        except (zipfile.BadZipFile, InvalidFileException, KeyError, SyntaxError):
            raise ValueError(f"{self.name} is not a workbook, or it is damaged or needs a password.") from None
        filled = [sheet for sheet in sheets if sheet.values.sheet_state == "visible" and next(_lines(sheet), None)]
        if len(filled) != 1:
            titles = ", ".join(repr(sheet.values.title) for sheet in filled) or "none"
            raise ValueError(
                f"{self.name} must have one sheet with data, and has {titles}. Save the one to use by itself."
            )
        self._sheet, widths = filled[0], [_width(cells) for _, cells in _lines(filled[0])]
        line, header = next(_lines(self._sheet))
        if sum(bool(name.strip()) for name in header) == 1 < max(widths):
            raise ValueError(f"{self.name}, row {line}: this seems to be a title. Delete what stands above the header.")
        header = (header + [""] * max(widths))[: max(widths)]
        names = [name.strip() or f"column {place}" for place, name in enumerate(header, 1)]
        [(commonest, times)] = Counter(names).most_common(1)
        if times > 1:
            raise ValueError(f"{self.name} has two columns named {commonest[:80]!r}. Rename one.")
        self._owners: list[str] = []  # for each of the sheet's columns, the table's
        for name in names:
            continued = _CONTINUATION.fullmatch(name)
            self._owners.append(continued[1] if continued and [continued[1]] == self._owners[-1:] else name)
        self.columns, self.count = list(dict.fromkeys(self._owners)), len(widths) - 1
        if not self.count:
            raise ValueError(f"{self.name} has a header and no rows.")

    def __iter__(self) -> Iterator[TableRow]:
        lines = _lines(self._sheet)
        next(lines)
        for line, texts in lines:
            self.check_unchanged()
            cells = dict.fromkeys(self.columns, "")
            for name, text in zip(self._owners, texts, strict=False):
                if text:
                    cells[name] = cells[name] + text if cells[name] else text
            yield TableRow(line, cells)


class _EscapeKeepingReader(ExcelReader):
    def read_strings(self) -> None:
        """openpyxl's own deletes every "x005F_", after which an escape cannot be told from text that looks like one."""
        if (part := self.package.find(SHARED_STRINGS)) is None:
            return
        with self.archive.open(part.PartName[1:]) as file:
            for _, node in iterparse(file):
                if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                    self.shared_strings.append(Text.from_tree(node).content)
                    node.clear()


def _worksheets(file: io.BufferedReader, data_only: bool) -> list[Any]:
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
        reader = _EscapeKeepingReader(file, read_only=True, data_only=data_only)
        reader.read()
    for sheet in reader.wb.worksheets:
        sheet.reset_dimensions()  # which some writers state wrongly
    return reader.wb.worksheets


def _lines(sheet: _Sheet) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank."""
    formulas = enumerate(sheet.formulas.iter_rows(), 1)  # read only as far as needed
    for line, row in enumerate(sheet.values.iter_rows(), 1):
        if any(map(_lacks_value, row)):
            # pandas and openpyxl save any text that begins with "=" as a formula, which nothing has then computed.
            written = next(cells for number, cells in formulas if number == line)
            row = [other if _lacks_value(cell) else cell for cell, other in zip(row, written, strict=True)]
        if _width(texts := [_text(cell.value, cell.number_format) for cell in row]):
            yield line, texts


def _lacks_value(cell: Any) -> bool:
    return cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n"


def _width(texts: list[str]) -> int:
    return max((place for place, text in enumerate(texts, 1) if text.strip()), default=0)


def _text(value: Any, number_format: str) -> str:
    value = getattr(value, "text", value)  # of a formula for an array
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        text = TypedText(value.date().isoformat())
    elif type(value) is int and not number_format.strip("0"):  # an id shown as 007
        text = TypedText(str(value).zfill(len(number_format)))
    else:
        text = TypedText(value)
    text.value, text.number_format = value, number_format
    return text
