"""The rows of a fast call: their tokens, their plug-ins' states, and how each next token is chosen."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from hf_ext import kernels
from hf_ext.call import Call
from hf_ext.decoding.plan import Plan
from hf_ext.grammar.row import Row, get_bit
from hf_ext.reasoning.budget import BudgetRow, enforce_budgets
from hf_ext.stopping.stops import StopRow
from hf_ext.watermark.picker import draw_seed


@dataclass
class _States:
    budget: BudgetRow | None
    grammar: Row | None
    stops: list[StopRow]


class Batch:
    """Row r's tokens so far are `ids[r, :ends[r]]`. They stay on the host, which needs them at every step anyway."""

    def __init__(self, plan: Plan, call: Call, prompt: torch.Tensor, width: int) -> None:
        self._plan = plan
        rows, start = prompt.shape
        copies = call.copies(rows)
        self.ids = np.zeros((rows, min(max(plan.max_length, start + 1), start + 4096)), np.int64)
        self.ids[:, :start] = prompt.cpu().numpy()
        self.ends = np.full(rows, start)
        self.finished = [False] * rows

        rules = [picker.rule(call) for picker in plan.pickers]
        self._rule = rules[0] if rules else kernels.NoiseRule(draw_seed(), start) if plan.do_sample else None
        self._labels = np.arange(rows) + (plan.pickers[0].first_row if rules else 0)
        for plugin in (plan.grammar, *plan.stops):
            if plugin is not None:
                plugin._check(rows // copies)
        self._masks = plan.grammar and plan.grammar._masks(call, width)
        self._mask = np.empty((rows, self._masks.ending.words if self._masks else 0), np.int32)
        self._states = [
            _States(
                plan.budget and plan.budget._begin(call, r // copies, ids),
                plan.grammar and plan.grammar._begin(call, r // copies, ids),
                [criterion._begin(call, r // copies, ids) for criterion in plan.stops],
            )
            for r, ids in enumerate(self.ids[:, :start].tolist())
        ]
        for r in range(rows):
            self.extend(r, self._forced(r))

    def extend(self, r: int, token: int | None) -> None:
        """Append a token to a row, and then every token that is forced after it."""
        states = self._states[r]
        while token is not None:
            if self.ends[r] == self.ids.shape[1]:
                self.ids = np.concatenate([self.ids, np.zeros_like(self.ids)], axis=1)
            self.ids[r, self.ends[r]] = token
            self.ends[r] += 1
            for state in (states.budget, states.grammar, *states.stops):
                if state is not None:
                    state.feed(token)
            self.finished[r] = (
                token in self._plan.eos_ids
                or self.ends[r] >= self._plan.max_length
                or any(stop.stopped for stop in states.stops)
            )
            token = None if self.finished[r] else self._forced(r)

    def _forced(self, r: int) -> int | None:
        """Fill the row's mask, and return its next token if no scores could change that."""
        states, mask = self._states[r], self._mask[r]
        required = states.budget.required() if states.budget else []
        token = required[0] if len(required) == 1 else None
        if self._masks is None or states.grammar is None:
            return token
        self._masks.fill(states.grammar, mask)
        if np.count_nonzero(mask) == 1:
            word = int(mask.astype(bool).argmax())
            bits = int(mask[word]) & 0xFFFFFFFF
            token = 32 * word + bits.bit_length() - 1 if bits.bit_count() == 1 else token
        # Where another setting may disagree, the usual step finds out and tells the user.
        return token if token is not None and get_bit(mask, token) and not self._plan.may_ban(token) else None

    def choose(self, rows: list[int], scores: torch.Tensor) -> list[int]:
        """Pick the next token of each of these rows from its logits."""
        for processor in self._plan.row_wise:
            scores = self._apply(processor, rows, scores.float())
        if budgets := [budget for r in rows if (budget := self._states[r].budget)]:
            scores = enforce_budgets(budgets, scores.float())
        mask = None
        grammars = [grammar for r in rows if (grammar := self._states[r].grammar)]
        if self._masks is not None:
            scores = self._masks.share_eos(scores.float(), grammars, self._mask[rows])
            mask = _send(self._mask[rows], scores)

        if self._rule is not None:
            ids, ends, labels = map(torch.from_numpy, (self.ids, self.ends, self._labels))
            streams = kernels.noise_streams(ids, ends, labels, self._rule)
            tokens, starved = kernels.sample(scores, mask, self._plan.truncation, _send(streams.numpy()[rows], scores))
        elif mask is not None:
            scores, starved = kernels.apply_mask(scores, mask)
            tokens = scores.argmax(1)
        else:
            return scores.argmax(1).tolist()
        tokens, starved = torch.stack([tokens, starved]).cpu()
        if self._masks is not None:
            self._masks.report(starved, grammars)
        if any(flag and not (grammars and grammars[i].bound) for i, flag in enumerate(starved.tolist())):
            raise RuntimeError("Every score of a row is NaN or -inf. Check the model's dtype and the banned tokens.")
        return tokens.tolist()

    def _apply(self, processor: Any, rows: list[int], scores: torch.Tensor) -> torch.Tensor:
        ends = self.ends[rows]
        ids = self.ids[rows, : ends.max()]
        if type(processor) is RepetitionPenaltyLogitsProcessor:
            # It asks only which tokens occur, so a row's last token can stand in for those it must not see.
            padding = processor.prompt_ignore_length
            first = 0 if padding is None else padding.cpu().numpy()[rows, None]
            places = np.arange(ids.shape[1])
            ids = np.where((places >= first) & (places < ends[:, None]), ids, self.ids[rows, ends - 1, None])
            return RepetitionPenaltyLogitsProcessor(processor.penalty)(_send(ids, scores), scores)
        scores = scores.clone()
        for end in np.unique(ends):
            same = _send(np.flatnonzero(ends == end), scores)
            scores[same] = processor(_send(ids[ends == end, :end], scores), scores[same])
        return scores


def _send(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)
