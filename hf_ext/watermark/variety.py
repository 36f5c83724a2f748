"""Give marked samples of one prompt variety, by leaving the opening of each unmarked.

An output's opening lasts until its tokens' surprisal adds up to `OPENING_NATS`. So two samples have the same opening
with a chance of at most exp(-OPENING_NATS). The idea is from Christ, Gunn and Zamir, "Undetectable watermarks for
language models" (2023).
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from hf_ext.devices import send
from hf_ext.kernels import Truncation, surprisals

OPENING_NATS = 8.0


@dataclass(slots=True)
class _OpeningToken:
    """A token of an opening, with the tokens that have been picked after it."""

    surprisal: float = 0.0
    children: dict[int, Self] = field(default_factory=dict)


class Openings:
    """Follows openings through a loop that is not ours, and so may draft, rewind, or force tokens.

    Picks are kept in a tree, and a row's total is the sum along its tokens. A token that was not picked here counts as
    forced. An assistant's pick is overwritten by the target's, which always comes later.
    """

    def __init__(self) -> None:
        self._roots: dict[Hashable, _OpeningToken] = {}

    def unfinished(self, names: Sequence[Hashable | None], outputs: np.ndarray) -> dict[int, _OpeningToken]:
        """The rows that are still in their opening. A name tells a row from others, and None means no variety."""
        found = {}
        for row, name in enumerate(names):
            if name is None:
                continue
            node, nats_left = self._roots.setdefault(name, _OpeningToken()), OPENING_NATS
            for token in map(int, outputs[row]):
                node = node.children.get(token) or node.children.setdefault(token, _OpeningToken())
                nats_left -= node.surprisal
                if nats_left <= 0:
                    break
            else:
                found[row] = node
        return found

    def record(self, unfinished: dict[int, _OpeningToken], scores: torch.Tensor, tokens: torch.Tensor) -> None:
        """Note the picks of the rows that `unfinished` returned. `scores` and `tokens` hold all rows."""
        if not unfinished:
            return
        rows = send(np.array(list(unfinished)), scores.device)
        picked = tokens[rows]
        nats = surprisals(scores[rows], None, Truncation(), picked)
        for node, token, surprisal in zip(unfinished.values(), picked.tolist(), nats.tolist(), strict=True):
            node.children.setdefault(token, _OpeningToken()).surprisal = surprisal
