"""One output while our engine runs it."""

import copy
import functools
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from hf_ext.grammar.state import EosMasks
from hf_ext.kernels import NoiseRule
from hf_ext.options.sampling import Sampling
from hf_ext.results import FinishReason, TokenScore
from hf_ext.sequence.masks import Mask
from hf_ext.sequence.numbers import NumberPart
from hf_ext.sequence.sequence import Sequence
from hf_ext.watermark.variety import OPENING_NATS

# In seconds. A mask that takes the first is worth a thread. After one that takes the second, the row neither drafts nor
# jumps, so that the engine's own thread computes none of its masks.
_THREADED_MASK, _SLOW_MASK = 0.001, 0.05


@dataclass(frozen=True)
class Rules:
    """What decides a row's tokens and its end. `ends` is None only for a row without sequences."""

    sampling: Sampling
    noise: NoiseRule
    label: int
    eos_ids: Collection[int]
    ends: EosMasks | None
    limit: int
    max_time: float | None = None  # seconds from the row's own start
    deadline: float | None = None  # by `time.time`
    variety: bool = False
    logprobs: int | None = None  # alternatives for each token, if it is to be scored

    @property
    def timed(self) -> bool:
        return self.max_time is not None or self.deadline is not None


class PendingMask:
    """A mask that is computed when it is first needed, or meanwhile in another thread."""

    def __init__(self, compute: Callable[[], Mask]) -> None:
        self._compute: Callable[[], Mask] | None = compute
        self._future: Future[Mask] | None = None
        self._mask: Mask = None
        self.seconds = 0.0

    def start(self, threads: Executor) -> None:
        if self._compute is not None and self._future is None:
            self._future = threads.submit(self._timed, self._compute)

    @property
    def is_under_way(self) -> bool:
        return self._future is not None and not self._future.done()

    def fill(self) -> Mask:
        """If that raises, the row is lost, and has no mask from then on."""
        if (compute := self._compute) is not None:
            self._compute = None
            self._mask = self._timed(compute) if self._future is None else self._future.result()
        return self._mask

    def _timed(self, compute: Callable[[], Mask]) -> Mask:
        start, mask = time.thread_time(), compute()
        self.seconds = time.thread_time() - start
        return mask


class Pick(NamedTuple):
    """A token to choose: the one after `tokens`."""

    row: "Row"
    tokens: np.ndarray
    pending_mask: PendingMask
    bound: bool
    number_part: NumberPart
    free: int  # how many of the last tokens were chosen, and not forced
    forced: int | None  # the only token possible, if its scores are needed all the same
    watched: bool  # whether the row wants to know the likeliest token, allowed or not

    @property
    def mask(self) -> Mask:
        return self.pending_mask.fill()


