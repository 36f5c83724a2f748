"""Write an `.xlsx` sheet, in which text stays text."""

import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font, PatternFill
from openpyxl.utils import get_column_letter

from hf_ext.jobs.export.writers import cell_text

_MOST_CHARACTERS, _MOST_ROWS, _EXACT_DIGITS = 32_767, 1_048_576, 15
# What XML cannot hold is written as _x001B_, so text that looks like that is escaped too.
_TO_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MARKED = PatternFill("solid", fgColor="FFE699")


def write_workbook(path: Path, header: Sequence[str], rows: Iterable[tuple[Sequence[Any], Collection[int]]]) -> None:
    """Each row comes with the indices of its cells to highlight."""
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for place, name in enumerate(header, 1):
        sheet.column_dimensions[get_column_letter(place)].width = min(40, max(18, len(name) + 4))
    titles = [_cell(sheet, name, name, 1) for name in header]
    for title in titles:
        title.font = Font(bold=True)
    sheet.append(titles)
    line = 1
    for line, (values, marked) in enumerate(rows, 2):
        if line > _MOST_ROWS:
            raise ValueError(f"A sheet holds only {_MOST_ROWS:,} rows. Write a .csv or .parquet file instead.")
        cells = [_cell(sheet, value, name, line) for value, name in zip(values, header, strict=True)]
        for index in marked:
            cells[index].fill = _MARKED
        sheet.append(cells)
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(header))}{line}"
    book.save(path)


def _cell(sheet: Any, value: Any, column: str, line: int) -> Any:
    is_exact = type(value) is int and abs(value) < 10**_EXACT_DIGITS
    if (
        value is None
        or value == ""
        or isinstance(value, bool)
        or is_exact
        or (type(value) is float and abs(value) < 1e308)
    ):
        return WriteOnlyCell(sheet, None if value == "" else value)
    text = _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", cell_text(value))
    if len(text) > _MOST_CHARACTERS:
        warnings.warn(
            f"{column!r} in row {line} is cut to a cell's limit of {_MOST_CHARACTERS:,} characters.", stacklevel=1
        )
    cell = WriteOnlyCell(sheet, text[:_MOST_CHARACTERS])
    cell.data_type, cell.quotePrefix = (
        "s",
        text.startswith(("=", "+", "-", "@")),
    )  # so that editing it runs nothing either
    return cell
