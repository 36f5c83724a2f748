"""The logits processor that picks every token under continuous batching.

The manager may capture `__call__` in a CUDA graph. So that reads only buffers which never move, and does the same work
at every step. `prepare_tensor_args` fills the buffers beforehand, outside the graph.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

from hf_ext import kernels
from hf_ext.engine.decoding import StarvedPicks
from hf_ext.engine.logprobs import allowed_mass, gather_scores, read_scores
from hf_ext.engine.row import Pick, Row
from hf_ext.engine.sampler import noise_of, penalise, penalised_tokens
from hf_ext.grammar.state import EosMasks
from hf_ext.options.sampling import Sampling
from hf_ext.sequence.masks import may_end, share_eos, stack
from hf_ext.sequence.numbers import NumberPart, end_numbers, number_endings

_GREEDY, _GIVEN = -1, -2  # how a line's token is found, unless by the cut-offs with that number


class Needs(NamedTuple):
    """What any of a call's requests asks of a step."""

    samplings: list[Sampling]
    endings: Collection[EosMasks]
    variety: bool
    logprobs: int | None
    longest: int  # of the rows, in tokens


class ContinuousPicker(ContinuousBatchingLogitsProcessor):
    """Each request of a step has a line in the buffers. Line 0 serves the padding of a batch."""

    supported_kwargs: ClassVar[dict[str, type]] = {}
    ignored_kwargs = ()

    def __init__(
        self,
        row_of: Callable[[str], Row | None],
        lock: threading.Lock,
        needs: Needs,
        capacity: int,
        width: int,
        device: torch.device,
    ) -> None:
        self._row_of, self._lock, self._width = row_of, lock, width
        samplings, endings, variety, self._alternatives, longest = needs
        self._cut_offs = list({sampling.cut_offs: None for sampling in samplings if sampling.cut_offs is not None})
        self._endings = list({(*ends.eos[:1], *ends.other_eos): ends for ends in endings if ends.other_eos}.values())
        lines = capacity + 1
        self._masks = torch.full((lines, (width + 31) // 32), -1, dtype=torch.int32, device=device)
        # The method, a given token, the number of the EOS ids to merge, and five words of noise.
        self._plans = torch.full((lines, 8), _GREEDY, device=device)
        self._number_endings = self._masks.new_zeros(3, *self._masks.shape)
        self._temperatures = torch.ones(lines, 1, device=device)
        self._starved = torch.zeros(lines, dtype=torch.bool, device=device)
        self._likeliest = torch.zeros(lines, dtype=torch.long, device=device)
        self._surprisals = torch.zeros(lines, device=device) if variety else None
        # The tokens whose scores change, and for each: the early bias, the repetition penalty and the late bias.
        biased = [len(s.early_biases) + len(s.biases) for s in samplings if s.adjusts_scores]
        size = min(width, longest + max(biased) + max(len(ends.eos) for ends in endings) + 1) if biased else 0
        self._adjusted = torch.zeros(lines, size, dtype=torch.long, device=device)
        self._adjustments = torch.ones(3, lines, size, device=device) if biased else None
        self._logprobs = torch.zeros(lines, 2 + (self._alternatives or 0), device=device)
        self._scored_ids = torch.zeros_like(self._logprobs[:, 1:], dtype=torch.long)
        self._unscored: dict[int, Pick] = {}
        self._unnoted: dict[int, Pick] = {}
        self._unchecked: dict[int, Pick] = {}
        self._began: weakref.WeakKeyDictionary[Row, float] = weakref.WeakKeyDictionary()
        self._starved_picks = StarvedPicks()
        self._error: BaseException | None = None

    def install(self, manager: ContinuousBatchingManager) -> None:
        """Call it before the manager sizes its buffers, as it warms up or starts."""
        processors = manager.logit_processor
        processors.clear()
        processors.logits_processor.append(self)
        processors.tensors_required, processors.do_processing = 1, True

    def raise_error(self) -> None:
        """The manager would turn an exception of ours into a string."""
        if self._error is not None:
            raise self._error

    def catch_up(self, name: str, generated: list[int]) -> Row:
        """Give a row the tokens that it lacks. It is ahead of the manager where it has jumped forward."""
        row = self._row_of(name)
        assert row is not None
        began = self._began.setdefault(row, time.monotonic())
        while not row.finished and row.length - row.start < len(generated):
            if row.scores is not None and len(row.scores) <= row.length - row.start:
                self._collect_scores()
            if any(pick.row is row and len(pick.tokens) == row.length for pick in self._unnoted.values()):
                self._note_likeliest()
            row.append(generated[row.length - row.start])
            row.check_clock(began)
        return row

    def _note_likeliest(self) -> None:
        """Those of the last step's picks, once, before the rows get their tokens."""
        if picks := self._unnoted:
            tokens, self._unnoted = self._likeliest.tolist(), {}
            for line, pick in picks.items():
                if len(pick.tokens) == pick.row.length:
                    pick.row.note_likeliest(tokens[line])

    def _collect_scores(self) -> None:
        """Those of the last step's picks. A pick that the manager makes again replaces its score."""
        if picks := self._unscored:
            counts = [pick.row.rules.logprobs or 0 for pick in picks.values()]
            scores = read_scores(self._logprobs.cpu()[[*picks]], self._scored_ids.cpu()[[*picks]], counts)
            for pick, score in zip(picks.values(), scores, strict=True):
                assert pick.row.scores is not None
                pick.row.scores[len(pick.tokens) - pick.row.start :] = [score]
            self._unscored = {}

    def check_last_step(self) -> None:
        flags = self._starved.tolist()
        for line, pick in list(self._unchecked.items()):
            if flags[line]:
                self._starved_picks.report(pick)

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> torch.Tensor:
        try:
            with self._lock:
                self.check_last_step()
                self._count_surprisals()
                self._note_likeliest()
                self._collect_scores()
                return self._prepare([future.state for future in requests_with_new_token])
        except BaseException as error:
            self._error = error
            raise

    def _count_surprisals(self) -> None:
        """Those of the last step's picks, once, before `_prepare` replaces them."""
        opening = {line: pick.row for line, pick in self._unchecked.items() if pick.row.in_opening}
        if opening and self._surprisals is not None:
            surprisals = self._surprisals.tolist()
            for line, row in opening.items():
                row.nats_left -= surprisals[line]

    def _prepare(self, states: list[Any]) -> torch.Tensor:
        plans, picks, lines = [[_GREEDY] * 8], {}, []
        for state in states:
            if self._row_of(state.request_id) is None:  # the manager is warming up
                lines.append(0)
                continue
            # A request that was evicted holds its earlier output as part of its prompt, which this undoes.
            generated = state.to_generation_output().generated_tokens
            row = self.catch_up(state.request_id, generated)
            lines.append(len(plans))
            if row.length - row.start > len(generated) or row.finished:  # only EOS makes the manager stop
                ahead = row.tokens[row.start + len(generated) :].tolist()
                plans.append([_GIVEN, next(iter([*ahead, *row.rules.eos_ids]), 0), -1, *[0] * 5])
            else:
                picks[lines[-1]] = pick = row.pick()
                plans.append(self._plan(pick))
        count = len(plans)
        self._plans[:count].copy_(torch.tensor(plans))
        masks = stack([picks[i].mask if i in picks else None for i in range(count)], self._width)
        self._masks[:count].copy_(torch.from_numpy(masks))
        parts = [picks[i].number_part if i in picks else NumberPart.NONE for i in range(count)]
        endings = number_endings(masks, parts, next((pick.row.rules.ends for pick in picks.values()), None))
        self._number_endings[:, :count].copy_(torch.tensor(0) if endings is None else torch.from_numpy(endings))
        temperatures = [picks[i].row.rules.sampling.temperature if i in picks else 1.0 for i in range(count)]
        self._temperatures[:count, 0].copy_(torch.tensor(temperatures))
        if self._adjustments is not None:
            tokens, adjustments = _adjustments(picks, count, self._adjusted.shape[1])
            self._adjusted[:count].copy_(torch.from_numpy(tokens))
            self._adjustments[:, :count].copy_(torch.from_numpy(adjustments))
        self._starved.copy_(torch.zeros(len(self._starved), dtype=torch.bool))
        self._unchecked = picks
        self._unnoted = {line: pick for line, pick in picks.items() if pick.watched}
        self._unscored = {line: pick for line, pick in picks.items() if pick.row.scores is not None}
        return torch.tensor(lines, dtype=torch.int32)

    def _plan(self, pick: Pick) -> list[int]:
        cut_offs, ends = pick.row.rules.sampling.cut_offs, pick.row.rules.ends
        assert ends is not None
        same = (
            i
            for i, other in enumerate(self._endings)
            if (other.eos[:1], other.other_eos) == (ends.eos[:1], ends.other_eos)
        )
        ending = next(same) if pick.bound and may_end(pick.mask, ends) else -1
        if cut_offs is None:
            return [_GREEDY, 0, ending, *[0] * 5]
        return [self._cut_offs.index(cut_offs), 0, ending, *noise_of([pick])[0].tolist()]

    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        lines = tensor_arg[: len(scores)].long()
        plans, masks, logits = self._plans[lines], self._masks[lines], scores
        if self._adjustments is not None:
            early, penalties, late = self._adjustments[:, lines]
            adjusted, scores = self._adjusted[lines], scores.float()
            scores = scores.scatter(1, adjusted, penalise(scores.gather(1, adjusted) + early, penalties) + late)
        for number, ends in enumerate(self._endings):
            scores = share_eos(scores, plans[:, 2] == number, ends)
        self._likeliest[lines] = scores.argmax(1)
        masked, starved = kernels.apply_mask(scores, end_numbers(scores, masks, self._number_endings[:, lines]))
        tokens = torch.where(plans[:, 0] == _GIVEN, plans[:, 1], masked.argmax(1))
        for number, cut_offs in enumerate(self._cut_offs):
            tempered, applies = masked / self._temperatures[lines], plans[:, 0] == number
            sampled, _ = kernels.sample(tempered, None, cut_offs, plans[:, 3:])
            tokens = torch.where(applies, sampled, tokens)
            if self._surprisals is not None:
                surprisals = kernels.surprisals(tempered, None, cut_offs, sampled)
                self._surprisals[lines] = torch.where(applies, surprisals, self._surprisals[lines])
        self._starved[lines] = starved
        if self._alternatives is not None:
            logprobs = logits.float().log_softmax(1)
            found = gather_scores(logprobs, tokens, self._alternatives, allowed_mass(logprobs, masks))
            self._logprobs[lines], self._scored_ids[lines] = found
        return torch.full_like(scores, -math.inf).scatter_(1, tokens[:, None], 0.0)


def _adjustments(picks: dict[int, Pick], lines: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A line with fewer tokens repeats them."""
    tokens, adjustments = np.zeros((lines, size), np.int64), np.zeros((3, lines, size), np.float32)
    adjustments[1] = 1
    for line, pick in picks.items():
        (early, late), penalty = pick.row.biases(pick.tokens), pick.row.rules.sampling.repetition_penalty
        seen = penalised_tokens(pick)
        own = np.union1d(seen, np.array([*early, *late], np.int64))
        amounts = np.zeros((3, len(own)), np.float32)
        for row, biases in ((0, early), (2, late)):
            amounts[row, own.searchsorted(list(biases))] = list(biases.values())
        amounts[1] = np.where(np.isin(own, seen), penalty, 1)
        repeated = np.arange(size) % len(own)
        tokens[line], adjustments[:, line] = own[repeated], amounts[:, repeated]
    return tokens, adjustments
