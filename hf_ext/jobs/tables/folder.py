"""A folder of text files. Each is a row, with its path as `id` and its contents as `text`."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from hf_ext.jobs.tables.table import MAX_CHARACTERS, InputChanged, Table, TableRow, is_utf8, stamp_of

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")  # which file managers leave behind


class FolderTable(Table):
    prompt_column, plain_text = "text", True

    def __init__(self, name: str) -> None:
        self.find_files(name)
        self.columns = ["id", "text"]
        digest, has_text = hashlib.sha256(), False
        for row in self:
            digest.update(json.dumps(row.cells).encode())
            has_text = has_text or bool(row.cells.get("text"))
        self.digest, self.count = digest.hexdigest(), len(self._stamps)
        if not has_text and any(path.endswith(".parquet") for path in self._stamps):
            raise ValueError(
                f"{name} holds Parquet files, and a folder is read as text files. Give one of them as --input, "
                "or join them into one."
            )

    def find_files(self, name: str) -> None:
        path = Path(name).absolute()
        self.name, self.folder = name, path if path.is_dir() else path.parent
        names = sorted(_paths(path)) if path.is_dir() else [path.name]
        self._stamps = {own: _stamp(self.folder / own) for own in names}
        if not names:
            raise ValueError(f"The folder {name} has no files.")

    def __iter__(self) -> Iterator[TableRow]:
        for number, name in enumerate(self._stamps, 1):
            try:
                yield TableRow(number, {"id": name, "text": self.text_of(name)})
            except InputChanged:
                raise
            except ValueError as error:
                yield TableRow(number, {"id": name}, str(error))

    def text_of(self, name: str) -> str:
        """Raises `ValueError` if this file has none."""
        if (stamp := self._stamps[name]) is None:
            raise ValueError(f"{name} is a link to a file that does not exist.")
        try:
            text = self._text(name)
        finally:
            if stamp_of(self.folder / name) != stamp:
                raise InputChanged(Path(self.name, name))
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{name} is past the limit of {MAX_CHARACTERS:,} characters.")
        return text

    def _text(self, name: str) -> str:
        with (self.folder / name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if not is_utf8(text) or "\0" in text:
            raise ValueError(f"{name} is not UTF-8 text. Save it as plain text in UTF-8.")
        return text


def _paths(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files under `folder`, which was reached through the folders `above`, and the links that lead nowhere."""
    above = *above, folder.resolve()
    for name in filter(_counts, os.listdir(folder)):
        path = folder / name
        if path.is_file() or not path.exists():
            yield name
        # A link to a folder that this one was reached through, or to a parent of one, would lead round in circles.
        elif path.is_dir() and not any(passed.is_relative_to(path.resolve()) for passed in above):
            yield from (f"{name}/{inner}" for inner in _paths(path, above))


def _stamp(path: Path) -> tuple[int, int] | None:
    return stamp_of(path) if path.exists() else None


def _counts(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER
