"""The output file. It always holds the records of the input's first rows, in order, so it is its own checkpoint."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import filelock

from hf_ext.jobs.identity import LOADED, Identity, differences, digest
from hf_ext.jobs.records import Record, Tally, encode
from hf_ext.jobs.replacing import replacing

VERSION = 1
_JOB_FILE_START = '{"hf-ext job": '
_WAY_OUT = "Choose another --output, or delete the file to start again."
_SYNC_SECONDS = 1  # a kill loses nothing that was written; only a power cut loses what was not synced


def job_file_of(results: str | Path) -> Path:
    return Path(f"{Path(results).resolve()}.job")


def begun_job(name: str) -> Identity:
    """A first look, without the lock, at the job that would resume. `Results` reports what is wrong with its files."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.getsize(name) and isinstance(stored := json.loads(job_file_of(name).read_bytes()), dict):
            return stored
    return {}


@contextlib.contextmanager
def open_results(name: str) -> Iterator["Results"]:
    """Hold the output for this job alone. The system releases the lock when the process ends, however it ends."""
    if name == "-" or (os.path.exists(name) and not os.path.isfile(name)):
        raise ValueError(f"--output must be a file, which can be read again to resume, and {name} is not one.")
    path = Path(name).resolve()
    if not path.parent.is_dir():
        raise ValueError(f"The folder of --output {name} does not exist. Create it first.")
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx") and not begun_job(name):
        raise ValueError(
            f"--output holds JSON Lines, which no program would expect in {name}. End its name in .jsonl, "
            "and make the table afterwards with `hf-ext export`."
        )
    try:
        lock = filelock.FileLock(f"{path}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"Another job is writing {name}. Wait for it, or choose another --output.") from None
    with lock, contextlib.ExitStack() as files:
        yield Results(name, path, files)


class Results:
    """Call `check` as early as possible, `begin` once the model is known, then `append`, and `finish`."""

    def __init__(self, name: str, path: Path, files: contextlib.ExitStack) -> None:
        self._name, self._path, self._job_path, self._files = name, path, job_file_of(path), files
        self._head: Record = {}
        self._size, self._synced = 0, time.monotonic()
        self.tally = Tally()
        self.stored = self._read_job_file()

    def _read_job_file(self) -> Identity | None:
        """The job that the output belongs to, or `None` if it is empty."""
        text = self._job_path.read_text(errors="replace") if self._job_path.exists() else ""
        if not _JOB_FILE_START.startswith(text[: len(_JOB_FILE_START)]):
            raise ValueError(f"The job's settings belong in {self._job_path}, which holds something else. {_WAY_OUT}")
        if not (self._path.exists() and self._path.stat().st_size):
            return None
        try:
            stored = json.loads(text)
        except ValueError:
            raise ValueError(
                f"{self._name} exists, and is never overwritten. Resuming needs its {self._job_path.name}, "
                f"which is missing or damaged. {_WAY_OUT}"
            ) from None
        if stored.pop("hf-ext job") != VERSION:
            raise ValueError(f"{self._name} is in another version of the result format. {_WAY_OUT}")
        return stored

    def check(self, identity: Identity) -> None:
        """Refuse to add to another job's output.

        What comes from the model is compared only if both sides have it. `identity` lacks it until the model has
        loaded, and earlier releases stored only some of it.
        """
        if self.stored is None:
            return
        unknown = [name for name in LOADED if name not in identity or name not in self.stored]
        if names := differences(self.stored | dict.fromkeys(unknown), identity | dict.fromkeys(unknown)):
            raise self.refusal(names)

    def refusal(self, names: str) -> ValueError:
        return ValueError(
            f"Cannot resume {self._name}: it was started with a different {names}. Use the same as before "
            f"({self._job_path.name} lists the settings). {_WAY_OUT}"
        )

    def begin(self, identity: Identity, lines: Iterable[int]) -> None:
        """Start, or count what is there. `lines` has the line of each of the input's rows."""
        self.check(identity)
        self._head = {"version": VERSION, "job": digest(self.stored or identity)[:12]}
        if self.stored is not None:
            self._resume(lines)
        else:
            with _writing(self._job_path.name), self._job_path.open("wb") as file:
                file.write(encode({"hf-ext job": VERSION} | identity))
                file.flush()
                os.fsync(file.fileno())
        self._open()

    def _resume(self, lines: Iterable[int]) -> None:
        with self._path.open("rb") as file:
            for data, line in zip(file, itertools.chain(lines, [None]), strict=False):
                start = json.dumps(self._head | {"line": line})[:-1].encode() + b","
                if line and not data.endswith(b"\n") and start.startswith(data[: len(start)].rstrip(b"\0")):
                    os.truncate(self._path, self._size)  # a kill tore this record; a power cut may leave zeros instead
                    return
                try:
                    if line is None or not data.startswith(start):
                        raise ValueError
                    self.tally.add(json.loads(data))
                except (ValueError, KeyError):
                    raise ValueError(
                        f"Cannot resume {self._name}: its line {self.tally.rows + 1} is not what this job wrote there. "
                        f"If you edited the file, delete that line and all after it. {_WAY_OUT}"
                    ) from None
                self._size += len(data)

    def append(self, records: list[Record]) -> None:
        self._check_in_place()
        data = b"".join(encode(self._head | record) for record in records)
        with _writing(self._name):
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        self._size += len(data)
        for record in records:
            self.tally.add(record)

    def records(self) -> Iterator[Record]:
        with self._path.open("rb") as file:
            yield from map(json.loads, file)

    def replace(self, records: Mapping[int, Record]) -> None:
        """Put each record, given by its `line`, in place of the row's earlier one. This copies the whole file."""
        self._check_in_place()
        tally = Tally()
        self._file.close()  # Windows replaces no open file
        with replacing(self._path) as path, path.open("wb") as new, self._path.open("rb") as old:
            for data in old:
                if (record := json.loads(data))["line"] in records:
                    record = self._head | records[record["line"]]
                    data = encode(record)
                new.write(data)
                tally.add(record)
        self.tally, self._size = tally, self._path.stat().st_size
        self._open()

    def _open(self) -> None:
        with _writing(self._name):
            self._file = self._files.enter_context(self._path.open("ab", buffering=0))

    def finish(self) -> None:
        with _writing(self._name):
            os.fsync(self._file.fileno())
        self._check_in_place()

    def _check_in_place(self) -> None:
        """The file of this name must be the one that is open, with just what this job has written."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            found = None
        if found is None or not os.path.samestat(found, os.fstat(self._file.fileno())) or found.st_size != self._size:
            raise ValueError(
                f"{self._name} was moved, deleted or changed while the job ran. Put it back if you can, "
                "and run the same command again: it resumes from what the file then holds."
            )


@contextlib.contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"Cannot write {name}: {error.strerror or error}. The rows so far are kept. "
            "Fix that, and run the same command again to resume."
        ) from error
