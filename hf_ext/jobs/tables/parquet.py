"""Parquet, a few rows at a time."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from hf_ext.extras import import_extra
from hf_ext.jobs.tables.table import FileTable, TableRow

_BATCH_ROWS, _BUFFER_BYTES = 256, 2**20


class ParquetTable(FileTable):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {self.name}")
        digest = hashlib.sha256()
        while block := file.read(_BUFFER_BYTES):
            digest.update(block)
        with self._reading():
            # Without a buffer's size, a whole row group is read at once, and that may be the whole file.
            self._reader = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        self.schema = self._reader.schema_arrow
        self.digest, self.columns, self.count = digest.hexdigest(), self.schema.names, self._reader.metadata.num_rows
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"{self.name} has two columns of one name. Rename one.")
        if not self.count:
            raise ValueError(f"{self.name} has no rows.")

    def batches(self) -> Iterator[Any]:
        """The rows as Arrow's record batches, with the file's own types."""
        with self._reading():
            for group in range(self._reader.num_row_groups):
                for batch in self._reader.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    self.check_unchanged()
                    if batch.num_rows:
                        yield batch

    def __iter__(self) -> Iterator[TableRow]:
        rows = (cells for batch in self.batches() for cells in self._cells(batch))
        return (TableRow(number, cells) for number, cells in enumerate(rows, 1))

    def _cells(self, batch: Any) -> Iterator[dict[str, Any]]:
        columns = []
        with self._reading():
            for column in batch.columns:
                if column.type == "float32":  # widened directly, 1.1 would become 1.100000023841858
                    column = column.cast("string").cast("float64")
                try:
                    columns.append(column.to_pylist())
                except (ValueError, OverflowError):  # Python's times have no nanoseconds, and end at the year 9999
                    columns.append(column.cast("string").to_pylist())
        return (dict(zip(self.columns, values, strict=True)) for values in zip(*columns, strict=True))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (ArrowException, OSError) as error:
            self.check_unchanged()
            raise ValueError(f"Cannot read {self.name} as Parquet: {error}") from None
