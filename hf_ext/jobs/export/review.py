"""The table that `hf-ext extract` ends in: the fields first, and then which of them to check."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_ext.extraction.results import cells_of, column_name
from hf_ext.jobs.export import joined_rows, separator_for
from hf_ext.jobs.export.workbook import write_workbook
from hf_ext.jobs.export.writers import write_delimited
from hf_ext.jobs.replacing import replacing
from hf_ext.jobs.tables.table import Table

SUFFIXES = (".csv", ".tsv", ".xlsx")


class ReviewTable:
    """`results` is the job's own file. A note beside that tells whether someone has edited the table since."""

    def __init__(self, target: str, overwrite: bool) -> None:
        self.target, self.results, self._overwrite = target, f"{target}.jsonl", overwrite
        self._note = Path(f"{self.results}.table")
        self.check_unedited()

    def check_unedited(self) -> None:
        if Path(self.target).exists() and not self._overwrite:
            is_ours = Path(self.target).is_file() and self._note.is_file() and self._note.read_text() == self._digest()
            if not is_ours:
                raise ValueError(
                    f"{self.target} exists, and is not as this job wrote it. Move it away, or pass --overwrite."
                )

    def _digest(self) -> str:
        with open(self.target, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def write(self, table: Table, columns: list[tuple[str, ...]], threshold: float, separator: str | None) -> int:
        """Return how many values are below `threshold`."""
        names = list(map(column_name, columns))
        ids = [name for name in table.columns if name.strip().casefold() == "id"]
        others = [name for name in table.columns if name not in ids]
        header = list(names)
        for name in ["check", *ids, "error", *(f"confidence.{name}" for name in names), *others]:
            while name.casefold() in map(str.casefold, header):
                name = f"input.{name}" if name in table.columns else f"result.{name}"
            header.append(name)

        def rows() -> Iterator[tuple[list[Any], list[int]]]:
            for row, record in joined_rows(table, self.results):
                assert record is not None
                values, confidences = zip(*cells_of(record["parsed"], record["confidence"], columns), strict=True)
                unread = ", ".join(map(str, record.get("unread_pages", ())))  # which may hold better values
                error = record["error"] or (unread and f"Scanned pages were not read: {unread}.")
                doubtful = [
                    n for n, c in enumerate(confidences) if unread or not record["valid"] or c is None or c < threshold
                ]
                check = ", ".join(names[n] for n in doubtful) if record["valid"] else "failed"
                shown = [None if c is None or not record["valid"] else round(c, 3) for c in confidences]
                values = tuple(value.replace("\r\n", "\n") if isinstance(value, str) else value for value in values)
                yield (
                    [*values, check, *map(row.cells.get, ids), error, *shown, *map(row.cells.get, others)],
                    doubtful,
                )

        self.check_unedited()
        with replacing(self.target) as path:
            if self.target.lower().endswith(".xlsx"):
                write_workbook(path, header, rows)
            else:
                write_delimited(
                    path, header, (values for values, _ in rows()), separator_for(self.target, separator, table)
                )
        self._note.write_text(self._digest())
        return sum(len(doubtful) for _, doubtful in rows())
