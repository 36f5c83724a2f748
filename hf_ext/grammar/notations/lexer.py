"""Make llguidance's lexer find every split of a text that the rules allow.

That lexer runs all the terminals that may come next side by side, ends them only at a byte that none can take, and
never goes back. So wherever one of them has to end, all the others must end too. Those that would run on are cut into
pieces at just those places, and rules join the pieces again. Most terminals need no cut, and a piece is usually many
characters long, so masks stay fast.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from hf_ext.grammar import tree
from hf_ext.grammar.derivations import substituted
from hf_ext.grammar.limits import TooComplex
from hf_ext.grammar.notations import greed
from hf_ext.grammar.notations.alphabet import bits
from hf_ext.grammar.notations.automata import Automaton, disjoint_classes, explore, union
from hf_ext.grammar.notations.graphs import Edges, left_linear
from hf_ext.grammar.notations.neighbours import Neighbours
from hf_ext.grammar.notations.terminals import Terminals, counted
from hf_ext.grammar.tree import Ignored, Name, Node, Rules, Terminal

# A count that is cut everywhere needs a piece for each pair of its values. Taking it apart is cheaper, but ends greed.
_MAX_COUNTED_STARTS, _MAX_GREEDY_STARTS = 8, 24


class Start(NamedTuple):
    """Where the lexer may begin to match: in state 0 of a leaf's automaton, or in a state where it was cut."""

    leaf: Node
    state: int


class _Pieces(NamedTuple):
    """The texts from one start to the next cut, or to the terminal's end."""

    automaton: Automaton
    cuts: dict[int, set[int]]  # by the terminal's state at the cut, the states of `automaton`


