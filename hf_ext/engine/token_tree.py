"""Sequences of tokens as a tree, and what is known of the token after each."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

Choice = tuple[int, ...]  # any one of these tokens


class Node:
    """The sequence from the root, which is empty, to here."""

    __slots__ = ("children", "length", "logprobs", "parent", "token")

    def __init__(self, parent: "Node | None" = None, token: int = -1) -> None:
        self.parent, self.token = parent, token
        self.length: int = 0 if parent is None else parent.length + 1
        self.children: dict[int, Node] = {}
        self.logprobs: dict[Choice, float] = {}

    def then(self, tokens: Iterable[int]) -> "Node":
        node = self
        for token in tokens:
            if token not in node.children:
                node.children[token] = Node(node, token)
            node = node.children[token]
        return node

    def path(self) -> list["Node"]:
        """Its ancestors and itself, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Question(NamedTuple):
    """How likely is it that `choice` comes after `node`?"""

    node: Node
    choice: Choice

    @property
    def logprob(self) -> float:
        """Known once a scorer has answered."""
        return self.node.logprobs[self.choice]


class Scorer(Protocol):
    root: Node

    def answer(self, questions: Iterable[Question]) -> None: ...

    def keep_only(self, node: Node) -> None:
        """Forget all but the path to `node`."""


def unanswered(questions: Iterable[Question]) -> dict[Node, list[Choice]]:
    found: dict[Node, list[Choice]] = {}
    for node, choice in dict.fromkeys(questions):
        if choice not in node.logprobs:
            found.setdefault(node, []).append(choice)
    return found


def cut_branches(node: Node) -> None:
    """Leave only the path to `node` in its tree."""
    node.children = {}
    for step in node.path():
        assert step.parent is not None
        step.parent.children = {step.token: step}
