"""Write the joined rows for a spreadsheet, or exactly."""

import base64
import csv
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_ext.extras import import_extra
from hf_ext.jobs.export.columns import Column, ColumnLayout
from hf_ext.jobs.export.formulas import guarded
from hf_ext.jobs.records import Record
from hf_ext.jobs.tables.parquet import ParquetTable
from hf_ext.jobs.tables.table import Table, TableRow
from hf_ext.jobs.text_files import is_utf8

Rows = Iterator[tuple[TableRow, Record | None]]

CELL_CHARACTERS = 32_767  # Excel's limit
_CHUNK_ROWS, _GROUP_BYTES = 256, 2**25


def write_delimited(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], separator: str) -> None:
    # Excel needs the byte-order mark to read UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        for line, values in enumerate(itertools.chain([header], rows), 1):
            texts = [guarded(cell_text(value), separator) for value in values]
            writer.writerow(texts)
            for name, text in zip(header, texts, strict=True):
                if excel_length(text) > CELL_CHARACTERS:
                    warnings.warn(
                        f"{name!r} in row {line} is past Excel's {CELL_CHARACTERS:,} characters for a cell. The file "
                        "has all of it, but Excel will not. For Excel, write an .xlsx file.",
                        stacklevel=1,
                    )


def excel_length(text: str) -> int:
    """Excel counts an emoji as two characters."""
    return len(text) if text.isascii() else len(text.encode("utf-16-le", "surrogatepass")) // 2


def cell_text(value: Any) -> str:
    return "" if value is None else _json(value) if isinstance(value, list | dict | bool) else _text(value)


def _text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=_text)
    return text if is_utf8(text) else json.dumps(value, default=_text)


def write_parquet(path: Path, layout: ColumnLayout, rows: Rows, table: Table) -> None:
    """A Parquet input's columns are copied with their own types, and never pass through Python's."""
    arrow, parquet = (import_extra(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    copied = list(table.schema) if isinstance(table, ParquetTable) else []
    built = layout.columns[len(copied) :]
    types = [arrow.type_for_alias(column.arrow_type or "string") for column in built]
    types = [arrow.list_(t) if c.is_list and c.arrow_type else t for c, t in zip(built, types, strict=True)]
    schema = arrow.schema([*copied, *zip((column.name for column in built), types, strict=True)])
    sources = table.batches() if isinstance(table, ParquetTable) else itertools.repeat(None)

    with parquet.ParquetWriter(path, schema) as writer:
        group, size = [], 0
        for source in sources:
            count = _CHUNK_ROWS if source is None else source.num_rows
            if not (chunk := [layout.values(*pair) for pair in itertools.islice(rows, count)]):
                break
            values = list(zip(*chunk, strict=True))[len(copied) :]
            arrays = list(map(arrow.array, map(_stored, built, values), types))
            group.append(arrow.record_batch([*([] if source is None else source.columns), *arrays], schema=schema))
            size += group[-1].nbytes
            if size > _GROUP_BYTES:
                writer.write_table(arrow.Table.from_batches(group))
                group, size = [], 0
        writer.write_table(arrow.Table.from_batches(group, schema))


def _stored(column: Column, values: tuple[Any, ...]) -> list[Any]:
    return list(values) if column.arrow_type else [None if value is None else _json(value) for value in values]