class Lexer:
    """Finds where terminals have to be cut. Sets of starts are masks, in which bit `i` is `_starts[i]`.

    Attributes:
        unsuited: Terminals that need cuts but have counts too large for them. If there are any, nothing else is known.
        waived: Whether a greedy terminal ever keeps a character that could have begun the next.
    """

    def __init__(self, rules: Rules, terminals: Terminals, is_useless: Callable[["Lexer"], bool]) -> None:
        """Raises `TooComplex` as soon as the cuts so far make it useless, since later rounds only add more."""
        self._rules, self._terminals, self._counter = rules, terminals, terminals.counter
        neighbours = Neighbours(rules)
        self._starts: list[Start] = []
        self._numbers: dict[Start, int] = {}
        self._first: list[int] = []  # each start's first characters
        self._together: list[int] = []  # the starts that the lexer may run beside each
        self._rivals: list[int] = []  # the starts at whose ends each is cut
        self._pieces: dict[int, _Pieces] = {}
        self._meetings: dict[tuple[int, int], tuple[bool, bool]] = {}
        gaps = [leaf for leaf in neighbours.leaves if isinstance(leaf, Ignored)]
        self._gaps: dict[Node, Node] = {gap: greed.filled(gap) for gap in gaps}
        self._ignored = {ignored for gap in gaps for ignored in gap.ignored}
        parts = [leaf.ignored if isinstance(leaf, Ignored) else (leaf,) for leaf in neighbours.leaves]
        starts = [union(1 << self._number(Start(part, 0)) for part in group) for group in parts]

        def starts_of(leaves: int) -> int:
            self._counter.spend(leaves.bit_count() // 4)
            return union(starts[index] for index in bits(leaves))

        self._opening, everything = starts_of(neighbours.first), union(starts)
        self._next = {
            leaf: everything if leaf in self._ignored else starts_of(neighbours.follow[leaf])
            for leaf, _ in self._starts
        }
        self._stops: dict[Node, dict[int, int]] = {}  # by state, the characters before which a terminal must end
        self.waived = False
        for leaf, followers in self._next.items():
            following = union(self._first[number] for number in bits(followers))
            ends = terminals.endings(leaf, following)
            self.waived |= any(mask != following for mask in ends.values())
            self._stops[leaf] = {state: terminals.alphabet.by_first_byte(mask) for state, mask in ends.items() if mask}
        self.unsuited: dict[Node, None] = {}
        while self._extend() and not self.unsuited:
            if is_useless(self):
                raise TooComplex

    @property
    def cut_starts(self) -> int:
        return len(self._pieces)

    @property
    def ends_at_every_letter(self) -> bool:
        """Whether free text falls into single characters, so that the parser works for each byte of each token."""
        many = self._terminals.has_many_letters
        for number, (leaf, state) in enumerate(self._starts):
            if number in self._pieces:
                edges, places = (
                    self._pieces[number].automaton.edges[0],
                    set().union(*self._pieces[number].cuts.values()),
                )
            elif automaton := self._automaton(number):
                edges = automaton.edges[state]
                places = {target for target in edges if many(self._stops[leaf].get(target, 0))}
            else:
                continue
            if many(union(mask for target, mask in edges.items() if target in places)):
                return True
        return False

    @property
    def cuts_beside_native(self) -> bool:
        """Whether a piece would run beside something that only llguidance can match, and that would swallow it."""
        cut = {self._starts[number].leaf for number in self._pieces}
        return any(
            self._starts[number].leaf in cut and self._automaton(other) is None for number, other in self._overlaps()
        )

    def _number(self, start: Start) -> int:
        if start not in self._numbers:
            self._numbers[start] = len(self._starts)
            self._starts.append(start)
            self._first.append(self._terminals.next_characters(*start))
            self._together.append(0)
            self._rivals.append(0)
        return self._numbers[start]

    def _automaton(self, number: int) -> Automaton | None:
        return self._terminals.automata.get(self._starts[number].leaf)

    def _overlaps(self) -> Iterator[tuple[int, int]]:
        """The starts that may run side by side past their first byte, both ways round, and each with itself."""
        beginning_with: dict[int, int] = defaultdict(int)
        for number, first in enumerate(self._first):
            self._counter.spend(1 + first.bit_count() // 4)
            for character in bits(first):
                beginning_with[character] |= 1 << number
        for number, first in enumerate(list(self._first)):
            others = self._together[number] & union(beginning_with[character] for character in bits(first))
            self._counter.spend(others.bit_count())
            yield from ((number, other) for other in bits(others))

    def _join(self, some: int, others: int) -> None:
        for left, right in ((some, others), (others, some)):
            self._counter.spend(left.bit_count() // 4)
            for number in bits(left):
                self._together[number] |= right

    def _extend(self) -> bool:
        """One round towards the fixed point. Returns whether it found anything new."""
        before = list(self._together), list(self._rivals)
        rests = [
            union(1 << self._number(Start(leaf, state)) for state in self._pieces[number].cuts)
            if number in self._pieces
            else 0
            for number, (leaf, _) in enumerate(list(self._starts))
        ]
        after = [rest | self._next[leaf] for rest, (leaf, _) in zip(rests, self._starts, strict=False)]
        rows = {self._opening: self._opening}  # the starts of each key run beside those of its value
        for number, other in self._overlaps():
            if not self._end_together(number, other):
                continue
            # After ignored text, the lexer runs only starts that it ran together before that text.
            both_ignored = self._ignored.issuperset(self._starts[each].leaf for each in (number, other))
            row = rests[number] if both_ignored else after[number]
            rows[row] = rows.get(row, 0) | after[other]
        for number, row in enumerate(after):
            if not self._first[number]:  # a token or a condition
                rows[row] = rows.get(row, 0) | row
        for row, others in rows.items():
            self._join(row, others)
        self._find_rivals()
        return before != (self._together, self._rivals)

    def _end_together(self, number: int, other: int) -> bool:
        if number == other or (self._rivals[number] | 1 << number) & (self._rivals[other] | 1 << other):
            return True
        return self._automaton(number) is None or self._automaton(other) is None or self._meet(number, other)[1]

    def _find_rivals(self) -> None:
        """A start is cut wherever one beside it ends or is itself cut, if it could go on from there."""
        candidates: dict[int, int] = defaultdict(int)
        for number, other in self._overlaps():
            if self._automaton(number) and self._automaton(other):
                candidates[number] |= self._rivals[other] | 1 << other
        for number, others in candidates.items():
            found = union(1 << other for other in bits(others & ~self._rivals[number]) if self._meet(other, number)[0])
            if not found:
                continue
            self._rivals[number] |= found
            leaf = self._starts[number].leaf
            if leaf in self._terminals.loosened:
                self.unsuited[leaf] = None
                continue
            self._pieces[number] = self._cut(number)
            starts = len(self._pieces[number].cuts) + sum(start.leaf is leaf for start in self._starts)
            assert isinstance(leaf, Terminal)
            if starts > (_MAX_GREEDY_STARTS if leaf.greedy else _MAX_COUNTED_STARTS) and counted(leaf.body):
                self.unsuited[leaf] = None

    def _meet(self, ending: int, running: int) -> tuple[bool, bool]:
        """Whether `running` can go on past a place where `ending` must end, and whether both can end in one place."""
        if (ending, running) not in self._meetings:
            (leaf, start), (other, other_start) = self._starts[ending], self._starts[running]
            left, right = self._terminals.automata[leaf], self._terminals.automata[other]
            stops, seen, pending = self._stops[leaf], set(), [(start, other_start)]
            while pending:
                state, other_state = pending.pop()
                self._counter.spend(1 + len(left.edges[state]) * len(right.edges[other_state]) // 8)
                for target, mask in left.edges[state].items():
                    for other_target, other_mask in right.edges[other_state].items():
                        if mask & other_mask and (pair := (target, other_target)) not in seen:
                            seen.add(pair)
                            pending.append(pair)
            self._meetings[ending, running] = (
                any(stops.get(state, 0) & right.next_characters[other_state] for state, other_state in seen),
                any(state in left.accepting and other_state in right.accepting for state, other_state in seen),
            )
        return self._meetings[ending, running]

    def _cut(self, number: int) -> _Pieces:
        """Run a start beside its rivals, as far as the first place where one of them must end."""
        leaf, start = self._starts[number]
        automata = self._terminals.automata
        own = automata[leaf]
        Place = tuple[int, frozenset[Start], bool]  # its own state, its rivals' states, and whether any text was read

        def stops(place: Place) -> int:
            return union(self._stops[rival].get(state, 0) for rival, state in place[1]) if place[2] else 0

        def steps(place: Place) -> Iterable[tuple[int, Place]]:
            moves = [
                (mask, Start(rival, to)) for rival, at in place[1] for to, mask in automata[rival].edges[at].items()
            ]
            uncut = ~stops(place)
            for target, allowed in own.edges[place[0]].items():
                for part in disjoint_classes(allowed & uncut, (mask for mask, _ in moves)):
                    self._counter.spend(2 + len(moves) // 4)
                    yield part, (target, frozenset(rival for mask, rival in moves if mask & part), True)

        rivals = frozenset(self._starts[rival] for rival in bits(self._rivals[number]))
        places, edges = explore((start, rivals, False), steps)
        cuts = defaultdict(set)
        for index, place in enumerate(places):
            if stops(place) & own.next_characters[place[0]]:
                cuts[place[0]].add(index)
        ends = {index for index, place in enumerate(places) if place[2] and place[0] in own.accepting}
        return _Pieces(Automaton(edges, ends), cuts)

    def rules(self) -> tuple[Rules, Rules]:
        """The rules with the cuts made and the gaps filled; and for each new rule, the terminal that it stands for."""
        added: dict[str, Node] = {}
        whole: dict[str, Node] = {}
        names: dict[Node, Node] = {}
        for number in self._pieces:
            leaf, state = self._starts[number]
            if not state:
                names[leaf] = Name(name := f"{len(added)} pieces")
                whole[name] = leaf
                added |= left_linear(self._graph(leaf), 0, name)
        return {**substituted(substituted(self._rules, self._gaps), names), **added}, whole

    def _graph(self, leaf: Node) -> Edges[int]:
        graph: Edges[int] = {}
        pending = [0]
        while pending:
            if (state := pending.pop()) in graph:
                continue
            number = self._numbers[Start(leaf, state)]
            automaton, cuts = self._pieces.get(number) or self._cut(number)
            graph[state] = {}
            for target, goals in itertools.chain(cuts.items(), [(None, automaton.accepting)]):
                piece = automaton.expression(goals, self._terminals.alphabet, self._counter)
                if piece is not tree.NOTHING:
                    graph[state][target] = Terminal(piece)
            pending += cuts
        if 0 in self._terminals.automata[leaf].accepting:
            graph[0][None] = tree.repeat(graph[0].get(None, tree.NOTHING), 0, 1)
        return graph


def settled(rules: Rules, terminals: Terminals, is_useless: Callable[[Lexer], bool] = lambda lexer: False) -> Lexer:
    """A lexer for the rules. A terminal that cannot be cut is taken apart, and the parser counts its repeats."""
    while (lexer := Lexer(rules, terminals, is_useless)).unsuited:
        if any(
            isinstance(node, Ignored) and lexer.unsuited.keys() & node.ignored
            for node in tree.walk(rules["start"], parts=tree.through(rules))
        ):
            raise TooComplex
        rules = substituted(rules, {leaf: terminals.taken_apart(leaf) for leaf in lexer.unsuited})
    return lexer
