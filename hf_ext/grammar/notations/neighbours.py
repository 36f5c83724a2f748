"""Which terminals can come first, and which after each other."""

from hf_ext.grammar import tree
from hf_ext.grammar.notations.lengths import least_lengths
from hf_ext.grammar.tree import Choice, Concat, Controlled, Ignored, Name, Native, Node, Repeat, Rules, Terminal


class Neighbours:
    """The FIRST and FOLLOW sets of the rules' leaves, as masks in which bit `i` is `leaves[i]`.

    With `hurried`, they describe only the shortest way from each place to the end.
    """

    def __init__(self, rules: Rules, hurried: bool = False) -> None:
        self._rules, self._hurried, self._lengths = rules, hurried, least_lengths(rules)
        nodes = tree.walk(rules["start"], parts=tree.through(rules))
        self.leaves: list[Node] = [node for node in nodes if isinstance(node, Terminal | Controlled | Native | Ignored)]
        self._first = dict.fromkeys(nodes, 0) | {leaf: 1 << index for index, leaf in enumerate(self.leaves)}
        while sum(map(self._extend_first, nodes)):
            pass
        self.follow = dict.fromkeys(nodes, 0)
        while sum(map(self._extend_follow, reversed(nodes))):
            pass
        self.first = self._first[rules["start"]]

    def _leading(self, node: Node) -> int:
        return 0 if self._hurried and not self._lengths[node] else self._first[node]

    def _extend_first(self, node: Node) -> bool:
        before = mask = self._first[node]
        for part in (self._rules[node.name],) if isinstance(node, Name) else tree.children(node):
            if not (self._hurried and isinstance(node, Choice) and self._lengths[part] > self._lengths[node]):
                mask |= self._leading(part)
            if isinstance(node, Concat) and self._lengths[part]:
                break
        self._first[node] = mask
        return mask != before

    def _extend_follow(self, node: Node) -> bool:
        after, changed = self.follow[node], False
        if isinstance(node, Repeat) and (node.least > 1 if self._hurried else node.most != 1):
            after |= self._leading(node.body)
        for part in (self._rules[node.name],) if isinstance(node, Name) else reversed(tree.children(node)):
            changed |= bool(after & ~self.follow[part])
            self.follow[part] |= after
            if isinstance(node, Concat):
                after = self._leading(part) | (0 if self._lengths[part] else after)
        return changed