class Row:
    """Its tokens stay on the host, which needs them at every step anyway.

    Earlier `sequences` take precedence: only plug-ins add more.
    A row that is scored needs logits for its forced tokens too, so it does not jump over them: they are drafted.
    So is a token that only a schema's bound forces.
    """

    def __init__(self, index: int, prompt: list[int], sequences: list[Sequence], rules: Rules) -> None:
        self.index, self.rules, self._sequences = index, rules, sequences
        self._buffer = np.array(prompt + [0] * 64, np.int64)
        self.start = self.length = len(prompt)
        self.finished = False
        self.nats_left = OPENING_NATS if rules.variety else 0.0  # surprisal still to come before the watermark begins
        self._mask, self._is_draft, self._mask_seconds = PendingMask(lambda: None), False, 0.0
        self.scores: list[TokenScore] | None = sequences[0].scores if sequences else None
        self._free = 0
        self._next: int | None = None  # a forced token that is still to be picked
        self.append(self._jump())
        self._free = 0  # even if only one token was forced

    @property
    def tokens(self) -> np.ndarray:
        return self._buffer[: self.length]

    @property
    def in_opening(self) -> bool:
        return self.nats_left > 0

    @property
    def noise(self) -> NoiseRule:
        return self.rules.noise.unmarked if self.in_opening else self.rules.noise

    def start_mask(self, threads: Executor) -> None:
        if self._mask_seconds > _THREADED_MASK:
            self._mask.start(threads)

    @property
    def is_slow(self) -> bool:
        return self._mask_seconds > _SLOW_MASK

    @property
    def awaits_slow_mask(self) -> bool:
        return self.is_slow and self._mask.is_under_way

    def pick(self) -> Pick:
        bound = any(sequence.bound for sequence in self._sequences)
        number_part = max((sequence.number_part for sequence in self._sequences), default=NumberPart.NONE)
        watched = any(sequence.watches for sequence in self._sequences)
        return Pick(self, self.tokens, self._mask, bound, number_part, self._free, self._next, watched)

    def note_likeliest(self, token: int) -> bool:
        """Call it before the pick is appended. True if the mask has overruled the model in a value."""
        mask = self._mask.fill()
        return mask is not None and sum(sequence.note_likeliest(token, mask) for sequence in self._sequences) > 0

    def fork(self) -> Self:
        """A copy for a draft. It writes beyond this row's tokens in the same buffer, so it lasts for one step."""
        clone = copy.copy(self)
        self._mask.fill()  # which may change the sequences
        clone._sequences, clone._is_draft = [sequence.copy() for sequence in self._sequences], True
        return clone

    def append(self, token: int | None) -> None:
        """Append a token, and then jump forward over every token that is forced after it."""
        before, was_forced = self.length, self._next is not None
        while token is not None:
            if self.length == len(self._buffer):
                self._buffer = np.concatenate([self._buffer, self._buffer])
            self._buffer[self.length] = token
            self.length += 1
            for sequence in self._sequences:
                sequence.feed(token)
            if token in self.rules.eos_ids or any(sequence.finish_reason for sequence in self._sequences):
                self.finish("stop")
            elif self.length - self.start >= self.rules.limit:
                self.finish("length")
            token = None if self.finished else self._jump()
        self._free = self._free + 1 if self.length == before + 1 and not was_forced else 0

    def check_clock(self, began: float) -> None:
        max_time, deadline = self.rules.max_time, self.rules.deadline
        if (max_time is not None and time.monotonic() - began > max_time) or (deadline and time.time() > deadline):
            self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        self.finished = True
        for sequence in self._sequences:
            sequence.finish(reason)

    def _jump(self) -> int | None:
        """The token to append without a pick, if there is one."""
        token = self._forced()
        needs_scores = token is not None and (
            self.scores is not None or any(sequence.may_overrule(token) for sequence in self._sequences)
        )
        self._next = token if needs_scores else None
        return None if needs_scores else token

    def _forced(self) -> int | None:
        """The next token, if no scores could change it. Where none can be forced, the mask is left for later."""
        self._mask_seconds = self._mask.seconds
        self._mask = PendingMask(functools.partial(_filled, self._sequences, self.rules.ends))
        if not self._is_draft and (self.is_slow or not any(sequence.may_force for sequence in self._sequences)):
            return None
        if (mask := self._mask.fill()) is None or np.count_nonzero(mask) != 1:
            return None
        word = int(mask.astype(bool).argmax())
        bits = int(mask[word]) & 0xFFFFFFFF
        token = 32 * word + bits.bit_length() - 1
        # If another setting bans the token, the usual step finds that out and tells the user.
        banned = any(biases.get(token) == -math.inf for biases in self.biases(self.tokens))
        return None if bits.bit_count() > 1 or banned else token

    def biases(self, tokens: np.ndarray) -> tuple[dict[int, float], dict[int, float]]:
        """What to add to the scores after `tokens`: before the repetition penalty, and after it."""
        sampling = self.rules.sampling
        return sampling.early_biases.after(tokens), sampling.biases_after(tokens, self.start, self.rules.eos_ids)


def _filled(sequences: list[Sequence], ends: EosMasks | None) -> Mask:
    mask = None
    for sequence in sequences:
        assert ends is not None
        mask = sequence.fill(ends, mask)
    return mask
