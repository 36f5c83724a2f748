"""Give the lexer as much of a grammar as it can take, since it is far faster than the parser."""

import itertools

from hf_ext.grammar import tree
from hf_ext.grammar.derivations import reachable, rebuild_rules
from hf_ext.grammar.notations.stretches import Stretches
from hf_ext.grammar.tree import (
    EMPTY,
    Choice,
    Concat,
    Controlled,
    Name,
    Native,
    Node,
    Repeat,
    Rules,
    Terminal,
    Text,
    concat,
)

_MAX_SIZE = 200_000  # nodes of a terminal, with shared ones counted each time
_MAX_DEPTH = 100


def with_largest_terminals(rules: Rules, across_rules: bool = False) -> Rules:
    """The same context-free language, with each regular stretch as one terminal.

    With `across_rules`, a stretch runs from one recursion to the next, even through the loops and rules on its way.
    `(text | group)*` then has no place where one `text` must end and the next begin, but its terminals are larger.
    """
    fusion = _Fusion(rebuild_rules(rules, lambda node: node.body if isinstance(node, Terminal) else node))
    rules = reachable(fusion.inlined)
    if across_rules:
        rules = reachable(Stretches(rules, fusion.is_regular).rules)
    return {name: fusion.wrap(body, {}) for name, body in rules.items()}


def with_single_characters(rules: Rules) -> Rules:
    """The same language, with terminals so short that none can swallow another. It needs no analysis, but is slow."""
    letters: dict[str, Terminal] = {}

    def split(node: Node) -> Node:
        if isinstance(node, Text):
            return concat(letters.setdefault(char, Terminal(Text(char))) for char in node.text)
        return Terminal(node) if isinstance(node, tree.Chars) else node

    return rebuild_rules(rules, split)


class _Fusion:
    def __init__(self, rules: Rules) -> None:
        self._extents: dict[Node, tuple[int, int] | None] = {}  # size and depth, or None for what is not regular
        self._terminals: dict[tuple[object, ...], Terminal] = {}
        self.inlined: dict[str, Node] = {}
        for name, body in reachable(rules).items():
            self.inlined[name] = tree.rebuild(body, self._inline)

    def is_regular(self, root: Node) -> bool:
        for node in () if root in self._extents else tree.walk(root):
            below = [self._extents[child] for child in tree.children(node)]
            extents = [extent for extent in below if extent]
            size, depth = 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)
            fits = not isinstance(node, Concat | Choice | Repeat) or (size <= _MAX_SIZE and depth <= _MAX_DEPTH)
            regular = fits and all(below) and not isinstance(node, Name | Native | Controlled)
            self._extents[node] = (size, depth) if regular or isinstance(node, tree.Both | tree.Not) else None
        return self._extents[root] is not None

    def _inline(self, node: Node) -> Node:
        body = self.inlined.get(node.name) if isinstance(node, Name) else None
        return body if body is not None and self.is_regular(body) else node

    def wrap(self, node: Node, wrapped: dict[Node, Node]) -> Node:
        if self.is_regular(node):
            return self._terminal(node)
        if node not in wrapped:
            parts = list(tree.children(node))
            if isinstance(node, Concat):
                runs = itertools.groupby(self._flattened(node), self.is_regular)
                parts = [part for regular, run in runs for part in self._joined(list(run), regular, Concat)]
            elif isinstance(node, Choice):
                regular = list(filter(self.is_regular, parts))
                parts = [*self._joined(regular, True, Choice), *itertools.filterfalse(self.is_regular, parts)]
            wrapped[node] = tree.with_children(node, [self.wrap(part, wrapped) for part in parts])
        return wrapped[node]

    def _flattened(self, node: Node) -> list[Node]:
        if not isinstance(node, Concat) or self.is_regular(node):
            return [node]
        return [piece for part in node.parts for piece in self._flattened(part)]

    def _joined(self, parts: list[Node], regular: bool, kind: type[Concat | Choice]) -> list[Node]:
        whole = kind(tuple(parts))
        return [whole] if regular and len(parts) > 1 and self.is_regular(whole) else parts

    def _terminal(self, body: Node) -> Node:
        """Stretches that are written alike share a terminal, which spares the analysis of its twins."""
        key = (type(body), *(part.text if isinstance(part, Text) else part for part in _parts(body)))
        return EMPTY if body is EMPTY else self._terminals.setdefault(key, Terminal(body))


def _parts(node: Node) -> tuple[Node, ...]:
    return node.parts if isinstance(node, Concat | Choice) else (node,)
