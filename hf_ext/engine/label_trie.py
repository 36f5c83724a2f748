"""Labels as a trie of tokens, so that what they share is scored once."""

from dataclasses import dataclass, field

import numpy as np
import torch

from hf_ext.devices import send


@dataclass(eq=False)
class LabelBranch:
    """A prefix of some labels, after which the model's logits are needed. The root is the empty prefix."""

    parent: "LabelBranch | None" = None
    token: int = -1  # the prefix's last
    depth: int = 0
    edges: dict[int, int] = field(default_factory=dict)  # each token that can follow, and that edge's number
    children: list["LabelBranch"] = field(default_factory=list)

    @property
    def prefix(self) -> tuple[int, ...]:
        return tuple(branch.token for branch in self.path()[1:])

    def path(self) -> list["LabelBranch"]:
        """From the root to itself."""
        branches = [self]
        while (parent := branches[-1].parent) is not None:
            branches.append(parent)
        return branches[::-1]


class LabelTrie:
    """A prompt's scores are an array with the log-probability of each edge."""

    def __init__(self, labels: list[tuple[int, ...]]) -> None:
        self.labels, self.size = labels, 0
        self.root, self.ends, paths = LabelBranch(), list[LabelBranch](), []  # each label's last branch
        children: dict[tuple[LabelBranch, int], LabelBranch] = {}
        for label in labels:
            branch = self.root
            for depth, token in enumerate(label):
                if depth:
                    if (key := (branch, label[depth - 1])) not in children:
                        children[key] = LabelBranch(*key, depth)
                        branch.children.append(children[key])
                    branch = children[key]
                if token not in branch.edges:
                    branch.edges[token] = self.size
                    self.size += 1
                paths.append(branch.edges[token])
            self.ends.append(branch)
        self._paths, self._starts = np.array(paths), np.cumsum([0, *map(len, labels[:-1])])

    def probabilities(self, scores: np.ndarray) -> list[float]:
        totals = np.add.reduceat(scores[self._paths], self._starts)
        if not np.isfinite(totals.max()):
            raise RuntimeError("The labels' scores are NaN or -inf. Check the model's dtype.")
        return torch.from_numpy(totals).softmax(0).tolist()


def score_edges(logits: torch.Tensor, branches: list[LabelBranch], scores: list[np.ndarray]) -> None:
    """Each row of `logits` follows one branch. Write its edges' log-probabilities into that branch's array."""
    places = np.array([(row, token) for row, branch in enumerate(branches) for token in branch.edges]).T.copy()
    found = iter(logits.float().log_softmax(1)[tuple(send(places, logits.device))].tolist())
    for branch, array in zip(branches, scores, strict=True):
        for edge in branch.edges.values():
            array[edge] = next(found)
