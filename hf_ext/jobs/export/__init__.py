"""Join a job's results to its input, as one table."""

import functools
import itertools
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from hf_ext.jobs.access import Access
from hf_ext.jobs.export.columns import ColumnLayout
from hf_ext.jobs.export.writers import write_delimited, write_parquet
from hf_ext.jobs.identity import Identity, reads_documents
from hf_ext.jobs.records import Record
from hf_ext.jobs.replacing import replacing
from hf_ext.jobs.results import VERSION, job_file_of
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.tables.table import Table, TableRow

_SUFFIXES, _CSV_SEPARATORS = (".csv", ".tsv", ".parquet", ".xlsx"), (",", ";", "|")
_SHEET_ROWS = 1_048_575  # below the header


def export_table(results: str, source: str, target: str, separator: str | None, overwrite: bool) -> int:
    """Write a row for each of the input's, and return their number. The table appears whole or not at all."""
    check_target(target, separator, overwrite, [results, source])
    if not os.path.isfile(results):
        raise ValueError(f"There is no file {results}. Give the --output of a job.")
    stored = _identity_of(results)
    # Links are followed wherever they lead, since nothing is written unless they give just what the job read.
    with open_table(
        source,
        reads_documents(stored),
        encoding=stored.get("encoding"),
        access=Access(any_folder=True),
        stored_digest=stored["input"],
    ) as table:
        if stored["input"] != table.digest:
            raise ValueError(f"{results} was made from another input than {table.name}, or that has changed since.")
        check_size(target, table)
        layout = ColumnLayout(table.columns, joined_rows(table, results))
        header = [column.name for column in layout.columns]
        rows = functools.partial(joined_rows, table, results, layout.records)  # a running job has added more by now
        with replacing(target) as path:
            if target.lower().endswith(".parquet"):
                write_parquet(path, layout, rows(), table)
            elif target.lower().endswith(".xlsx"):
                from hf_ext.jobs.export.workbook import write_workbook  # openpyxl is slow to import

                write_workbook(path, header, lambda: ((layout.values(*pair), ()) for pair in rows()))
            else:
                values = itertools.starmap(layout.values, rows())
                write_delimited(path, header, values, separator_for(target, separator, table))
    if missing := table.count - layout.records:
        warnings.warn(
            f"The job is not complete: the last {missing} of {table.count} rows have no result.", stacklevel=1
        )
    return table.count


def check_target(target: str, separator: str | None, overwrite: bool, read: list[str]) -> None:
    path, suffix = Path(target).resolve(), Path(target).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"--output must end in .csv, .tsv, .xlsx or .parquet, which tells the format. Got {target}.")
    if separator is not None and (suffix != ".csv" or separator not in _CSV_SEPARATORS):
        raise ValueError("--separator is a comma, a semicolon or a bar, and applies only to a .csv file.")
    if not path.parent.is_dir():
        raise ValueError(f"The folder of --output {target} does not exist. Create it first.")
    for name in read:
        if path.is_relative_to(Path(name).resolve()):
            raise ValueError(f"--output would change {name}, which the job needs. Choose another.")
    if path.exists() and not (overwrite and path.is_file()):
        raise ValueError(f"{target} exists. Choose another --output, or pass --overwrite.")


def check_size(target: str, table: Table) -> None:
    if target.lower().endswith(".xlsx") and table.count > _SHEET_ROWS:
        raise ValueError(
            f"A sheet holds {_SHEET_ROWS:,} rows, and {table.name} has {table.count:,}. Write a .csv file."
        )


def separator_for(target: str, given: str | None, table: Table) -> str:
    """The input's own is the one that its user's spreadsheet expects."""
    if target.lower().endswith(".tsv"):
        return "\t"
    return given or (table.separator if table.separator in _CSV_SEPARATORS else ",")


def _identity_of(results: str) -> Identity:
    try:
        stored = json.loads(job_file_of(results).read_bytes())
        return stored | {"input": stored["input"]}
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(
            f"{results} needs its {job_file_of(results).name} beside it, to show which input it belongs to. "
            "That file is missing or damaged."
        ) from None


def joined_rows(table: Table, results: str, limit: int | None = None) -> Iterator[tuple[TableRow, Record | None]]:
    records = itertools.islice(_records(results), limit)
    for row, found in itertools.zip_longest(table, records):
        if found is not None and (row is None or found[1].get("line") != row.line):
            raise ValueError(f"{results}, line {found[0]}: not the record of the input's next row. Was it edited?")
        yield row, found and found[1]


def _records(results: str) -> Iterator[tuple[int, Record]]:
    with open(results, encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(file, 1):
            try:
                record = json.loads(text)
            except (ValueError, RecursionError):
                if not text.strip() or not text.endswith("\n"):  # a kill tore the last record
                    continue
                record = None
            if not isinstance(record, dict) or record.get("version") != VERSION:
                raise ValueError(f"{results}, line {number}: not a job's record of version {VERSION}. Was it edited?")
            yield number, record
