"""Score a tree of tokens on a model that can be packed.

The tree is fed depth first and a token attends to its ancestors, so each shared prefix is computed once.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from hf_ext.devices import input_device, send
from hf_ext.engine.attention import dense_mask_kernel, is_plain_sdpa
from hf_ext.engine.interception import AttentionFunction
from hf_ext.engine.packed_model import PackedModel
from hf_ext.engine.storage import Index, Storage
from hf_ext.engine.token_tree import Choice, Node, Question, cut_branches, unanswered

_TOKENS_CPU, _TOKENS_ACCELERATOR = 384, 2048  # in one pass
_MAX_LOGITS = 256  # rows in one pass


class TreeScorer:
    """With `keeps_branches`, later questions go on from any node. Without, only the latest path stays in memory."""

    def __init__(self, model: PreTrainedModel, keeps_branches: bool) -> None:
        self.root, self._model, self._keeps_branches = Node(), PackedModel(model), keeps_branches
        self._size = _TOKENS_CPU if input_device(model).type == "cpu" else _TOKENS_ACCELERATOR
        self._storage, self._free = Storage(), list[int]()
        self._entries: dict[Node, int] = {}  # where the keys and values of each computed node are

    def answer(self, questions: Iterable[Question]) -> None:
        wanted = unanswered(questions)
        # A computed node is fed again if it gets a new question, since its logits are not kept.
        fed = [node for node in _depth_first(wanted) if node in wanted or node not in self._entries]
        for nodes in self._passes(fed, wanted):
            if not self._keeps_branches:
                self._release_all_but(_depth_first(nodes))
            self._run(nodes, wanted)

    def keep_only(self, node: Node) -> None:
        self._release_all_but(node.path())
        cut_branches(node)

    def _release_all_but(self, nodes: list[Node]) -> None:
        kept = {node: self._entries.pop(node) for node in nodes if node in self._entries}
        self._free += self._entries.values()
        self._entries = kept

    def _passes(self, nodes: list[Node], wanted: dict[Node, list[Choice]]) -> Iterator[list[Node]]:
        taken, logits = list[Node](), 0
        for node in nodes:
            if len(taken) == self._size or logits == _MAX_LOGITS:
                yield taken
                taken, logits = [], 0
            taken.append(node)
            logits += node in wanted
        if taken:
            yield taken

    @torch.no_grad()
    def _run(self, nodes: list[Node], wanted: dict[Node, list[Choice]]) -> None:
        seen = _depth_first(nodes)
        fresh = self._reserve([node for node in nodes if node not in self._entries])
        entries = np.array([fresh[node] if node in fresh else self._entries[node] for node in seen])
        places = {node: place for place, node in enumerate(seen)}
        positions, fed = np.array([node.length - 1 for node in seen]), np.array([places[node] for node in nodes])
        attention = _TreeAttention(self._storage, self._model.windows, entries, positions, fed)
        rows = [index for index, node in enumerate(nodes) if node in wanted]
        logits = self._model.logits(np.array([node.token for node in nodes]), positions[fed], rows, attention)
        self._entries |= fresh  # only now, in case the pass failed
        del self._free[: len(fresh)]
        if rows:
            _record(logits, [(nodes[row], wanted[nodes[row]]) for row in rows])

    def _reserve(self, new: list[Node]) -> dict[Node, int]:
        if (lacking := len(new) - len(self._free)) > 0:
            length = self._storage.length
            self._storage.grow(1, length + max(lacking, length // 2))
            self._free += range(length, self._storage.length)
        return dict(zip(new, self._free, strict=False))


def _depth_first(nodes: Iterable[Node]) -> list[Node]:
    """These nodes and their ancestors. Siblings come in the order in which they were first needed."""
    children: dict[Node, list[Node]] = defaultdict(list)
    known, root = set(), None
    for node in nodes:
        while node not in known and node.parent is not None:
            known.add(node)
            children[node.parent].append(node)
            node = node.parent
        root = root or node
    order, pending = [], [] if root is None else children[root][::-1]
    while pending:
        order.append(node := pending.pop())
        pending += children.get(node, [])[::-1]
    return order


def _record(logits: torch.Tensor, asked: list[tuple[Node, list[Choice]]]) -> None:
    choices = [(row, node, choice) for row, (node, own) in enumerate(asked) for choice in own]
    sizes = np.array([len(choice) for *_, choice in choices])
    tokens = np.fromiter(itertools.chain.from_iterable(choice for *_, choice in choices), np.int64)
    places = np.stack([np.repeat([row for row, *_ in choices], sizes), tokens])
    found = logits.float().log_softmax(1)[tuple(send(places, logits.device))].cpu().numpy()
    with np.errstate(invalid="ignore"):  # whoever asked reports a NaN
        totals = np.logaddexp.reduceat(found, sizes.cumsum() - sizes)
    for (_, node, choice), total in zip(choices, totals.tolist(), strict=True):
        node.logprobs[choice] = total


class _TreeAttention:
    """One pass. The nodes that it sees, depth first, have these `entries` and `positions`. It feeds those at `fed`."""

    def __init__(
        self,
        storage: Storage,
        windows: dict[torch.nn.Module, int | None],
        entries: np.ndarray,
        positions: np.ndarray,
        fed: np.ndarray,
    ) -> None:
        self._storage, self._windows, self.calls = storage, windows, 0
        self._seen, self._written = Index(entries), Index(entries[fed])
        # A node's descendants follow it without a break, up to the next node that is no deeper than itself.
        ends, path = np.full(len(positions), len(positions)), list[int]()
        for index, position in enumerate(positions.tolist()):
            if position < len(path):
                ends[path[position:]] = index
            path[position:] = [index]
        self._mask = functools.cache(functools.partial(_mask, Index(np.stack([positions, ends])), Index(fed)))

    def __call__(
        self,
        usual: AttentionFunction,
        eager: AttentionFunction,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if module not in self._windows:  # a hook is running another model
            return usual(module, query, key, value, attention_mask, **kwargs)
        key, value = (self._with_ancestors(number, new) for number, new in enumerate((key, value), 2 * self.calls))
        self.calls += 1
        mask = self._mask(query.device, query.dtype, self._windows[module])
        kernel = dense_mask_kernel(usual, eager, kwargs)
        if query.is_cpu and is_plain_sdpa(kernel, kwargs):  # transformers would copy the keys for each query head
            result = scaled_dot_product_attention(query, key, value, mask, scale=kwargs.get("scaling"), enable_gqa=True)
            return result.transpose(1, 2).contiguous(), None
        return kernel(module, query, key, value, mask, **kwargs)

    def _with_ancestors(self, number: int, new: torch.Tensor) -> torch.Tensor:
        new = new[0].transpose(0, 1)
        stored = self._storage.tensor(number, new).index_copy_(0, self._written.on(new.device), new)
        return stored.index_select(0, self._seen.on(new.device)).transpose(0, 1)[None]


def _mask(tree: Index, fed: Index, device: torch.device, dtype: torch.dtype, window: int | None) -> torch.Tensor:
    (positions, ends), queries = tree.on(device), fed.on(device)[:, None]
    hidden = (torch.arange(len(positions), device=device) > queries) | (queries >= ends)
    if window is not None:
        hidden |= positions <= positions[queries] - window
    mask = torch.zeros(hidden.shape, dtype=dtype, device=device)
    return mask.masked_fill_(hidden, torch.finfo(dtype).min)[None, None]
