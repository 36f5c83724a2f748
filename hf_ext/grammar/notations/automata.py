"""Deterministic automata for regular expressions, look-around included."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from hf_ext.grammar import tree
from hf_ext.grammar.errors import GrammarError
from hf_ext.grammar.limits import StepCounter, TooComplex
from hf_ext.grammar.notations.alphabet import Alphabet
from hf_ext.grammar.notations.graphs import Edges, eliminate_states
from hf_ext.grammar.tree import Both, Chars, Choice, Concat, Look, Node, Not, Repeat, Text

State = TypeVar("State", bound=Hashable)
_MAX_DEPTH = 2500  # of an expression; llguidance recurses through it


def union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


@dataclass(frozen=True, eq=False)
class Automaton:
    """State 0 is the start. `edges[state]` maps each next state to the mask of the characters that lead there."""

    edges: list[dict[int, int]]
    accepting: set[int]

    @functools.cached_property
    def next_characters(self) -> list[int]:
        return [union(edges.values()) for edges in self.edges]

    def leading_to(self, goals: Iterable[int]) -> set[int]:
        """The states from which one of `goals` can be reached, and those themselves."""
        found = set(goals)
        pending = list(found)
        while pending:
            for source in self._sources[pending.pop()]:
                if source not in found:
                    found.add(source)
                    pending.append(source)
        return found

    @functools.cached_property
    def _sources(self) -> dict[int, list[int]]:
        sources = defaultdict(list)
        for source, edges in enumerate(self.edges):
            for target in edges:
                sources[target].append(source)
        return sources

    def expression(self, goals: set[int], alphabet: Alphabet, counter: StepCounter) -> Node:
        """The texts that lead from the start to one of `goals`."""
        useful = self.leading_to(goals)
        graph: Edges[int] = {0: {}}
        for state in useful:
            graph[state] = {to: alphabet.chars(mask) for to, mask in self.edges[state].items() if to in useful}
            if state in goals:
                graph[state][None] = tree.EMPTY
        expression = eliminate_states(graph, 0, counter)
        if tree.depth(expression) > _MAX_DEPTH:
            raise TooComplex
        return expression


def explore(
    start: State, steps: Callable[[State], Iterable[tuple[int, State]]]
) -> tuple[list[State], list[dict[int, int]]]:
    """Number the states that `steps` leads to, breadth first. Returns them and their edges."""
    states, numbers, edges = [start], {start: 0}, []
    for state in states:
        leaving: dict[int, int] = {}
        for mask, target in steps(state):
            if (number := numbers.setdefault(target, len(states))) == len(states):
                states.append(target)
            leaving[number] = leaving.get(number, 0) | mask
        edges.append(leaving)
    return states, edges


def disjoint_classes(everything: int, masks: Iterable[int]) -> list[int]:
    """Split `everything` so that each of `masks` holds any one part wholly or not at all."""
    classes = [everything] if everything else []
    for mask in dict.fromkeys(masks):
        classes = [half for part in classes for half in (part & mask, part & ~mask) if half]
    return classes


def determinise(expression: Node, alphabet: Alphabet, counter: StepCounter, *, as_terminal: bool = False) -> Automaton:
    """An automaton in which every state but the start can reach an end.

    `as_terminal` follows a match within a longer text. Look-around then has to stay inside the match, and if there is a
    lazy repeat, the match ends where a backtracking engine's would.
    """
    try:
        return _Program(expression, alphabet, counter, as_terminal).automaton()
    except RecursionError:
        raise TooComplex from None


class _Step(NamedTuple):
    mask: int
    then: int


class _Check(NamedTuple):
    look: Look
    start: int
    then: int


# A thread is an instruction and the look-aheads that are still undecided. Each of those is negated or not, and has
# threads of its own.
_Thread = tuple[int, frozenset[tuple[bool, frozenset["_Thread"]]]]
_Pending = frozenset[tuple[bool, frozenset[_Thread]]]
_State = tuple[tuple[_Thread, ...], tuple[tuple[_Thread, ...], ...]]  # the threads, and those of each look-behind
_MATCHED, _FOUND = 0, 1  # the last instruction of an expression, and of a look-ahead, which any text may follow
_NONE: _Pending = frozenset()


class PeeksOutside(GrammarError):
    """Look-around depends on text that the automaton does not see."""


class _Program:
    """Thompson's construction. An instruction is a step, a check, or a list of others in order of preference."""

    def __init__(self, expression: Node, alphabet: Alphabet, counter: StepCounter, as_terminal: bool) -> None:
        self._alphabet, self._counter, self._as_terminal = alphabet, counter, as_terminal
        self._code: list[_Step | _Check | list[int]] = [_Step(0, _MATCHED), _Step(alphabet.everything, _FOUND)]
        self._compiled: dict[tuple[Node, int], int] = {}
        self._behind: dict[Look, int] = {}  # inner ones first
        self._start = self._compile(expression, _MATCHED)
        self._ordered = as_terminal and any(isinstance(node, Repeat) and node.lazy for node in tree.walk(expression))

    def _add(self, instruction: _Step | _Check | list[int]) -> int:
        self._counter.spend(6)
        self._code.append(instruction)
        return len(self._code) - 1

    def _compile(self, node: Node, then: int) -> int:
        if (key := (node, then)) in self._compiled:
            return self._compiled[key]
        match node:
            case Text():
                for code in map(ord, reversed(node.text)):
                    then = self._add(_Step(self._alphabet.mask(((code, code),)), then))
            case Chars():
                then = self._add(_Step(self._alphabet.mask(node.ranges), then))
            case Concat():
                for part in reversed(node.parts):
                    then = self._compile(part, then)
            case Choice():
                then = self._add([self._compile(part, then) for part in node.parts])
            case Repeat():
                then = self._repeat(node, then)
            case Look(behind=False):
                then = self._add(_Check(node, self._compile(node.body, _FOUND), then))
            case Look():
                if node not in self._behind:
                    self._behind[node] = self._compile(tree.concat([tree.repeat(tree.ANY), node.body]), _MATCHED)
                then = self._add(_Check(node, self._behind[node], then))
            case Both() | Not():
                then = self._operation(node, then)
            case _:
                raise TooComplex
        self._compiled[key] = then
        return then

    def _repeat(self, node: Repeat, then: int) -> int:
        order, start = -1 if node.lazy else 1, then
        if node.most is None:
            start = self._add([])
            self._code[start] = [self._compile(node.body, start), then][::order]
        for _ in range((node.most or 0) - node.least):
            start = self._add([self._compile(node.body, start), then][::order])
        for _ in range(node.least):
            self._counter.spend(1)
            start = self._compile(node.body, start)
        return start

    def _operation(self, node: Both | Not, then: int) -> int:
        """On a text of their own, intersection and complement are look-aheads to its end."""
        end = Look(tree.ANY, behind=False, negated=True)
        looks = [Look(tree.concat([part, end]), False, isinstance(node, Not)) for part in tree.children(node)]
        inner = determinise(tree.concat([*looks, tree.repeat(tree.ANY)]), self._alphabet, self._counter)
        starts = [self._add([]) for _ in inner.edges]
        for state, edges in enumerate(inner.edges):
            steps = [self._add(_Step(mask, starts[target])) for target, mask in edges.items()]
            self._code[starts[state]] = steps + [then] * (state in inner.accepting)
        return starts[0]

    def automaton(self) -> Automaton:
        self._read = 0  # the length of the shortest text that leads to the threads being closed
        first = self._closed([(self._start, _NONE)], [[(start, _NONE)] for start in self._behind.values()])
        self._lengths = {first: 0}
        states, edges = explore(first, self._steps)
        if self._as_terminal and any(at == _MATCHED and pending for state in states for at, pending in state[0]):
            raise PeeksOutside
        whole = Automaton(edges, {number for number, state in enumerate(states) if self._ends(state[0])})
        live = whole.leading_to(whole.accepting)
        return Automaton([{to: mask for to, mask in out.items() if to in live} for out in edges], whole.accepting)

    def _steps(self, state: _State) -> Iterable[tuple[int, _State]]:
        threads, behind = state
        masks = set(self._masks(thread for group in (threads, *behind) for thread in group))
        self._read = self._lengths[state] + 1
        self._counter.spend(len(masks) ** 2 // 8)
        for mask in disjoint_classes(union(self._masks((at, _NONE) for at, _ in threads)), masks):
            target = self._closed(threads, behind, mask)
            if target[0]:
                self._lengths.setdefault(target, self._read)
                yield mask, target

    def _masks(self, threads: Iterable[_Thread]) -> Iterable[int]:
        for at, pending in threads:
            if isinstance(step := self._code[at], _Step):
                yield step.mask
            for _, inner in pending:
                yield from self._masks(inner)

    def _closed(self, threads: Iterable[_Thread], behind: Iterable[Iterable[_Thread]], mask: int = 0) -> _State:
        """The state after a character of `mask`, or before any."""
        self._holding: set[Look] = set()
        trackers = []
        for look, tracker in zip(self._behind, behind, strict=True):
            trackers.append(tuple(found := self._advance(tracker, mask)))
            if (_MATCHED, _NONE) in found:
                self._holding.add(look)
            elif any(at == _MATCHED for at, _ in found):
                raise PeeksOutside
        found = self._advance(threads, mask)
        if not self._ordered:
            found.sort(key=lambda thread: (thread[0], hash(thread[1])))
        elif (_MATCHED, _NONE) in found:
            del found[found.index((_MATCHED, _NONE)) + 1 :]
        return tuple(found), tuple(trackers)

    def _advance(self, threads: Iterable[_Thread], mask: int) -> list[_Thread]:
        """Take one step, if `mask` has any character, and go on to the next steps, in order of preference."""
        stack = list(threads)
        self._counter.spend(1 + len(stack) // 4)
        if mask:
            stack = [moved for thread in stack if (moved := self._stepped(thread, mask))]
        stack.reverse()
        found, seen = [], set()
        while stack:
            if (thread := stack.pop()) in seen:
                continue
            seen.add(thread)
            instruction, pending = self._code[thread[0]], thread[1]
            if isinstance(instruction, _Step):
                found.append(thread)
            elif isinstance(instruction, list):
                stack += [(at, pending) for at in reversed(instruction)]
            elif (after := self._checked(instruction, pending)) is not None:
                stack.append((instruction.then, after))
        self._counter.spend(len(seen))
        return found

    def _stepped(self, thread: _Thread, mask: int) -> _Thread | None:
        step, pending = self._code[thread[0]], thread[1]
        if not isinstance(step, _Step) or not step.mask & mask:
            return None
        left = pending and _undecided((negated, frozenset(self._advance(inner, mask))) for negated, inner in pending)
        return None if left is None else (step.then, left)

    def _checked(self, check: _Check, pending: _Pending) -> _Pending | None:
        look = check.look
        if not look.behind:
            return _undecided([*pending, (look.negated, frozenset(self._advance([(check.start, _NONE)], 0)))])
        if self._as_terminal and self._read < tree.widths(look.body)[look.body][1]:
            raise PeeksOutside
        return pending if (look in self._holding) != look.negated else None

    def _ends(self, threads: Iterable[_Thread]) -> bool:
        return any(
            at in (_MATCHED, _FOUND) and all(self._ends(inner) != negated for negated, inner in pending)
            for at, pending in threads
        )


def _undecided(looks: Iterable[tuple[bool, frozenset[_Thread]]]) -> _Pending | None:
    """Without the look-aheads that have come true, or None if one has failed."""
    left = []
    for negated, threads in looks:
        if threads and (_FOUND, _NONE) not in threads:
            left.append((negated, threads))
        elif bool(threads) == negated:
            return None
    return frozenset(left)
