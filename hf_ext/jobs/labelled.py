"""The files of `--examples` and `--answers`: tables of answers, each for a text or for a row of the input."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from hf_ext.extraction.answers import read_answer
from hf_ext.extraction.evaluation import Prediction, Report, evaluate
from hf_ext.extraction.fields import Division
from hf_ext.extraction.results import column_name
from hf_ext.jobs.document_rows import DocumentRows
from hf_ext.jobs.export.formulas import unguarded
from hf_ext.jobs.records import Record
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.tables.table import Table, TableRow, find_column


class Labelled(NamedTuple):
    where: str  # its file and line
    id: str | None
    text: str | None
    answer: Any


def read_labelled(
    name: str, flag: str, division: Division, text_column: str | None, encoding: str | None
) -> list[Labelled]:
    """A row has its answer whole in `answer`, or else in a column for each field. Other columns are ignored."""
    with open_table(name, flag=flag, encoding=encoding) as table:
        fields = [column_name(keys) for keys in division.columns()]
        own = [column for column in table.columns if column not in fields]
        ids, texts, whole = (find_column(column, own) for column in ("id", text_column or "text", "answer"))
        ids, texts = ids or find_column("input.id", own), texts or find_column("text", own)
        columns = {} if whole else _field_columns(table, fields, flag)

        def read(row: TableRow) -> Labelled:
            if table.separator:  # it may be a corrected copy of a table that we wrote
                row = row._replace(cells={name: unguarded(text, table.separator) for name, text in row.cells.items()})
            where, cells = (
                f"{name}, line {row.line}",
                {field: row.cells.get(column) for field, column in columns.items()},
            )
            try:
                if row.error:
                    raise ValueError(row.error)
                answer = row.cells.get(whole) if whole else cells.get("value") if division.columns() == [()] else cells
                answer = read_answer(answer, division)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{where}: {error}") from None
            id_, text = (row.cells.get(column or "") for column in (ids, texts))
            return Labelled(where, None if id_ in (None, "") else str(id_).strip(), str(text) if text else None, answer)

        return list(map(read, table))


def _field_columns(table: Table, fields: list[str], flag: str) -> dict[str, str]:
    """JSON and Parquet may nest an object in one column."""
    columns = {}
    for field in fields:
        name = field if find_column(field, table.columns) else field.partition(".")[0]
        if (column := find_column(name, table.columns)) is None:
            raise ValueError(
                f"{flag} {table.name} has no column {field!r}. It needs one for each field, or else the whole "
                f'record in "answer". {table.advice}'
            )
        columns[name] = column
    return columns


class Matcher:
    """Finds the input's row that an answer is for: by its id, or else by its text."""

    def __init__(self, rows: DocumentRows) -> None:
        self._rows = rows

    @functools.cached_property
    def _ids(self) -> dict[str, list[int]]:
        """A file may be named without its ending."""
        column, found = find_column("id", self._rows.table.columns), dict[str, list[int]]()
        ids = [str(row.cells.get(column)).strip() for row in self._rows.table] if column else []
        for index, name in enumerate(ids):
            found.setdefault(name, []).append(index)
        stems: dict[str, list[int]] = {}
        for index, name in enumerate(ids):
            stems.setdefault(name.removesuffix(PurePosixPath(name).suffix), []).append(index)
        return stems | found

    @functools.cached_property
    def _texts(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for row in self._rows:
            found.setdefault(_fingerprint(str(row.prompt or "")), []).append(row.index)
        return found

    def index(self, item: Labelled) -> int:
        by_text = [] if item.text is None else self._texts.get(_fingerprint(item.text), [])
        if item.id is not None and len(by_id := self._ids.get(item.id.replace("\\", "/"), [])) == 1:
            if by_text and by_id[0] not in by_text:
                raise ValueError(f'{item.where}: its "id" and its "text" are those of different documents.')
            return by_id[0]
        if by_text:
            return by_text[0]
        raise ValueError(f'{item.where}: no single document of --input has this "id" or "text". Give one of those.')

    def texts(self, indices: Iterable[int]) -> dict[int, str]:
        wanted = set(indices)
        return {n: str(self._rows.read(n, row).prompt or "") for n, row in enumerate(self._rows.table) if n in wanted}


def _fingerprint(text: str) -> int:
    return hash(tuple(text.split()))


def example_pairs(examples: list[Labelled], division: Division, matcher: Matcher | None) -> list[tuple[str, Any]]:
    pairs = []
    for item in examples:
        if item.text is None and matcher is None:
            raise ValueError(f'{item.where}: an example needs its "text".')
        [text] = [item.text] if item.text or matcher is None else matcher.texts([matcher.index(item)]).values()
        try:
            division.check(item.answer)
        except ValueError as error:
            raise ValueError(f"{item.where}: the answer does not fit the schema: {error}") from None
        pairs.append((str(text).replace("\r\n", "\n").strip(), item.answer))
    return pairs


def answers_by_row(answers: list[Labelled], examples: list[tuple[str, Any]], matcher: Matcher) -> dict[int, Any]:
    """Without the documents that serve as examples, whose answers the model has seen."""
    found: dict[int, Any] = {}
    for item in answers:
        if found.setdefault(matcher.index(item), item.answer) != item.answer:
            raise ValueError(f"{item.where}: an earlier line gives another answer for the same document.")
    shown = {_fingerprint(text) for text, _ in examples}
    if seen := [index for index, text in matcher.texts(found if shown else ()).items() if _fingerprint(text) in shown]:
        warnings.warn(f"{len(seen)} of the answers are for documents in --examples, and are not scored.", stacklevel=1)
    if answers and len(seen) == len(found):
        raise ValueError("Every document of --answers is also in --examples. Check the answers of some others.")
    return {index: answer for index, answer in found.items() if index not in seen}


def score(records: Iterable[Record | None], answers: dict[int, Any], division: Division, max_error: float) -> Report:
    scored = {index: record for index, record in enumerate(records) if index in answers and record is not None}
    predictions = [
        Prediction(read_answer(record["parsed"], division), record["confidence"]) if record["valid"] else None
        for record in scored.values()
    ]
    return evaluate(predictions, [answers[index] for index in scored], max_error)
