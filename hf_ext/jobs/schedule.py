"""Hand runs of rows to whichever worker is free, and save their records in the input's order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from hf_ext.jobs.records import Record
from hf_ext.jobs.rows import InputRow

# Yields each row's index and record, in any order, as they finish.
RowRunner = Callable[[list[InputRow]], Iterable[tuple[int, Record]]]

# A worker starts a new row whenever one ends, so its batch is full except at the end of a run. Long runs make that
# rare, and short ones bound the memory and the work that a kill loses.
RUN_BATCHES = 16
_RUN_CHARACTERS = 2**22
_LEAD = 2  # runs for each worker that may wait behind a slow row


def run_rows(
    rows: Iterator[InputRow],
    count: int,
    batch_size: int,
    workers: Sequence[RowRunner],
    save: Callable[[list[Record]], None],
) -> None:
    """Save a record for each of `rows`, of which there are `count`. The first worker runs in this thread."""
    schedule = _Schedule(rows, count, batch_size, len(workers), save)
    threads = [threading.Thread(target=schedule.drive, args=(worker,)) for worker in workers[1:]]
    for thread in threads:
        thread.start()
    schedule.drive(workers[0])
    for thread in threads:
        thread.join()
    if schedule.error is not None:
        raise schedule.error


class _Schedule:
    def __init__(
        self,
        rows: Iterator[InputRow],
        count: int,
        batch_size: int,
        workers: int,
        save: Callable[[list[Record]], None],
    ) -> None:
        self._rows, self._batch_size, self._workers, self._save = rows, batch_size, workers, save
        self._left = count
        self._unsaved: deque[int] = deque()  # the indexes of the rows that were handed out, in order
        self._changed = threading.Condition()
        self._waiting: dict[int, Record] = {}
        self._save_failed = False
        self.error: BaseException | None = None

    def drive(self, worker: RowRunner) -> None:
        try:
            while run := self._take():
                for index, record in worker(run):
                    self._finish(index, record)
                    if self.error is not None:
                        return
        except BaseException as error:
            with self._changed:
                self.error = self.error or error
                self._changed.notify_all()

    def _take(self) -> list[InputRow]:
        longest = RUN_BATCHES * self._batch_size
        with self._changed:
            lead = _LEAD * self._workers * longest
            self._changed.wait_for(lambda: self.error is not None or len(self._unsaved) < lead)
            # Runs shorten towards the end, so that several workers finish together.
            share = self._left // (2 * self._workers - 1)
            run: list[InputRow] = []
            characters = 0
            while self.error is None and (row := next(self._rows, None)) is not None:
                run.append(row)
                characters += len(str(row.prompt))
                if len(run) >= self._batch_size and (len(run) >= min(share, longest) or characters > _RUN_CHARACTERS):
                    break
            self._left -= len(run)
            self._unsaved.extend(row.index for row in run)
            return run

    def _finish(self, index: int, record: Record) -> None:
        with self._changed:
            self._waiting[index] = record
            ready: list[Record] = []
            while not self._save_failed and self._unsaved and self._unsaved[0] in self._waiting:
                ready.append(self._waiting.pop(self._unsaved.popleft()))
            if ready:
                try:
                    self._save(ready)
                except BaseException:
                    self._save_failed = True  # a later record would leave a gap
                    raise
                self._changed.notify_all()
