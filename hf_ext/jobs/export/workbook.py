"""Write an `.xlsx` sheet, in which text stays text."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter

from hf_ext.jobs.export.writers import CELL_CHARACTERS, cell_text, excel_length
from hf_ext.jobs.tables.table import MAX_COLUMNS
from hf_ext.jobs.tables.workbook import TypedText, continuation

_EXACT_DIGITS = 15
# What XML cannot hold is written as _x001B_, so text that begins like that is escaped too.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_MARKED = PatternFill("solid", fgColor="FFE699")

SheetRows = Callable[[], Iterable[tuple[Sequence[Any], Collection[int]]]]


def write_workbook(path: Path, header: Sequence[str], rows: SheetRows) -> None:
    """`rows` is called twice. Each row comes with the indices of its values to highlight."""
    widths = _widths(header, rows)
    names = [continuation(name, part) for name, width in zip(header, widths, strict=True) for part in range(width)]
    if len(names) > MAX_COLUMNS:
        raise ValueError(f"A sheet holds only {MAX_COLUMNS:,} columns. Write a .csv file instead.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for place, name in enumerate(names, 1):
        sheet.column_dimensions[get_column_letter(place)].width = min(40, max(18, len(name) + 4))
    titles = [_cell(sheet, name) for name in names]
    for title in titles:
        title.font = Font(bold=True)
    sheet.append(titles)
    height = 1
    for values, marked in rows():
        cells = []
        for index, (value, width) in enumerate(zip(values, widths, strict=True)):
            own = [_cell(sheet, part) for part in _parts(value)]
            if index in marked:
                own[0].fill = _MARKED
            cells += own + [None] * (width - len(own))
        sheet.append(cells)
        height += 1
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(names))}{height}"
    book.save(path)


def _widths(header: Sequence[str], rows: SheetRows) -> list[int]:
    """How many cells each column's longest value needs."""
    widths = [1] * len(header)
    for values, _ in rows():
        widths = [max(width, len(_parts(value))) for width, value in zip(widths, values, strict=True)]
    for name, width in zip(header, widths, strict=True):
        if width > 1:
            warnings.warn(
                f"Text in {name!r} is past Excel's {CELL_CHARACTERS:,} characters for a cell, "
                f"so it goes on in {continuation(name, 1)!r}.",
                stacklevel=1,
            )
    return widths


def _parts(value: Any) -> list[Any]:
    """A value that a cell holds exactly, or else its text, in pieces that fit."""
    is_exact = type(value) is int and abs(value) < 10**_EXACT_DIGITS
    if is_exact or isinstance(value, bool | TypedText) or (type(value) is float and abs(value) < 1e308):
        return [value]
    text, start, parts = cell_text(value), 0, []
    while start < len(text):
        part = text[start : start + CELL_CHARACTERS]
        while (excess := excel_length(part) - CELL_CHARACTERS) > 0:
            part = part[: -((excess + 1) // 2)]
        parts.append(part)
        start += len(part)
    return parts or [None]


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, TypedText):
        cell = WriteOnlyCell(sheet, value.value)
        cell.number_format = value.number_format
        return cell
    if not isinstance(value, str):
        return WriteOnlyCell(sheet, value)
    cell = WriteOnlyCell(sheet, "")
    # Set in the usual way, the text would be taken for a formula, or cut at a length that counts its escapes.
    cell._value = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", value)
    cell.quotePrefix = value.startswith(("=", "+", "-", "@"))  # so that editing it runs nothing either
    return cell
