"""When a job resumes, run again the rows whose records may be out of date."""

import contextlib
import time
from collections.abc import Callable, Iterator

from hf_ext.jobs.access import MayPassLater
from hf_ext.jobs.media import digest_files
from hf_ext.jobs.records import Record
from hf_ext.jobs.results import Results
from hf_ext.jobs.rows import InputRow, InputRows

_SAVE_SECONDS = 60  # each save copies the whole output


def indexes_to_retry(rows: InputRows, results: Results) -> set[int]:
    """The rows whose failure may be over, and those whose files have changed."""
    if not (results.tally.to_retry or results.tally.with_media):
        return set()
    return {
        index
        for index, (record, row) in enumerate(zip(results.records(), rows.table, strict=False))
        if record.get("retry") or (record.get("media") and _has_other_files(rows.read(index, row), record["media"]))
    }


def _has_other_files(row: InputRow, digest: str) -> bool:
    """An answer is kept if its files are gone, or can no longer be read."""
    with contextlib.suppress(MayPassLater):
        return digest_files(row.prompt) not in (None, digest)
    return False


@contextlib.contextmanager
def replacing_records(results: Results) -> Iterator[Callable[[list[Record]], None]]:
    """Yield a function that saves records in place of their rows' earlier ones."""
    waiting: dict[int, Record] = {}
    saved = time.monotonic()

    def flush() -> None:
        nonlocal waiting, saved
        ready, waiting = waiting, {}
        if ready:
            results.replace(ready)
        saved = time.monotonic()

    def save(records: list[Record]) -> None:
        waiting.update((record["line"], record) for record in records)
        if time.monotonic() - saved > _SAVE_SECONDS:
            flush()

    try:
        yield save
    finally:
        flush()
