"""JSON Lines: an object on each line. A bad line spoils only its own row."""

import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from hf_ext.jobs.tables.table import MAX_CHARACTERS, MAX_COLUMNS, FileTable, TableRow
from hf_ext.jobs.text_files import is_utf8

_EXAMPLE = 'Write one object a line, like {"prompt": "Hello"}.'


class JsonLinesTable(FileTable):
    def __init__(self, file: TextIO, longest: int = MAX_CHARACTERS) -> None:
        super().__init__(file)
        self._file, self._longest, self.count = file, longest, 0
        digest = hashlib.sha256()
        columns: dict[str, None] = {}
        for number, text in self._lines():
            digest.update(f"{number} {text}\n".encode(errors="surrogateescape"))
            columns |= dict.fromkeys(_read_row(number, text).cells)
            self.count += 1
            check_width(self.name, columns)
        self.digest, self.columns = digest.hexdigest(), list(columns)
        if not self.count:
            raise ValueError(f"{self.name} has no rows. {_EXAMPLE}")
        if not self.columns and (first := next(iter(self))).error:
            raise ValueError(
                f"No row of {self.name} can be used. Line {first.line}: {first.error} "
                "A table's name must end in .csv, .tsv, .xlsx or .parquet."
            )

    def __iter__(self) -> Iterator[TableRow]:
        return (_read_row(number, text) for number, text in self._lines())

    def _read_line(self) -> str:
        text = self._file.readline(self._longest + 1)
        self.check_unchanged()
        return text

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._file.seek(0)
        for number, text in enumerate(iter(self._read_line, ""), 1):
            if len(text.removesuffix("\n")) > self._longest:
                while (rest := self._read_line()) and not rest.endswith("\n"):
                    pass
                yield number, text
            elif text := text.removeprefix("\ufeff").strip():  # joining files leaves their marks inside
                yield number, text


def check_width(name: str, columns: Collection[str]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"{name} has more than {MAX_COLUMNS:,} different fields. Nest them in one.")


def _read_row(number: int, text: str) -> TableRow:
    try:
        return TableRow(number, _read_object(text))
    except ValueError as error:
        return TableRow(number, {}, str(error))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"The field {name[:40]!r} appears twice. Keep one.")
        fields[name] = value
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _read_object(text: str) -> dict[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The line is longer than the limit of {MAX_CHARACTERS:,} characters.")
    if not is_utf8(text):
        raise ValueError("The line is not UTF-8 text. Save the file as UTF-8.")
    try:
        fields = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"The line is not JSON ({error.msg}: column {error.colno}). {_EXAMPLE}") from None
    except RecursionError:
        raise ValueError("The line's JSON is nested too deeply.") from None
    if not isinstance(fields, dict):
        raise ValueError(f"The line is not a JSON object. {_EXAMPLE}")
    return fields
