"""A given sequence's part in a step: the log-probabilities of some tokens after each of its last positions."""

import itertools
from collections.abc import Hashable

import numpy as np
import torch

from hf_ext.devices import send
from hf_ext.engine.memory.tree import MediaSpan
from hf_ext.engine.token_tree import Choice, Node
from hf_ext.engine.work import Task

Asked = tuple[Node, list[Choice]]


class Scoring(Task):
    """`asked` has an item for each of the last tokens. The answers are written into the nodes."""

    def __init__(self, key: Hashable, tokens: np.ndarray, asked: list[Asked], media: MediaSpan | None) -> None:
        super().__init__(key, media=media)
        self._tokens, self.asked = tokens, asked

    @property
    def tokens(self) -> np.ndarray:
        return self._tokens

    @property
    def first_wanted(self) -> int:
        return len(self._tokens) - len(self.asked)

    @property
    def finished(self) -> bool:
        return not self.asked


def record_answers(logits: torch.Tensor, asked: list[Asked]) -> None:
    """`logits` has a row for each of `asked`."""
    choices = [(row, node, choice) for row, (node, own) in enumerate(asked) for choice in own]
    sizes = np.array([len(choice) for *_, choice in choices])
    tokens = np.fromiter(itertools.chain.from_iterable(choice for *_, choice in choices), np.int64)
    places = np.stack([np.repeat([row for row, *_ in choices], sizes), tokens])
    found = logits.float().log_softmax(1)[tuple(send(places, logits.device))].cpu().numpy()
    with np.errstate(invalid="ignore"):  # whoever asked reports a NaN
        totals = np.logaddexp.reduceat(found, sizes.cumsum() - sizes)
    for (_, node, choice), total in zip(choices, totals.tolist(), strict=True):
        node.logprobs[choice] = total
