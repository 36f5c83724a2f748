"""An input's rows as documents."""

import dataclasses

from hf_ext.jobs.rows import InputRow, InputRows, Prompting
from hf_ext.jobs.tables.documents import DocumentFolder
from hf_ext.jobs.tables.table import Table, TableRow, find_column

AS_THEY_ARE = Prompting(raw=True, image_columns=())


class DocumentRows(InputRows):
    """A row's prompt is its document: a file, or the cell in `column`, as it was saved."""

    def __init__(self, table: Table, prompting: Prompting = AS_THEY_ARE, *, column: str | None) -> None:
        self.table, self.prompting = table, prompting
        self._columns = {name: found for name in ("id",) if (found := find_column(name, table.columns))}
        if isinstance(table, DocumentFolder):
            if column is not None:
                raise ValueError("--column applies to a table. In a folder, each file is a document.")
        elif column is not None:
            self.require(column, "--column")
            self._columns["text"] = self._columns[column]
        elif (found := find_column("text", table.columns)) is not None:
            self._columns["text"] = found
        else:
            raise ValueError(
                f'{table.name} has no column "text". {self.listing()} Name one with --column. {table.advice}'
            )

    def read(self, index: int, row: TableRow) -> InputRow:
        found = super().read(index, row)
        if not isinstance(self.table, DocumentFolder):
            return found
        return dataclasses.replace(found, unread_pages=tuple(self.table.scanned_pages.pop(row.cells["id"], ())))

    def _prompt(self, row: TableRow) -> str:
        if isinstance(self.table, DocumentFolder):
            return self.table.text_of(row.cells["id"])
        text = row.cells.get(self._columns["text"])
        if text is not None and text == text and not isinstance(text, str):
            raise ValueError(f"The document in {self._columns['text']!r} must be text, got {type(text).__name__}.")
        return text if isinstance(text, str) else ""
