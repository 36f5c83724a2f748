"""Read a job's input, of whichever format, as rows of named cells."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hf_ext.jobs.access import Access
from hf_ext.jobs.tables.delimited import DelimitedTable
from hf_ext.jobs.tables.documents import DocumentFolder, is_document
from hf_ext.jobs.tables.folder import FolderTable
from hf_ext.jobs.tables.json_array import JsonArrayTable, holds_array
from hf_ext.jobs.tables.json_lines import JsonLinesTable
from hf_ext.jobs.tables.parquet import ParquetTable
from hf_ext.jobs.tables.table import OLD_MAX_CHARACTERS, Table
from hf_ext.jobs.text_files import open_text

_UNREAD = {
    **dict.fromkeys([".xls", ".ods", ".numbers"], "a workbook of another kind. Save it as .xlsx or as CSV"),
    **dict.fromkeys([".gz", ".zip", ".bz2", ".xz", ".zst"], "compressed. Unpack it first"),
}
_OWN_FOLDER = Access()


@contextlib.contextmanager
def open_table(
    name: str,
    as_documents: bool = False,
    flag: str = "--input",
    *,
    encoding: str | None = None,
    access: Access = _OWN_FOLDER,
    stored_digest: str | None = None,
) -> Iterator[Table]:
    """The name's ending tells the format. Any that is not known means JSON, for which `encoding` has no say.

    `stored_digest` is that of a job begun on this input. If an earlier release counted its rows in another way, they
    are counted so again, to match the job's records.
    """
    path, suffix = Path(name), Path(name).suffix.lower()
    if name == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        raise ValueError(
            f"{flag} must be a file or a folder, which can be read again to resume, and {name} is neither."
        )
    if not name or not path.exists():
        raise ValueError(f"{flag} {name} does not exist.")
    if as_documents and (path.is_dir() or is_document(name)):
        yield DocumentFolder(name, encoding, access)
    elif path.is_dir():
        yield FolderTable(name, encoding, access, stored_digest)
    elif suffix in _UNREAD:
        raise ValueError(f"{name} is {_UNREAD[suffix]}.")
    elif suffix in (".xlsx", ".xlsm"):
        from hf_ext.jobs.tables.workbook import WorkbookTable  # openpyxl is slow to import

        with open(name, "rb") as data:
            yield WorkbookTable(data)
    elif suffix in (".parquet", ".pq"):
        with open(name, "rb") as data:
            yield ParquetTable(data)
    elif suffix in (".csv", ".tsv") and not _begins_with_an_object(path):
        with open_text(name, encoding, newline="") as text:
            yield DelimitedTable(text, encoding)
    else:
        with open_text(name, None) as text:
            yield _json_table(text, stored_digest)


def _json_table(text: TextIO, stored_digest: str | None) -> Table:
    if stored_digest is not None:
        with contextlib.suppress(ValueError):  # earlier releases read an array line by line too
            if (table := JsonLinesTable(text, OLD_MAX_CHARACTERS)).digest == stored_digest:
                return table
    return JsonArrayTable(text) if holds_array(text) else JsonLinesTable(text)


def _begins_with_an_object(path: Path) -> bool:
    """The first release read JSON Lines under any name, and its jobs must resume."""
    with open(path, encoding="utf-8-sig", errors="replace") as text:
        return re.match(r'\s*\{\s*"', text.read(4096)) is not None
