"""Turn rows into records, so that no row can bring down another."""

import dataclasses
import functools
import tempfile
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from accelerate.utils.memory import clear_device_cache

from hf_ext.devices import out_of_memory
from hf_ext.grammar.errors import GrammarError
from hf_ext.jobs.downloads import downloaded
from hf_ext.jobs.media import digest_files, sources_of
from hf_ext.jobs.records import Record
from hf_ext.jobs.rows import InputRow
from hf_ext.jobs.schedule import RUN_BATCHES
from hf_ext.wording import for_command

_Item = TypeVar("_Item")
_DOWNLOADS = 8  # at a time


class Method(Protocol[_Item]):
    """What a command does with rows, on a loaded model. An item is a row that is ready to run."""

    batch_size: int
    memory_advice: str  # for a row that does not fit alone

    def read(self, rows: list[InputRow]) -> list[_Item | str]:
        """Each row's item, or what is wrong with it, in the command's words."""

    def run(self, items: list[_Item], batch_size: int) -> Iterator[tuple[int, Record]]:
        """Yield each item's place in the list and its record's fields, as they finish."""

    def failure(self, error: str) -> Record:
        """The fields of a row that could not run."""

    def probe(self) -> None:
        """Run a prompt that cannot be at fault, to tell a bad job from a bad row."""

    def free_memory(self) -> None: ...


class Worker(Generic[_Item]):
    """One process's model."""

    def __init__(self, method: Method[_Item], batch_size: int | None) -> None:
        self._method = method
        self.batch_size = self._fitting = batch_size or method.batch_size
        self._good_rows = 0
        method.probe()

    def problems(self, rows: list[InputRow]) -> list[str]:
        """What is wrong with each row's prompt and options, or "". Nothing runs."""
        return [item if isinstance(item, str) else "" for item in self._method.read(rows)]

    def __call__(self, rows: list[InputRow]) -> Iterator[tuple[int, Record]]:
        if not any(sources_of(row.prompt) for row in rows):
            yield from self._records(rows)
            return
        with tempfile.TemporaryDirectory() as folder:
            pool = ThreadPoolExecutor(_DOWNLOADS)
            try:
                rows = list(pool.map(functools.partial(_with_media, Path(folder)), rows))
            finally:
                pool.shutdown(cancel_futures=True)
            yield from self._records(rows)

    def _records(self, rows: list[InputRow]) -> Iterator[tuple[int, Record]]:
        usable, ready = [row for row in rows if not row.error], []
        yield from (_record(row, self._method.failure(row.error)) for row in rows if row.error)
        for row, item in zip(usable, self._method.read(usable), strict=True):
            if isinstance(item, str):
                yield _record(row, self._method.failure(item))
            else:
                ready.append((row, item))
        # After a failure, the rows that were under way run apart from the rest, and so on until one is to blame.
        groups = [ready]
        while groups:
            group, most = groups.pop(), RUN_BATCHES * self._fitting
            if len(group) > most:
                groups += [group[most:], group[:most]]
            elif group and (left := (yield from self._attempt(group))):
                cut = min(self._fitting, (len(left) + 1) // 2)
                groups += [left[cut:], left[:cut]]

    def _attempt(
        self, group: list[tuple[InputRow, _Item]]
    ) -> Generator[tuple[int, Record], None, list[tuple[InputRow, _Item]]]:
        """Yield records until something fails, and return the rows that need another attempt."""
        size, left = min(self._fitting, len(group)), dict(enumerate(group))
        try:
            for place, fields in self._method.run([item for _, item in group], size):
                self._good_rows += 1
                yield _record(left.pop(place)[0], fields)
        except Exception as error:
            if too_big := out_of_memory(error):
                problem = f"Out of memory, even alone. {self._method.memory_advice}"
            elif any(_may_cause(row, error) for row, _ in left.values()):
                problem = for_command(error)
            else:
                raise
        else:
            # One long prompt must not slow the whole job, nor each run pay for a failed attempt.
            if self._good_rows >= RUN_BATCHES * self._fitting:
                self._fitting, self._good_rows = min(2 * self._fitting, self.batch_size), 0
            return []
        if too_big:  # only out here has the traceback let go of the tensors
            self._shrink(size)
        if len(group) > 1:
            return list(left.values())
        self._method.probe()  # if nothing runs, stop: the row is not to blame
        for row, _ in left.values():  # more memory may be free next time
            yield _record(dataclasses.replace(row, retry=too_big), self._method.failure(problem))
        return []

    def _shrink(self, tried: int) -> None:
        self._method.free_memory()
        clear_device_cache(garbage_collection=True)
        if tried > 1:
            self._fitting, self._good_rows = (tried + 1) // 2, 0
            warnings.warn(f"Out of memory with a batch of {tried}, so trying {self._fitting}.", stacklevel=1)


def _may_cause(row: InputRow, error: Exception) -> bool:
    """A row's own options and its media can prove bad only as it runs. Other errors are the job's."""
    if isinstance(row.prompt, dict):  # transformers checks few of its options, and then fails in any way
        return not isinstance(error, ImportError)
    return isinstance(error, ValueError if sources_of(row.prompt) else GrammarError)


def _with_media(folder: Path, row: InputRow) -> InputRow:
    try:
        return downloaded(dataclasses.replace(row, media=digest_files(row.prompt)), folder)
    except ValueError as error:
        return row.failed(error)


def _record(row: InputRow, fields: Record) -> tuple[int, Record]:
    notes = {"retry": row.retry, "media": row.media, "unread_pages": row.unread_pages}
    return row.index, {"line": row.line, "id": row.id} | fields | {name: note for name, note in notes.items() if note}
