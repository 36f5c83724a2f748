"""Answer questions about given tokens on the engine."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from hf_ext.engine.memory.keeper import Keeper
from hf_ext.engine.memory.tree import MediaSpan, Origin
from hf_ext.engine.prefix_cache import release
from hf_ext.engine.scoring import Asked, Scoring
from hf_ext.engine.session import Session
from hf_ext.engine.token_tree import Choice, Node, Question, cut_branches, unanswered
from hf_ext.engine.work import Work

_AT_ONCE, _AT_ONCE_RECURRENT = 256, 32  # sequences; each of the latter has a state


class EngineScorer:
    """Later questions go on from what earlier ones computed, as far as memory allows."""

    def __init__(self, session: Session) -> None:
        self._engine, self._context = session.engine, session.context
        self._tree = session.engine.scheduler.tree
        self._own = None
        if self._context.keeper is None:
            self._own = self._context.keeper = Keeper(self._tree)
            weakref.finalize(self, release, self._engine, self._own)

    def answer(self, questions: Iterable[Question], media: MediaSpan | None = None) -> None:
        """All their sequences have `media`."""
        tasks = [Scoring(n, *chain, media) for n, chain in enumerate(_chains(unanswered(questions)))]
        capacity = _AT_ONCE_RECURRENT if self._tree.layout.recurrent else _AT_ONCE
        prompts = [[task].copy for task in tasks]
        for _ in self._engine.run(Work(self._context, capacity, prompts, lambda _: ())) if tasks else ():
            pass

    def keep_only(self, node: Node) -> None:
        cut_branches(node)
        if (keeper := self._own) is not None:
            origin, tokens = Origin(self._context.version), np.array([step.token for step in node.path()])
            self._engine.do(lambda: keeper.keep_only(keeper.tree.find(origin, tokens)))


def _chains(wanted: dict[Node, list[Choice]]) -> Iterator[tuple[np.ndarray, list[Asked]]]:
    """Depth first, each line of wanted nodes that follow one another, with the tokens up to its last."""
    tokens, chain = np.empty(max((node.length for node in wanted), default=0), np.int64), list[Asked]()
    for node in _depth_first(wanted):
        if chain and (node.parent is not chain[-1][0] or node not in wanted):
            yield tokens[: chain[-1][0].length].copy(), chain
            chain = []
        tokens[node.length - 1] = node.token
        if node in wanted:
            chain.append((node, wanted[node]))
    if chain:
        yield tokens[: chain[-1][0].length].copy(), chain


def _depth_first(nodes: Iterable[Node]) -> Iterator[Node]:
    """These nodes and their ancestors. Siblings come in the order in which they were first needed."""
    children: dict[Node, list[Node]] = defaultdict(list)
    known, root = set(), None
    for node in nodes:
        while node not in known and node.parent is not None:
            known.add(node)
            children[node.parent].append(node)
            node = node.parent
        root = root or node
    pending = [] if root is None else children[root][::-1]
    while pending:
        yield (node := pending.pop())
        pending += children.get(node, [])[::-1]
