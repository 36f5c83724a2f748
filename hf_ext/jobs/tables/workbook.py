"""An `.xlsx` workbook with one sheet of data. Its cells are read as text, as a CSV's are."""

import datetime
import hashlib
import io
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape
from openpyxl.utils.exceptions import InvalidFileException

from hf_ext.jobs.tables.table import FileTable, TableRow

_MAX_UNPACKED = 2**31  # bytes


class WorkbookTable(FileTable):
    plain_text = True

    def __init__(self, file: io.BufferedReader) -> None:
        super().__init__(file)
        self.digest = hashlib.file_digest(file, "sha256").hexdigest()
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED:
                raise ValueError(f"{self.name} unpacks to more than the limit of 2 GiB. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it does not know
                sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        except (zipfile.BadZipFile, InvalidFileException, KeyError, SyntaxError):
            raise ValueError(f"{self.name} is not a workbook, or it is damaged or needs a password.") from None
        filled = [sheet for sheet in sheets if sheet.sheet_state == "visible" and next(_lines(sheet), None)]
        if len(filled) != 1:
            titles = ", ".join(repr(sheet.title) for sheet in filled) or "none"
            raise ValueError(
                f"{self.name} must have one sheet with data, and has {titles}. Save the one to use by itself."
            )
        self._sheet, widths = filled[0], [len(cells) for _, cells in _lines(filled[0])]
        line, header = next(_lines(self._sheet))
        if sum(map(bool, header)) == 1 < max(widths):
            raise ValueError(f"{self.name}, row {line}: this seems to be a title. Delete what stands above the header.")
        header += [""] * (max(widths) - len(header))
        self.columns = [name.strip() or f"column {place}" for place, name in enumerate(header, 1)]
        self.count = len(widths) - 1
        [(commonest, times)] = Counter(self.columns).most_common(1)
        if times > 1:
            raise ValueError(f"{self.name} has two columns named {commonest[:80]!r}. Rename one.")
        if not self.count:
            raise ValueError(f"{self.name} has a header and no rows.")

    def __iter__(self) -> Iterator[TableRow]:
        lines = _lines(self._sheet)
        next(lines)
        for line, cells in lines:
            self.check_unchanged()
            yield TableRow(line, dict(zip(self.columns, cells + [""] * len(self.columns), strict=False)))


def _lines(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, without their trailing empty cells."""
    sheet.reset_dimensions()  # which some writers state wrongly
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_text(cell.value, cell.number_format) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield line, cells


def _text(value: Any, number_format: str | None) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if type(value) is int and number_format and not number_format.strip("0"):  # an id shown as 007
        return str(value).zfill(len(number_format))
    return "" if value is None else unescape(str(value))
