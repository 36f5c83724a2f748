"""Turn a table's rows into prompts."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hf_ext.jobs.access import Access, MayPassLater
from hf_ext.jobs.chats import RowPrompt, as_prompt, read_messages
from hf_ext.jobs.media import image_sources, locate, sources_of, with_sources
from hf_ext.jobs.tables.table import InputChanged, Table, TableRow, find_column
from hf_ext.jobs.template import BRACES, Template

_IMAGE_COLUMNS = ("image", "images")
_ENDPOINTS = ("/chat/completions", "/completions")
_SAMPLE_COUNTS, _MOST_SAMPLES = ("n", "num_return_sequences", "num_beams"), 128  # OpenAI's limit
_LISTED = 30  # columns in a message


@dataclass(frozen=True)
class InputRow:
    """A row has a prompt, as `generate()` takes one, or else an error."""

    index: int  # among the rows, from 0
    line: int  # in the file, from 1
    id: str | float | None = None
    prompt: RowPrompt | None = None
    key_label: str | None = None
    quoted: str | None = None  # what quotes are spans of, if not the message
    error: str = ""
    retry: bool = False  # whether the error may be gone when the job resumes
    unread_pages: tuple[int, ...] = ()  # of a PDF, which are pictures with no text
    media: str | None = None  # the fingerprint of its files, taken just before it runs

    def failed(self, error: ValueError) -> "InputRow":
        return dataclasses.replace(self, prompt=None, error=str(error), retry=isinstance(error, MayPassLater))


@dataclass(frozen=True)
class Prompting:
    """The options that say how a row becomes a prompt."""

    system: str | None = None
    raw: bool = False
    template: Template | None = None
    image_columns: tuple[str, ...] | None = None  # None leaves the choice to `InputRows.unused_images`
    key_column: str | None = None
    quote_column: str | None = None
    access: Access = dataclasses.field(default_factory=Access)


class InputRows:
    """A table's prompts. A mistake that would fail every row raises here."""

    def __init__(self, table: Table, prompting: Prompting) -> None:
        self.table, self.prompting = table, prompting
        template = prompting.template
        # The table's name for each column that has a meaning.
        names = [table.prompt_column, "id", "custom_id", *([] if table.plain_text else ["messages", "body", "url"])]
        self._columns = {name: column for name in names if (column := find_column(name, table.columns)) is not None}
        for name in template.columns if template else ():
            self.require(name, "--template", BRACES if not name.replace(" ", "_").isidentifier() else "")
        for name in prompting.image_columns or ():
            self.require(name, "--image-column")
        if prompting.key_column is not None:
            self.require(prompting.key_column, "--key-column")
        if prompting.quote_column is not None:
            self.require(prompting.quote_column, "--quote-column")
        asks = self._columns.keys() & {table.prompt_column, "messages"} or self.have_requests
        if template is None and not asks:
            raise ValueError(
                f'{table.name} has no column "prompt". {self.listing()} '
                f'Say what to ask with --template, such as "Summarise: {{{table.columns[-1][:40]}}}". {table.advice}'
                if table.columns
                else f"The rows of {table.name} have no fields."
            )
        if template is not None and not template.columns and not (prompting.image_columns or self.unused_images()):
            raise ValueError(f"--template names no column, so all rows would be alike. {self.listing()} {BRACES}")
        if all(row.error for row in self):
            first = next(iter(self))
            raise ValueError(f"No row of {table.name} can be used. Line {first.line}: {first.error}")

    def require(self, name: str, flag: str, advice: str = "") -> None:
        column = find_column(name, self.table.columns)
        if column is None:
            raise ValueError(
                f"{flag} names the column {name[:80]!r}, which {self.table.name} does not have. "
                f"{self.listing()} {advice or self.table.advice}"
            )
        self._columns[name] = column

    def listing(self) -> str:
        names = [repr(name[:80]) for name in self.table.columns[:_LISTED]]
        return f"Its columns are: {', '.join(names)}{', ...' * (len(self.table.columns) > _LISTED)}."

    def unused_images(self) -> tuple[str, ...]:
        """The columns whose names say that they hold images, if no option says what to do with them."""
        prompting = self.prompting
        if prompting.image_columns is not None or prompting.raw:
            return ()
        found = (find_column(name, self.table.columns) for name in _IMAGE_COLUMNS)
        return tuple(column for column in found if column is not None and column not in self._columns.values())

    @property
    def have_requests(self) -> bool:
        return {"body", "custom_id"} <= self._columns.keys()

    def have_media(self) -> bool:
        if self.prompting.image_columns:
            return True
        return bool(self._columns.keys() & {"messages", "body"}) and any(sources_of(row.prompt) for row in self)

    def __iter__(self) -> Iterator[InputRow]:
        return (self.read(index, row) for index, row in enumerate(self.table))

    def read(self, index: int, row: TableRow) -> InputRow:
        name = None
        try:
            name = self._id(row)
            if row.error:
                raise ValueError(row.error)
            return InputRow(index, row.line, name, self._prompt(row), self._key_label(row), self._quoted(row))
        except InputChanged:
            raise
        except ValueError as error:
            return InputRow(index, row.line, name).failed(error)

    def _cell(self, row: TableRow, name: str) -> Any:
        """A cell's value, or None if it is empty: tables are exported with every column in every row."""
        value = row.cells.get(self._columns[name]) if name in self._columns else None
        if self.table.plain_text and value is not None:
            return value.replace("\r\n", "\n").replace("\r", "\n").strip() or None
        return value

    def _id(self, row: TableRow) -> str | float | None:
        names = (name for name in ("custom_id", "id") if self._cell(row, name) is not None)
        given = [row.cells[self._columns[name]] for name in names]
        value = given[0 if self._is_request(row) else -1] if given else None
        if isinstance(value, bool | list | dict | bytes) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError('"id" must be a string or a number.')
        return value if isinstance(value, int | float | None) else str(value)  # Parquet has dates and decimals

    def _is_request(self, row: TableRow) -> bool:
        return isinstance(self._cell(row, "body"), dict) and self._cell(row, "custom_id") is not None

    def _key_label(self, row: TableRow) -> str | None:
        if (name := self.prompting.key_column) is None:
            return None
        cell = self._cell(row, name)
        label = str(cell).strip()  # as `detect --labels` reads it, from a line of its own
        if type(cell) not in (str, int) or len(label.splitlines()) != 1:
            raise ValueError(f"The row needs a label for its key in {name!r}: one line of text, or a whole number.")
        return label

    def _quoted(self, row: TableRow) -> str | None:
        """The cell as it was saved, so that a quote's offsets count its characters."""
        if (name := self.prompting.quote_column) is None:
            return None
        if not isinstance(text := self._cell(row, name), str) or not text:
            raise ValueError(f"The row has no text to quote in {name!r}.")
        return row.cells[self._columns[name]]

    def _prompt(self, row: TableRow) -> RowPrompt:
        prompting = self.prompting
        cells = [self._cell(row, name) for name in prompting.image_columns or ()]
        images = image_sources(cells, self.table.folder, prompting.access)
        if prompting.template is not None:
            asked = self._filled(row, prompting.template, bool(images))
            return as_prompt(asked, prompting.system, prompting.raw, images)
        column = self.table.prompt_column
        text, messages = self._cell(row, column), self._cell(row, "messages")
        if text is None and messages is None and self._is_request(row):
            return self._request(row, images)
        if text is None and messages is None and self.table.plain_text:
            raise ValueError(f'"{column}" is empty.')
        if (text is None) == (messages is None):
            raise ValueError('A row needs exactly one of "prompt" and "messages". Or choose fields with --template.')
        if text is None:
            return as_prompt(self._chat(messages), prompting.system, prompting.raw, images)
        if not isinstance(text, str):
            raise ValueError('"prompt" must be a string. A chat goes in "messages".')
        if not text:
            raise ValueError('"prompt" is empty.')
        return as_prompt(text, prompting.system, prompting.raw, images)

    def _chat(self, value: object) -> list[dict[str, Any]]:
        return with_sources(read_messages(value), functools.partial(locate, self.table.folder, self.prompting.access))

    def _filled(self, row: TableRow, template: Template, has_image: bool) -> str:
        for name in template.columns:
            if self._columns[name] not in row.cells:
                raise ValueError(f"The row has no field {name!r}, which --template names.")
        texts = {name: _as_text(name, self._cell(row, name)) for name in template.columns}
        if not has_image and not any(map(str.strip, texts.values())) and (texts or self.prompting.image_columns):
            names = [*texts, *(self.prompting.image_columns or ())]
            raise ValueError(f"The row has nothing in {', '.join(map(repr, names))}.")
        return template.fill(texts)

    def _request(self, row: TableRow, images: list[str]) -> dict[str, Any]:
        """A line of an OpenAI batch file."""
        body, url = self._cell(row, "body"), self._cell(row, "url")
        if url is not None and not str(url).rstrip("/").endswith(_ENDPOINTS):
            raise ValueError(f"The row is for {str(url)[:80]}. Only /v1/chat/completions and /v1/completions can run.")
        if body.keys() & {"watermark", "watermarking_config"}:
            raise ValueError("A row cannot set the watermark. Use --key-file and --key-column.")
        if "assistant_early_exit" in body:  # transformers edits the model for it, and a failure leaves it so
            raise ValueError("A row cannot set assistant_early_exit. Leave it out.")
        if _sets_processor_kwargs(body):  # through which it could name any file or URL
            raise ValueError('A row cannot set processor_kwargs. Put its images, audio and video in "messages".')
        if any(type(count := body.get(name)) is int and count > _MOST_SAMPLES for name in _SAMPLE_COUNTS):
            raise ValueError(f"A row may ask for up to {_MOST_SAMPLES} samples or beams.")
        if body.get("messages") is not None:
            messages = self._chat(body["messages"])
            return body | {"messages": as_prompt(messages, self.prompting.system, self.prompting.raw, images)}
        if self.prompting.system is not None or images:
            raise ValueError('The row\'s "body" has no "messages", which --system and images need.')
        return body


def _sets_processor_kwargs(fields: object) -> bool:
    if not isinstance(fields, dict):
        return False
    inner = (fields.get(name) for name in ("chat_template_kwargs", "extra_body"))
    return fields.get("processor_kwargs") is not None or any(map(_sets_processor_kwargs, inner))


def _as_text(name: str, value: object) -> str:
    if isinstance(value, bytes):
        raise ValueError(f"{name!r} holds bytes, not text. For images, use --image-column.")
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    is_empty = value is None or (isinstance(value, float) and math.isnan(value))  # NaN is pandas' empty cell
    return "" if is_empty else str(value)
