"""One call's grammar masks: filled on the host, then applied on the scores' device."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.row import Ending, Row, get_bit


class Masks:
    """Turns rows into packed masks. With `strict`, a forbidden token other than `pad_id` is an error."""

    def __init__(self, ending: Ending, pad_id: int | None, strict: bool) -> None:
        self.ending = ending
        self._pad_id, self._strict = pad_id, strict
        self._unread: tuple[torch.Tensor, list[bool]] | None = None
        self._warned = False

    def fill(self, row: Row, mask: np.ndarray) -> None:
        if row.forbidden is not None and row.forbidden != self._pad_id and self._strict:
            raise GrammarError(
                f"Token {row.forbidden} was emitted although the grammar forbids it. If a later logits processor "
                "bans all that the grammar allows, put the GrammarLogitsProcessor after it."
            )
        row.fill(mask, self.ending)

    def share_eos(self, scores: torch.Tensor, rows: Sequence[Row], mask: np.ndarray) -> torch.Tensor:
        """Where a row may end, give the call's EOS the probability of the EOS ids that would not end it."""
        eos, others = self.ending.eos[0], self.ending.other_eos
        ending = [r for r, row in enumerate(rows) if others and row.bound and get_bit(mask[r], eos)]
        if not ending:
            return scores
        scores = scores.clone()
        for r in ending:
            total = torch.stack([scores[r, token] for token in (eos, *others)]).logsumexp(0)
            scores[r, eos] = total.masked_fill(scores[r, eos] == -math.inf, -math.inf)  # min_new_tokens still holds
        return scores

    def report(self, starved: torch.Tensor, rows: Sequence[Row]) -> None:
        """Warn once if the grammar overruled another processor. Off the CPU that is a step late, to save a wait."""
        if self._warned or not self._strict:
            return
        latest = starved if starved.is_cpu else starved.to("cpu", non_blocking=True), [row.bound for row in rows]
        ready, self._unread = (latest, None) if starved.is_cpu else (self._unread, latest)
        if ready is not None and any(flag and live for flag, live in zip(ready[0].tolist(), ready[1], strict=True)):
            self._warned = True
            warnings.warn(
                "Another setting (such as min_new_tokens, forced_eos_token_id or no_repeat_ngram_size) banned "
                "every token that the grammar allows. The grammar took precedence.",
                stacklevel=2,
            )
