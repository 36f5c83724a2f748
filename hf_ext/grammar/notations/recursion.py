"""Rewrite right recursion, for which an Earley parser takes time that grows with the text, as repeats."""

from collections import defaultdict

from hf_ext.grammar import tree
from hf_ext.grammar.derivations import reachable
from hf_ext.grammar.limits import StepCounter, depth_first
from hf_ext.grammar.notations.graphs import Edges, eliminate_states, left_linear
from hf_ext.grammar.tree import EMPTY, Choice, Concat, Name, Node, Repeat, Rules, choice, concat

_MAX_SOLVED = 8  # rules in one cycle; the expression can grow exponentially with their number


def without_tail_recursion(rules: Rules) -> Rules:
    """`list ::= item ("," list)?` becomes `list ::= (item ",")* item`."""
    cycles = _cycles({name: _tails(body) for name, body in rules.items()})
    if not cycles:
        return rules
    rules = dict(rules)
    for cycle in cycles:
        members = set(cycle)
        graph: Edges[str] = {name: _by_tail(rules[name], members) for name in cycle}
        if len(cycle) <= _MAX_SOLVED:
            rules |= {name: eliminate_states(graph, name, StepCounter()) for name in cycle}
            continue
        bodies = [body for name, body in rules.items() if name not in members]
        others = Concat((Name("start"), *bodies, *(label for edges in graph.values() for label in edges.values())))
        for name in sorted(members & {node.name for node in tree.walk(others) if isinstance(node, Name)}):
            rules |= left_linear(graph, name, name)
    return reachable(rules)


def _tails(node: Node) -> list[str]:
    """The names that can come last, outside any loop. Parametric rules are left as they are."""
    if isinstance(node, Name):
        return [] if node.value else [node.name]
    if isinstance(node, Repeat) and node.most == 1:
        return _tails(node.body)
    if isinstance(node, Concat):
        return _tails(node.parts[-1])
    return [name for part in node.parts for name in _tails(part)] if isinstance(node, Choice) else []


def _cycles(graph: dict[str, list[str]]) -> list[list[str]]:
    """Kosaraju's strongly connected components, without the single names that do not use themselves."""
    users: dict[str, list[str]] = defaultdict(list)
    for name, used in graph.items():
        for other in used:
            users[other].append(name)
    left, components = {name: users[name] for name in graph}, []
    for name in reversed(depth_first({**graph, "": list(graph)}, "")[0]):
        if name in left:
            components.append(depth_first(left, name)[0])
            for member in components[-1]:
                del left[member]
    return [names for names in components if len(names) > 1 or names[0] in graph[names[0]]]


def _by_tail(node: Node, names: set[str]) -> dict[str | None, Node]:
    """What comes before each of `names` where that is last. Under None, all the other ways."""
    if names.isdisjoint(_tails(node)):
        return {None: node}
    if isinstance(node, Name):
        return {node.name: EMPTY}
    if isinstance(node, Concat):
        return {name: concat([*node.parts[:-1], rest]) for name, rest in _by_tail(node.parts[-1], names).items()}
    options: dict[str | None, list[Node]] = defaultdict(list)
    for part in (node.body, EMPTY) if isinstance(node, Repeat) else tree.children(node):
        for name, before in _by_tail(part, names).items():
            options[name].append(before)
    return {name: choice(parts) for name, parts in options.items()}
