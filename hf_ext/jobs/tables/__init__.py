"""Read a job's input, of whichever format, as rows of named cells."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from hf_ext.jobs.tables.delimited import DelimitedTable
from hf_ext.jobs.tables.documents import DocumentFolder, is_document
from hf_ext.jobs.tables.folder import FolderTable
from hf_ext.jobs.tables.json_lines import JsonLinesTable
from hf_ext.jobs.tables.parquet import ParquetTable
from hf_ext.jobs.tables.table import Table

_UNREAD = {
    **dict.fromkeys([".xls", ".ods", ".numbers"], "a workbook of another kind. Save it as .xlsx, or as CSV in UTF-8"),
    **dict.fromkeys([".gz", ".zip", ".bz2", ".xz", ".zst"], "compressed. Unpack it first"),
}


@contextlib.contextmanager
def open_table(name: str, as_documents: bool = False, flag: str = "--input") -> Iterator[Table]:
    """The name's ending tells the format. Any that is not known means JSON Lines."""
    path, suffix = Path(name), Path(name).suffix.lower()
    if name == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        raise ValueError(
            f"{flag} must be a file or a folder, which can be read again to resume, and {name} is neither."
        )
    if not name or not path.exists():
        raise ValueError(f"{flag} {name} does not exist.")
    if as_documents and (path.is_dir() or is_document(name)):
        yield DocumentFolder(name)
    elif path.is_dir():
        yield FolderTable(name)
    elif suffix in _UNREAD:
        raise ValueError(f"{name} is {_UNREAD[suffix]}.")
    elif suffix in (".xlsx", ".xlsm"):
        from hf_ext.jobs.tables.workbook import WorkbookTable  # openpyxl is slow to import

        with open(name, "rb") as data:
            yield WorkbookTable(data)
    elif suffix in (".parquet", ".pq"):
        with open(name, "rb") as data:
            yield ParquetTable(data)
    else:
        delimited = suffix in (".csv", ".tsv") and not _begins_with_an_object(path)
        # A byte that is not UTF-8 is found later, when its line is known.
        with open(name, encoding="utf-8-sig", errors="surrogateescape", newline="" if delimited else None) as text:
            yield DelimitedTable(text) if delimited else JsonLinesTable(text)


def _begins_with_an_object(path: Path) -> bool:
    """The first release read JSON Lines under any name, and its jobs must resume."""
    with open(path, encoding="utf-8-sig", errors="replace") as text:
        return re.match(r'\s*\{\s*"', text.read(4096)) is not None
