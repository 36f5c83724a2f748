"""A JSON file that holds an array of rows. Unlike the other formats, it is read into memory."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from typing import TextIO

from hf_ext.jobs.tables.json_lines import DECODER, check_width
from hf_ext.jobs.tables.table import FileTable, TableRow
from hf_ext.jobs.text_files import is_utf8

_MAX_BYTES, _HEAD_CHARACTERS = 2**31, 2**16


def holds_array(file: TextIO) -> bool:
    """JSON Lines may begin with an array too, as a bad row. That one is whole on its line, and other lines follow."""
    file.seek(0)
    head = file.read(_HEAD_CHARACTERS).strip()
    return head.startswith("[") and not re.match(r"\[.*\]\s*\n\s*[\[{]", head)


class JsonArrayTable(FileTable):
    def __init__(self, file: TextIO) -> None:
        super().__init__(file)
        if os.fstat(file.fileno()).st_size > _MAX_BYTES:
            raise ValueError(f"{self.name} is past the limit of 2 GiB for an array. Write one object a line instead.")
        file.seek(0)
        if not is_utf8(text := file.read()):
            raise ValueError(f"{self.name} is not UTF-8 text, as JSON must be. Save the file as UTF-8.")
        try:
            self._items = DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{self.name}, line {error.lineno}: not JSON ({error.msg}: column {error.colno})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Cannot read {self.name}: {error}") from None
        self.digest, self.count = hashlib.sha256(text.encode()).hexdigest(), len(self._items)
        self.columns = list(dict.fromkeys(name for row in self for name in row.cells))
        check_width(self.name, self.columns)
        if not self.columns:
            raise ValueError(f'{self.name} has no rows. Write an array of objects, like [{{"prompt": "Hello"}}].')

    def __iter__(self) -> Iterator[TableRow]:
        for number, item in enumerate(self._items, 1):
            yield (
                TableRow(number, item) if isinstance(item, dict) else TableRow(number, {}, "The row is not an object.")
            )
