"""The texts that `hf-ext detect` tests in one file: the whole of it, and each answer of a job's table."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_ext.cli.texts import read_text, shown
from hf_ext.jobs.export.formulas import unguarded
from hf_ext.jobs.export.writers import cell_text
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.tables.table import Table, find_column
from hf_ext.watermark.keys import looks_like_key

_TABLES = (".xlsx", ".xlsm", ".parquet", ".pq")
_DELIMITED = (".csv", ".tsv")
# `hf-ext export` puts "result." before a name that the job's input has too.
_CONTENT, _PARSED = re.compile(r"(result\.)*content"), re.compile(r"(result\.)*parsed(\..*)?")
_JOB_RECORD = re.compile(r'\{"version": [0-9]+, "job": ')
_MOST_POOLED = 1_000_000  # characters, which bounds the memory that a table's verdict takes


class Sample(NamedTuple):
    """`row` is None for a whole file. A table's rows are `pooled`, which finds a mark that each has too little of."""

    file: str
    text: str
    row: int | None = None
    pooled: bool = False

    @property
    def title(self) -> str:
        return shown(self.file) + ("" if self.row is None else f", row {self.row}")


def read_samples(name: str, columns: list[str], encoding: str | None) -> list[Sample]:
    suffix = Path(name).suffix.lower()
    if not columns and suffix not in _TABLES:
        text = read_text(name, encoding)
        if name != "-" and looks_like_key(name, text):  # as after `--key-file *.key`
            raise ValueError(f"{shown(name)} looks like a key, not a text. Put --key-file before each key file.")
        if name == "-" or not _holds_answers(text, suffix):
            return [Sample(name, text)]
    with open_table(name, flag="The table", encoding=encoding) as table:
        rows = list(
            _rows(name, table, [_column(table, column) for column in columns] or _answer_columns(table.columns))
        )
    return [Sample(name, "\n\n".join(row.text for row in rows)[:_MOST_POOLED], pooled=True), *rows]


def _holds_answers(text: str, suffix: str) -> bool:
    """Any other CSV or JSON Lines file may itself be what a model wrote."""
    if suffix not in _DELIMITED:
        return bool(_JOB_RECORD.match(text))
    header = [name.strip('" ').lower() for name in re.split(r"[,;|\t]", text.partition("\n")[0])]
    return any(_CONTENT.fullmatch(name) or _PARSED.fullmatch(name) for name in header)


def _answer_columns(columns: list[str]) -> list[str]:
    """A job's answer as the model wrote it, or else its fields, or else all that there is."""
    content = sorted((name for name in columns if _CONTENT.fullmatch(name.lower())), key=len)
    return content[-1:] or [name for name in columns if _PARSED.fullmatch(name.lower())] or columns


def _column(table: Table, name: str) -> str:
    if (found := find_column(name, table.columns)) is None:
        raise ValueError(f"{table.name} has no column {name!r}. It has {', '.join(table.columns):.300}.")
    return found


def _rows(name: str, table: Table, columns: list[str]) -> Iterator[Sample]:
    """Rows are numbered as a spreadsheet shows them, where the header is the first."""
    for number, row in enumerate(table, 2):
        if row.error:
            raise ValueError(f"{shown(name)}, line {row.line}: {row.error}")
        texts = [cell_text(row.cells.get(column)) for column in columns]
        if table.separator:
            texts = [unguarded(text, table.separator) for text in texts]
        yield Sample(name, "\n\n".join(filter(None, texts)), number if table.separator else row.line)
