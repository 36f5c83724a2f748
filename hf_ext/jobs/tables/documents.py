"""A folder of documents: text, PDF, Word and HTML files. Each is a row, whose text is read only when needed."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

from hf_ext.extras import import_extra
from hf_ext.jobs.access import Access
from hf_ext.jobs.tables.folder import FolderTable
from hf_ext.jobs.tables.table import MAX_CHARACTERS, TableRow

_CONVERTERS = {".pdf": "PdfConverter", ".docx": "DocxConverter"} | dict.fromkeys(
    [".html", ".htm", ".xhtml"], "HtmlConverter"
)
_OTHER_FORMATS = (".doc", ".rtf", ".odt", ".pages")
# Markdown's own marks would end up inside the values.
_AS_PLAIN_TEXT = {
    "escape_asterisks": False,
    "escape_underscores": False,
    "sup_symbol": " ",
    "strip": ["a", "b", "strong", "em", "i", "img", "code"],
}


def is_document(name: str) -> bool:
    return Path(name).suffix.lower() in (*_CONVERTERS, *_OTHER_FORMATS, ".txt", ".md")


class DocumentFolder(FolderTable):
    """`name` may also be one document."""

    def __init__(self, name: str, encoding: str | None, access: Access) -> None:
        self.find_files(name, encoding, access)
        self.skip_keys()
        self.scanned_pages: dict[str, list[int]] = {}  # of the PDFs that have been read
        self._stamps = {
            path: stamp for path, stamp in self._stamps.items() if not Path(path).name.startswith("~$")
        }  # Word's locks
        self.columns, self.count, digest = ["id"], len(self._stamps), hashlib.sha256()
        for path, stamp in self._stamps.items():
            digest.update(path.encode(errors="surrogateescape") + b"\0")
            if stamp is not None:
                with (self.folder / path).open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        self.digest = digest.hexdigest()
        if any(Path(path).suffix.lower() in _CONVERTERS for path in self._stamps):
            self._converters = import_extra("markitdown.converters", "documents", "Reading PDF, Word and HTML files")

    def __iter__(self) -> Iterator[TableRow]:
        return (TableRow(number, {"id": name}) for number, name in enumerate(self._stamps, 1))

    def _text(self, name: str) -> str:
        suffix = Path(name).suffix.lower()
        if suffix in _OTHER_FORMATS:
            raise ValueError(f"{name} is in a format that cannot be read. Save it as .docx or PDF.")
        if suffix not in _CONVERTERS:
            return super()._text(name)
        from markitdown import StreamInfo

        logging.getLogger("pdfminer").setLevel(logging.ERROR)  # it remarks on every odd font
        try:
            with (self.folder / name).open("rb") as file:
                converter = getattr(self._converters, _CONVERTERS[suffix])()
                text = converter.convert(file, StreamInfo(extension=suffix), **_AS_PLAIN_TEXT).markdown
        except Exception as error:  # each parser has its own
            reason = f"{type(error).__name__}: {error}"
            raise ValueError(f"{name} cannot be read. It may be damaged or need a password. ({reason:.200})") from None
        if suffix == ".pdf":
            if not text.strip():
                raise ValueError(f"{name} has no text: it seems to be a scanned PDF. Run OCR on it first.")
            self.scanned_pages[name] = _scanned_pages(self.folder / name)
        return text[: MAX_CHARACTERS + 1]


def _scanned_pages(path: Path) -> list[int]:
    import pdfplumber

    with pdfplumber.open(path) as pdf:
        return [page.page_number for page in pdf.pages if page.images and not page.chars]
