"""A folder of text files. Each is a row, with its path as `id` and its contents as `text`."""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from hf_ext.jobs.access import Access
from hf_ext.jobs.tables.table import MAX_CHARACTERS, OLD_MAX_CHARACTERS, InputChanged, Table, TableRow, stamp_of
from hf_ext.jobs.text_files import is_text, open_text, undecodable
from hf_ext.watermark.keys import looks_like_key

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")  # which file managers leave behind
_KEY_BYTES = 4096  # no key file is longer


class FolderTable(Table):
    prompt_column, plain_text = "text", True

    def __init__(self, name: str, encoding: str | None, access: Access, stored_digest: str | None) -> None:
        self.find_files(name, encoding, access)
        self.columns = ["id", "text"]
        if stored_digest is not None and stored_digest == self._old_digest():
            self.digest = stored_digest  # its key files keep their rows, because the records have them
            self.count = len(self._stamps)
            return
        self.skip_keys()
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

    def find_files(self, name: str, encoding: str | None, access: Access) -> None:
        path = Path(name).absolute()
        self.name, self.folder, self._encoding = name, path if path.is_dir() else path.parent, encoding
        names = sorted(_paths(path, path, access)) if path.is_dir() else [path.name]
        self._stamps = {own: _stamp(self.folder / own) for own in names}
        if not names:
            raise ValueError(f"The folder {name} has no files.")
        self._keys = set(filter(self._holds_key, names))

    def _holds_key(self, name: str) -> bool:
        if (stamp := self._stamps[name]) is None or stamp[0] > _KEY_BYTES:
            return False
        return looks_like_key(name, (self.folder / name).read_text("utf-8-sig", "replace"))

    def skip_keys(self) -> None:
        for name in sorted(self._keys):
            warnings.warn(f"Skipping {Path(self.name, name)}, which looks like a watermark key.", stacklevel=1)
            del self._stamps[name]
        if not self._stamps:
            raise ValueError(f"{self.name} holds nothing but a watermark key.")

    def _old_digest(self) -> str:
        """What earlier releases stored. They took a key file for a text, and read only UTF-8."""
        digest = hashlib.sha256()
        for name, stamp in self._stamps.items():
            cells = {"id": name}
            if stamp is not None:
                with (self.folder / name).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
                    text = file.read(OLD_MAX_CHARACTERS + 1)
                cells |= {"text": text} if is_text(text) and len(text) <= OLD_MAX_CHARACTERS else {}
            digest.update(json.dumps(cells).encode())
        return digest.hexdigest()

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
        if name in self._keys:
            raise ValueError(f"{name} looks like a watermark key, so it is not read.")
        try:
            text = self._text(name)
        finally:
            if stamp_of(self.folder / name) != stamp:
                raise InputChanged(Path(self.name, name))
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"{name} is past the limit of {MAX_CHARACTERS:,} characters.")
        return text

    def _text(self, name: str) -> str:
        with open_text(self.folder / name, self._encoding, newline="") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if not is_text(text):
            raise ValueError(f"{name} is {undecodable(self._encoding)}")
        return text


def _paths(folder: Path, home: Path, access: Access, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The files under `folder`, which was reached through the folders `above`, and the links that lead nowhere."""
    above = *above, folder.resolve()
    for name in filter(_counts, os.listdir(folder)):
        path = folder / name
        # A link to a folder that this one was reached through, or to a parent of one, would lead round in circles.
        if path.is_dir() and any(passed.is_relative_to(path.resolve()) for passed in above):
            continue
        if path.is_symlink() and path.exists() and not access.allows(path, home):
            raise ValueError(
                f"{path} is a link to {path.resolve()}, outside the input's folder. Remove the link, "
                "or name the folder that it leads to with --allow-folder."
            )
        if path.is_file() or not path.exists():
            yield name
        elif path.is_dir():
            yield from (f"{name}/{inner}" for inner in _paths(path, home, access, above))


def _stamp(path: Path) -> tuple[int, int] | None:
    return stamp_of(path) if path.exists() else None


def _counts(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _LITTER
