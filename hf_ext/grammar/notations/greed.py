"""Lark's terminals are greedy. Find where that would leave an output no way to end, and where `%ignore` applies."""

from collections.abc import Iterator
from typing import NamedTuple

from hf_ext.grammar import tree
from hf_ext.grammar.derivations import rebuild_rules
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.notations.alphabet import bits
from hf_ext.grammar.notations.automata import union
from hf_ext.grammar.notations.linking import label_of
from hf_ext.grammar.notations.neighbours import Neighbours
from hf_ext.grammar.notations.terminals import Terminals
from hf_ext.grammar.tree import Condition, Controlled, Ignored, Native, Node, Rules, Terminal


class Swallow(NamedTuple):
    """In these states, `terminal` would take every character that can lead on to `closer`."""

    terminal: Terminal
    closer: Node
    states: set[int]


def ignorable_before(leaf: Node, ignored: tuple[Terminal, ...], terminals: Terminals) -> tuple[Terminal, ...]:
    """The ignored terminals after which `leaf` can still come. A comment that no newline may end is not one."""
    exits = terminals.next_characters(leaf)
    usable = () if exits else ignored
    for _ in ignored if exits else ():
        usable = tuple(each for each in ignored if any(exits & ~kept for kept in terminals.kept(each).values()))
        exits |= union(map(terminals.next_characters, usable))
    return usable


def swallows(rules: Rules, ignored: tuple[Terminal, ...], terminals: Terminals) -> Iterator[Swallow]:
    """Only what an output needs on its shortest way to the end counts as a closer."""
    if not any(any(terminals.kept(leaf).values()) for leaf in terminals.automata):
        return
    neighbours = Neighbours(rules, hurried=True)
    exits = []
    for leaf in neighbours.leaves:
        first = terminals.next_characters(leaf)
        exits.append(
            first and first | union(map(terminals.next_characters, ignorable_before(leaf, ignored, terminals)))
        )
    for leaf in neighbours.leaves:
        kept = {state: mask for state, mask in terminals.kept(leaf).items() if mask}
        for index in bits(neighbours.follow[leaf] if kept else 0):
            terminals.counter.spend(1 + len(kept) // 8)
            states = {state for state, mask in kept.items() if exits[index] and not exits[index] & ~mask}
            if states and isinstance(leaf, Terminal):
                yield Swallow(leaf, neighbours.leaves[index], states)


def refuse_if_endless(swallow: Swallow, terminals: Terminals) -> None:
    """For a grammar in which the terminal cannot be made to give way."""
    automaton = terminals.automata[swallow.terminal]
    if swallow.states <= automaton.leading_to(automaton.accepting - swallow.states):
        return
    raise GrammarError(
        f"The terminal {swallow.terminal.label} would swallow the {label_of(swallow.closer) or 'rule'} after it, so "
        "the output could never end. Leave the first character of what follows out of the terminal, as in /[^<]+/, "
        'or match up to a closer with a lazy rule, as in body[lazy]: /.*/ "</note>".'
    )


def with_gaps(rules: Rules, ignored: tuple[Terminal, ...], once: bool, terminals: Terminals | None) -> Rules:
    """Ignored text may stand before each terminal, and at the end."""
    gaps: dict[tuple[Terminal, ...], Ignored] = {}

    def gap(usable: tuple[Terminal, ...]) -> Node:
        return gaps.setdefault(usable, Ignored(usable, once)) if usable else tree.EMPTY

    def spaced(node: Node) -> Node:
        if not isinstance(node, Terminal | Controlled | Native) or isinstance(node, Condition):
            return node
        return tree.concat([gap(ignorable_before(node, ignored, terminals) if terminals else ignored), node])

    if not ignored:
        return rules
    rules = rebuild_rules(rules, spaced)
    return {**rules, "start": tree.concat([rules["start"], gap(ignored)])}


def filled(node: Node) -> Node:
    """A place for ignored text as a repeat of its terminals. Any other node stays as it is."""
    return tree.repeat(tree.choice(node.ignored), 0, 1 if node.once else None) if isinstance(node, Ignored) else node
