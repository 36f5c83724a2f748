"""Find the regular stretches of text between one recursion of a grammar and the next."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

from hf_ext.grammar import tree
from hf_ext.grammar.notations.graphs import Edges, left_linear
from hf_ext.grammar.tree import (
    EMPTY,
    NOTHING,
    Choice,
    Concat,
    Name,
    Node,
    Repeat,
    Rules,
    choice,
    concat,
    repeat,
)

_MAX_CALLS = 8  # in one rule, which may need a terminal for each pair of them

# The regular texts from one call to the next, by the numbers of the two. None is the start, or the end.
_Between = dict[tuple[int | None, int | None], Node]


class Stretches:
    """Writes rules as automata whose edges are a regular text and then a call: a part that is left to its own rule."""

    def __init__(self, rules: Rules, is_regular: Callable[[Node], bool]) -> None:
        self._source, self._is_regular = rules, is_regular
        self._names: dict[Node, str] = {rules["start"]: "start"}
        self._pending = [rules["start"]]
        self.rules: dict[str, Node] = {}
        for root in self._pending:
            self._calls: list[Node] = []
            graph: Edges[int] = defaultdict(dict, {-1: {}})
            for (source, target), text in self._between(root, []).items():
                label = text if target is None else concat([text, self._calls[target]])
                graph[-1 if source is None else source][target] = label
            self.rules |= left_linear(graph, -1, self._names[root])

    def _between(self, node: Node, inside: list[Node]) -> _Between:
        if self._is_regular(node):
            return {(None, None): node}
        if isinstance(node, Name):
            return self._between(self._source[node.name], inside)
        is_full = len(self._calls) > _MAX_CALLS or len(inside) > _MAX_CALLS
        if inside and (is_full or node in inside or self._is_bracketed(node)):
            return self._call(self._rule_for(node))
        inside = [*inside, node]
        if isinstance(node, Concat):
            return functools.reduce(_then, (self._between(part, inside) for part in node.parts))
        if isinstance(node, Choice):
            return _either(self._between(part, inside) for part in node.parts)
        if not isinstance(node, Repeat):
            return self._call(node)
        if max(node.least, node.most or 0) > _MAX_CALLS:
            return self._call(tree.with_children(node, [self._rule_for(node.body)]))
        copies = [self._between(node.body, inside) for _ in range(node.most or max(node.least, 1))]
        rest: _Between = {(None, None): EMPTY}
        if node.most is None:
            copies[-1] = _looped(copies[-1])
        for count in reversed(range(len(copies))):
            rest = _either([_then(copies[count], rest), {(None, None): EMPTY} if count >= node.least else {}])
        return rest

    def _is_bracketed(self, node: Node) -> bool:
        edges = (node.parts[0], node.parts[-1]) if isinstance(node, Concat) else ()
        return bool(edges) and all(self._is_regular(edge) and tree.widths(edge)[edge][0] for edge in edges)

    def _call(self, call: Node) -> _Between:
        self._calls.append(call)
        return {(None, len(self._calls) - 1): EMPTY, (len(self._calls) - 1, None): EMPTY}

    def _rule_for(self, node: Node) -> Name:
        if node not in self._names:
            self._names[node] = f"{len(self._names)} call"
            self._pending.append(node)
        return Name(self._names[node])


def _either(options: Iterable[_Between]) -> _Between:
    texts = defaultdict(list)
    for option in options:
        for ends, text in option.items():
            texts[ends].append(text)
    return {ends: choice(parts) for ends, parts in texts.items()}


def _across(first: _Between, middle: Node, second: _Between) -> _Between:
    """The texts that end `first` and go on, after `middle`, into `second`."""
    return {
        (source, target): concat([tail, middle, head])
        for (source, end), tail in first.items()
        if end is None
        for (start, target), head in second.items()
        if start is None
    }


def _then(first: _Between, second: _Between) -> _Between:
    before = {ends: text for ends, text in first.items() if ends[1] is not None}
    after = {ends: text for ends, text in second.items() if ends[0] is not None}
    return before | after | _across(first, EMPTY, second)


def _looped(body: _Between) -> _Between:
    """One or more times."""
    plain = body.get((None, None), NOTHING)
    run = repeat(plain)
    calls = {ends: text for ends, text in body.items() if ends != (None, None)}
    edged = {
        ends: concat([run if ends[0] is None else EMPTY, text, run if ends[1] is None else EMPTY])
        for ends, text in calls.items()
    }
    return _either([edged, _across(calls, run, calls), {} if plain is NOTHING else {(None, None): repeat(plain, 1)}])
