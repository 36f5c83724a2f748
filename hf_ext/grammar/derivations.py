"""What rules derive. The one search for shortest derivations finds both dead ends and the quickest ways to close."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from hf_ext.grammar import tree
from hf_ext.grammar.tree import Both, Choice, Concat, Name, Needed, Node, Parts, Repeat, Rules

LONGEST = 10**12  # stands for any greater length, which nested repeats soon reach


def reachable(rules: Rules) -> Rules:
    """The rules that "start" leads to, each after those it uses, apart from cycles."""
    used = (node.name for node in tree.walk(Name("start"), parts=tree.through(rules)) if isinstance(node, Name))
    return {name: rules[name] for name in used}


def rebuild_rules(rules: Rules, change: Callable[[Node], Node]) -> Rules:
    return {name: tree.rebuild(body, change) for name, body in rules.items()}


def substituted(rules: Rules, replacements: dict[Node, Node]) -> Rules:
    return rebuild_rules(rules, lambda node: replacements.get(node, node)) if replacements else rules


def shortest(roots: Iterable[Node], parts: Parts, leaf_length: Callable[[Node], float]) -> dict[Node, float]:
    """The length of each node's shortest text, or infinity. A node comes after the parts that its text is made of.

    This is Knuth's generalisation of Dijkstra's algorithm: a node is ready once enough of its parts are settled.
    """
    nodes = tree.walk(*roots, parts=parts)
    users: dict[Node, list[int]] = defaultdict(list)
    missing = [0] * len(nodes)  # how many more parts each node waits for
    ready: list[tuple[float, int]] = []
    for index, node in enumerate(nodes):
        own = parts(node)
        if isinstance(node, Repeat | Needed) and not node.least:
            ready.append((0, index))
        elif own or isinstance(node, Choice | Needed):
            missing[index] = _parts_needed(node, len(own))
            for part in own:
                users[part].append(index)
        elif (length := leaf_length(node)) < math.inf:
            ready.append((length, index))
    heapq.heapify(ready)
    lengths: dict[Node, float] = {}
    while ready:
        length, index = heapq.heappop(ready)
        lengths[nodes[index]] = length
        for user in users.get(nodes[index], ()):
            missing[user] -= 1
            if missing[user] == 0:
                heapq.heappush(ready, (_length(nodes[user], length, lengths), user))
    return lengths | {node: math.inf for node in nodes if node not in lengths}


def _parts_needed(node: Node, count: int) -> int:
    if isinstance(node, Needed):
        return node.least
    return count if isinstance(node, Concat | Both) else 1


def _length(node: Node, last: float, lengths: dict[Node, float]) -> float:
    """`last` is the length of the part that `node` waited for longest."""
    if isinstance(node, Concat):
        return min(sum(map(lengths.__getitem__, node.parts)), LONGEST)
    return min(node.least * last, LONGEST) if isinstance(node, Repeat) else last
