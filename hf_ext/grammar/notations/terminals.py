"""The automata of a grammar's terminals, and where each may end."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable

from hf_ext.grammar import tree
from hf_ext.grammar.limits import StepCounter, TooComplex
from hf_ext.grammar.notations.alphabet import Alphabet
from hf_ext.grammar.notations.automata import Automaton, determinise, union
from hf_ext.grammar.tree import (
    Choice,
    Concat,
    Condition,
    Controlled,
    Directive,
    Native,
    Node,
    Regex,
    Repeat,
    Terminal,
    Text,
    Token,
)

_WORD = tree.chars([(ord(low), ord(high)) for low, high in ("09", "AZ", "__", "az")])
_MAX_COUNT = 300
_COUNTED_STEPS = 150_000
_JSON_OPENERS = {"object": "{", "array": "[", "string": '"', "integer": "-0123456789", "number": "-0123456789"}
_ANY_JSON_OPENER = '{["-0123456789tfn'


def _count(node: Node) -> int:
    return max(node.least, node.most or 0) if isinstance(node, Repeat) else 0


def counted(expression: Node) -> int:
    """The largest count of a repeat such as `{2,9}`, or 0."""
    return max((count for node in tree.walk(tree.expanded(expression)) if (count := _count(node)) > 1), default=0)


def _loosened(node: Node) -> Node:
    return tree.repeat(node.body, min(node.least, 1)) if isinstance(node, Repeat) and _count(node) > 1 else node


def _stand_in(leaf: Node) -> Node:
    """An expression that begins with the same characters as the leaf, and for a plain terminal is the same."""
    if isinstance(leaf, Directive) and leaf.kind == "json":
        schema = json.loads(leaf.source)
        kind = schema.get("type") if isinstance(schema, dict) else None
        return tree.choice(map(Text, _JSON_OPENERS.get(str(kind), _ANY_JSON_OPENER)))
    if isinstance(leaf, Native):
        return tree.NOTHING if isinstance(leaf, Token | Condition) else tree.ANY
    assert isinstance(leaf, Terminal | Controlled)
    body = tree.expanded(leaf.body)
    if any(isinstance(node, Directive | Regex) for node in tree.walk(body)):
        return tree.ANY
    return body if isinstance(leaf, Terminal) else tree.concat([body, tree.ANY])


def _is_readable(leaf: Node) -> bool:
    return isinstance(leaf, Terminal) and not any(
        isinstance(node, Directive | Regex) for node in tree.walk(tree.expanded(leaf.body))
    )


class Terminals:
    """The leaves of some rules, over one alphabet.

    Attributes:
        automata: For each plain terminal. Only llguidance can match the other leaves.
        loosened: The terminals whose automaton ignores their counts, and so matches more than they do.
        spaced_before: Characters before which no terminal has to be able to end, because a space could come first.
        spaced_words: The same, but only for a terminal whose last character is one of them too.
    """

    def __init__(self, leaves: Iterable[Node]) -> None:
        stand_ins = {leaf: _stand_in(leaf) for leaf in leaves}
        self.counter = StepCounter()
        self.alphabet = Alphabet([*stand_ins.values(), _WORD])
        self.word_characters = self.alphabet.mask(_WORD.ranges)
        self.spaced_before = self.spaced_words = 0
        self._parts: dict[Node, Node] = {tree.EMPTY: tree.EMPTY}
        self.automata: dict[Node, Automaton] = {}
        self.loosened: set[Node] = set()
        self._first: dict[Node, int] = {}
        self._yielded: dict[Node, dict[int, int]] = defaultdict(dict)
        for leaf, stand_in in stand_ins.items():
            if _is_readable(leaf):
                self._add(leaf, stand_in)
            else:
                loose = tree.rebuild(stand_in, _loosened)
                self._first[leaf] = determinise(loose, self.alphabet, self.counter).next_characters[0]

    def _add(self, leaf: Node, body: Node) -> None:
        if count := counted(body):
            with contextlib.suppress(TooComplex):
                if count <= _MAX_COUNT:
                    self.automata[leaf] = determinise(body, self.alphabet, StepCounter(_COUNTED_STEPS, self.counter))
                    return
            self.loosened.add(leaf)
        self.automata[leaf] = determinise(tree.rebuild(body, _loosened), self.alphabet, self.counter)

    def next_characters(self, leaf: Node, state: int = 0) -> int:
        return self.automata[leaf].next_characters[state] if leaf in self.automata else self._first[leaf]

    def kept(self, leaf: Node) -> dict[int, int]:
        """For each state in which a terminal may end, the characters that it takes rather than end before them."""
        if (automaton := self.automata.get(leaf)) is None:
            return {}
        if not (isinstance(leaf, Terminal) and leaf.greedy):
            return dict.fromkeys(automaton.accepting, 0)
        return {
            state: union(mask for target, mask in automaton.edges[state].items() if target in automaton.accepting)
            for state in automaton.accepting
        }

    def give_way(self, leaf: Node, state: int, characters: int) -> None:
        """Let a greedy terminal end before these characters after all."""
        self._yielded[leaf][state] = self._yielded[leaf].get(state, 0) | characters

    def endings(self, leaf: Node, following: int) -> dict[int, int]:
        """For each state in which a terminal may end, those of the `following` characters before which it may."""
        yielded, kept = self._yielded[leaf], self.kept(leaf)
        for edges in self.automata[leaf].edges if kept and self.spaced_words else ():
            for state in edges.keys() & kept:
                kept[state] |= self.spaced_words if edges[state] & self.spaced_words else 0
        return {
            state: following & (~(mask | self.spaced_before) | yielded.get(state, 0)) for state, mask in kept.items()
        }

    def has_many_letters(self, mask: int) -> bool:
        ranges = self.alphabet.chars(mask & self.word_characters).ranges
        return sum(high - low + 1 for low, high in ranges) > 20

    def taken_apart(self, leaf: Node) -> Node:
        """An expression for the parser, whose terminals are the outermost parts of this one."""
        assert isinstance(leaf, Terminal)
        body = tree.expanded(leaf.body)
        if not isinstance(body, Concat | Choice | Repeat):
            raise TooComplex
        for part in tree.children(body):
            if part not in self._parts:
                self._parts[part] = Terminal(part, leaf.label)
                self._add(self._parts[part], part)
        return tree.with_children(body, [self._parts[part] for part in tree.children(body)])
