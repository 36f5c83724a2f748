"""Our decoding loop: admit, run, choose, record."""

import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch

from hf_ext.engine.drafts import Drafter
from hf_ext.engine.row import Pick, Row
from hf_ext.engine.sampler import Outcome, choose
from hf_ext.sequence.masks import warn_starved


class Chunk(NamedTuple):
    """The tokens that a row feeds in one pass, from `row.fed` on, and the picks that need logits from that pass."""

    row: Row
    tokens: np.ndarray
    picks: list[Pick]


class ModelRunner(Protocol):
    rewinds: bool  # whether `row.fed` may be lowered, which drafts need

    def admit(self, rows: list[Row]) -> list[int | None]:
        """Return how many of its unfed tokens each row feeds in the next pass, or None if it waits."""

    def forward(self, chunks: list[Chunk]) -> torch.Tensor:
        """Run one pass, and return the logits of all the chunks' picks, in order."""

    def release(self, rows: list[Row]) -> None:
        """These rows have finished."""


class StarvedPicks:
    """Tells the user of picks for which no allowed token had a finite score."""

    def __init__(self) -> None:
        self._warned = False

    def report(self, pick: Pick) -> None:
        if pick.mask is None:
            raise RuntimeError("Every score of a row is NaN or -inf. Check the model's dtype and the banned tokens.")
        if pick.bound and not self._warned:
            self._warned = True
            warn_starved()


class Scheduler:
    """Runs up to `capacity` prompts at once. A prompt's samples start together."""

    def __init__(self, runner: ModelRunner, capacity: int, device: torch.device) -> None:
        self._drafter = Drafter(device) if runner.rewinds else None
        self._runner, self._capacity = runner, capacity
        self._starved_picks = StarvedPicks()

    def steps(self, waiting: Iterator[list[Row]]) -> Iterator[list[Row]]:
        """Yield the rows under way after each step, those that it finished included."""
        running: dict[Row, float] = {}  # and when each began
        while True:
            while len({row.prompt_key for row in running}) < self._capacity and (samples := next(waiting, None)):
                running |= dict.fromkeys((row for row in samples if not row.finished), time.monotonic())
                yield samples  # which may have jumped forward, even to their end
            if not running:
                return
            rows = list(running)
            for row in self._step(rows):
                row.check_clock(running[row])
            if finished := [row for row in rows if row.finished]:
                self._runner.release(finished)
                running = {row: began for row, began in running.items() if not row.finished}
            yield rows

    @torch.no_grad()
    def _step(self, rows: list[Row]) -> list[Row]:
        """Run one forward pass, and return the rows that gained tokens."""
        feeding = {row: size for row, size in zip(rows, self._runner.admit(rows), strict=True) if size is not None}
        chunks, total = [], sum(feeding.values())
        for row, size in feeding.items():
            chunks.append(self._chunk(row, size, len(rows), total))
            total += len(chunks[-1].tokens) - size
        logits = self._runner.forward(chunks)
        picks = [pick for chunk in chunks for pick in chunk.picks]
        outcomes = iter(choose(picks, logits) if picks else ())
        for chunk in chunks:
            chunk.row.fed += len(chunk.tokens)
            self._accept(chunk, list(itertools.islice(outcomes, len(chunk.picks))))
        return [chunk.row for chunk in chunks if chunk.picks]

    def _chunk(self, row: Row, size: int, rows: int, total: int) -> Chunk:
        if row.fed + size < row.length:
            return Chunk(row, row.tokens[row.fed : row.fed + size], [])
        # A row that ends by the clock takes no more than one pick at a time.
        picks = [row.pick()] if self._drafter is None or row.rules.timed else self._drafter.draft(row, rows, total)
        return Chunk(row, picks[-1].tokens[row.fed :].copy(), picks)

    def _accept(self, chunk: Chunk, outcomes: list[Outcome]) -> None:
        """Append the picks up to the first that differs from the draft, and rewind to that one.

        The end of a watermark's opening also ends the draft, since the later picks were made without the key. So does
        an overruled value, after which the masks may differ.
        """
        row, first = chunk.row, chunk.row.fed - len(chunk.tokens)
        in_opening = row.in_opening
        for pick, (token, starved, likeliest, surprisal, score) in zip(chunk.picks, outcomes, strict=True):
            if starved:
                self._starved_picks.report(pick)
            if self._drafter is not None:
                self._drafter.record(row, pick, token)
            if row.scores is not None and score is not None:
                row.scores.append(score)
            overruled = row.note_likeliest(likeliest)
            row.append(token)
            row.nats_left -= surprisal
            as_drafted = len(pick.tokens) < row.fed and token == chunk.tokens[len(pick.tokens) - first]
            if not as_drafted or overruled or row.in_opening != in_opening:
                row.fed = len(pick.tokens)
                return
