"""Run a batch job. The main process alone reads and writes the files, and lends rows to the others."""

import dataclasses
import functools
import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm
from transformers import PreTrainedModel

from hf_ext.jobs.chats import RowPrompt, as_prompt
from hf_ext.jobs.identity import Identity, describe, differences, reads_documents
from hf_ext.jobs.loading import Checkpoint, load_for_generation
from hf_ext.jobs.media import without_media
from hf_ext.jobs.precision import default_dtype
from hf_ext.jobs.processes import Processes, join_processes
from hf_ext.jobs.records import Record, Tally
from hf_ext.jobs.results import Results, begun_job, open_results
from hf_ext.jobs.retries import indexes_to_retry, replacing_records
from hf_ext.jobs.rows import InputRow, InputRows, Prompting
from hf_ext.jobs.schedule import RUN_BATCHES, RowRunner, run_rows
from hf_ext.jobs.tables import open_table
from hf_ext.jobs.tables.table import Table
from hf_ext.jobs.worker import Method, Worker
from hf_ext.tokens.chats import TokenizerOrProcessor
from hf_ext.watermark import GumbelWatermark
from hf_ext.watermark.mark import scheme_of


@dataclass(frozen=True)
class Job:
    """What to do with each row."""

    model: str
    dtype: str | None
    prompting: Prompting
    method: Callable[[PreTrainedModel, TokenizerOrProcessor, RowPrompt], Method[Any]]  # the prompt is for probing
    settings: Identity  # the command's options that shape the output
    mark: GumbelWatermark | None = None
    rows: Callable[[Table, Prompting], InputRows] = InputRows

    def describe(self, input_digest: str) -> Identity:
        return describe(self.settings, input_digest, None if self.mark is None else scheme_of(self.mark).key)


class Summary(NamedTuple):
    """The tally is the whole output's, and the rest is this run's."""

    tally: Tally
    new_rows: int
    new_tokens: int
    seconds: float


class _Setup(NamedTuple):
    """What the main process settles for all."""

    input_digest: str
    dtype: str
    images: bool
    batch_size: int | None


def run_job(job: Job, source: str, target: str, batch_size: int | None) -> Summary | None:
    """Bring `target` up to one record for each row of `source`. Only the main process gets the summary."""
    with join_processes() as processes:
        if processes.rank > 0:
            _serve(job, processes)
            return None
        if Path(source).is_dir() and Path(target).resolve().is_relative_to(Path(source).resolve()):
            raise ValueError(f"--output must be a file outside the folder {source}, whose files are all input.")
        if Path(source).is_file() and Path(target).is_file() and Path(source).samefile(target):
            raise ValueError(f"--output is the input, {source}, which is never overwritten. Choose another.")
        with open_table(
            source,
            reads_documents(job.settings),
            encoding=job.settings.get("encoding"),
            access=job.prompting.access,
            stored_digest=begun_job(target).get("input"),
        ) as table:
            rows = job.rows(table, job.prompting)
            _warn_of_unfilled(job.prompting, table.columns)
            with open_results(target) as results:
                return _lead(job, processes, rows, results, batch_size)


def _warn_of_unfilled(prompting: Prompting, columns: list[str]) -> None:
    for name in columns:
        if f"{{{name}}}" in (prompting.system or ""):
            warnings.warn(f"{{{name}}} in --system stays as it is. Only --template takes columns.", stacklevel=1)
        if prompting.template is not None and prompting.template.escapes(name):
            warnings.warn(
                f"{{{{{name}}}}} in --template is plain text. For the column, write {{{name}}}.", stacklevel=1
            )


def _load(job: Job, processes: Processes, setup: _Setup) -> tuple[Worker[Any], Identity]:
    prompting = job.prompting
    model, tokenizer = load_for_generation(job.model, prompting.raw, processes.device_map, setup.dtype, setup.images)
    worker = Worker(job.method(model, tokenizer, as_prompt("Hi", prompting.system, prompting.raw)), setup.batch_size)
    identity = job.describe(setup.input_digest) | Checkpoint(job.model).describe()
    return worker, identity | {"dtype": str(model.dtype).removeprefix("torch.")}


def _serve(job: Job, processes: Processes) -> None:
    setup = processes.receive(0)  # comes once the files are found fit, so a mistake costs no loading
    worker, identity = _load(job, processes, setup)
    processes.send(0, identity)
    while (rows := processes.receive(0)) is not None:
        for result in worker(rows):
            processes.send(0, result)


