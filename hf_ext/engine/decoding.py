"""A row's part in a step: what it drafts, and what it makes of the tokens that were picked."""

import time
from collections.abc import Hashable

import numpy as np

from hf_ext.engine.drafts import Drafter
from hf_ext.engine.memory.tree import MediaSpan
from hf_ext.engine.row import Pick, Row
from hf_ext.engine.sampler import Outcome
from hf_ext.engine.work import Task
from hf_ext.sequence.masks import warn_starved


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


class Decoding(Task):
    """A call's rows share a `drafter` and `starved_picks`. The model never sees the row's first `padding` tokens."""

    def __init__(
        self,
        row: Row,
        prompt_key: Hashable,
        drafter: Drafter | None,
        starved_picks: StarvedPicks,
        *,
        adapter: str | None = None,
        media: MediaSpan | None = None,
        padding: int = 0,
    ) -> None:
        super().__init__(prompt_key, adapter, media)
        self.row, self.padding, self._drafter, self._starved_picks = row, padding, drafter, starved_picks
        self._began: float | None = None

    @property
    def tokens(self) -> np.ndarray:
        return self.row.tokens[self.padding :]

    @property
    def first_wanted(self) -> int:
        return self.row.length - self.padding - 1

    @property
    def finished(self) -> bool:
        return self.row.finished

    def draft(self, rows: int, size: int) -> list[Pick]:
        """Its picks in a pass of so many `rows`, and `size` tokens so far. With a time limit it takes only one."""
        self._began = self._began or time.monotonic()
        row = self.row
        if self._drafter is None or row.rules.timed or row.is_slow:
            return [row.pick()]
        return self._drafter.draft(row, rows, size)

    def accept(self, picks: list[Pick], outcomes: list[Outcome]) -> int:
        """Append the picks up to the first that differs from the draft. Return how many fed tokens have proved right.

        The end of a watermark's opening also ends the draft, since the later picks were made without the key. So does
        an overruled value, after which the masks may differ.
        """
        row, in_opening = self.row, self.row.in_opening
        drafted = picks[-1].tokens[row.length :].copy()  # appending writes over them
        first = row.length
        for pick, (token, starved, likeliest, surprisal, score) in zip(picks, outcomes, strict=True):
            if starved:
                self._starved_picks.report(pick)
            if self._drafter is not None:
                self._drafter.record(row, pick, token)
            if row.scores is not None and score is not None:
                row.scores.append(score)
            overruled = row.note_likeliest(likeliest)
            row.append(token)
            row.nats_left -= surprisal
            as_drafted = pick is not picks[-1] and token == drafted[len(pick.tokens) - first]
            if not as_drafted or overruled or row.in_opening != in_opening:
                break
        row.check_clock(self._began or 0)
        return len(pick.tokens) - self.padding