def _lead(job: Job, processes: Processes, rows: InputRows, results: Results, batch_size: int | None) -> Summary:
    others, table = range(1, processes.count), rows.table
    results.check(job.describe(table.digest))
    checkpoint = Checkpoint(job.model)
    rows = _with_images(rows, checkpoint)
    if results.stored is None:
        dtype = job.dtype or default_dtype(checkpoint, processes.on_cpu, processes.on_this_machine)
    else:  # the first release stored no dtype, and always used the model's own
        dtype = "auto" if job.dtype == "auto" else results.stored.get("dtype", "auto")
    setup = _Setup(table.digest, dtype, checkpoint.takes_images and rows.have_media(), batch_size)
    for rank in others:
        processes.send(rank, setup)
    worker, identity = _load(job, processes, setup)
    if results.stored is not None and job.dtype not in (None, "auto", identity["dtype"]):
        raise results.refusal("--dtype")
    for rank in others:  # each machine has its own command line, and its own copy of the model and the key
        if names := differences(identity, processes.receive(rank)):
            raise ValueError(f"Process {rank} has a different {names}. Give every machine the same.")
    results.begin(identity, (row.line for row in table))
    if rows.have_requests:
        _warn_of_bad_requests(rows, results.tally.rows, worker)

    workers: list[RowRunner] = [worker, *(functools.partial(processes.ask, rank) for rank in others)]
    summary = _work(rows, results, worker.batch_size, workers)
    for rank in others:
        processes.send(rank, None)
    return summary


def _with_images(rows: InputRows, checkpoint: Checkpoint) -> InputRows:
    """Only a vision model is shown a column because of its name."""
    prompting, unused = rows.prompting, rows.unused_images()
    needed = prompting.image_columns or (prompting.template is not None and not prompting.template.columns)
    if needed and not checkpoint.takes_images:
        raise ValueError("The rows have images, and --model is not a vision model.")
    if not unused or not checkpoint.takes_images:
        return rows
    warnings.warn(f"Showing the model the images in {unused[0]!r}. To stop that: --image-column none.", stacklevel=1)
    return InputRows(rows.table, dataclasses.replace(prompting, image_columns=unused))


def _rows_from(start: int, rows: InputRows) -> Iterator[InputRow]:
    return itertools.starmap(rows.read, itertools.islice(enumerate(rows.table), start, None))


def _warn_of_bad_requests(rows: InputRows, start: int, worker: Worker[Any]) -> None:
    """A request has options of its own. Tell of a bad one now, while it costs nothing to stop and mend the input."""
    left, count, first = _rows_from(start, rows), 0, ""
    while run := list(itertools.islice(left, RUN_BATCHES * worker.batch_size)):
        usable = [dataclasses.replace(row, prompt=without_media(row.prompt)) for row in run if not row.error]
        problems = {row.line: row.error for row in run}
        problems.update(zip((row.line for row in usable), worker.problems(usable), strict=True))
        bad = [f"line {line}: {problem}" for line, problem in problems.items() if problem]
        count, first = count + len(bad), first or next(iter(bad), "")
    if count:
        warnings.warn(f"{count} of the rows will fail, and the others run. The first is {first}", stacklevel=1)


def _work(rows: InputRows, results: Results, batch_size: int, workers: list[RowRunner]) -> Summary:
    count, done, again = rows.table.count, results.tally.rows, indexes_to_retry(rows, results)
    left = _rows_from(done, rows)
    # So that skipping the finished rows is not timed. A table cannot be read in two places at once.
    left = left if again else itertools.chain(list(itertools.islice(left, 1)), left)
    new, began = Tally(), time.monotonic()
    interval = 0.1 if sys.stderr.isatty() else 60  # a log keeps every redraw
    with tqdm(total=count, initial=done - len(again), unit="row", mininterval=interval) as bar:

        def save(write: Callable[[list[Record]], None], records: list[Record]) -> None:
            write(records)
            for record in records:
                new.add(record)
            bar.update(len(records))

        if again:
            retried = (rows.read(index, row) for index, row in enumerate(rows.table) if index in again)
            with replacing_records(results) as replace:
                run_rows(retried, len(again), batch_size, workers, functools.partial(save, replace))
        run_rows(left, count - done, batch_size, workers, functools.partial(save, results.append))
    results.finish()
    return Summary(results.tally, new.rows, new.tokens, time.monotonic() - began)
