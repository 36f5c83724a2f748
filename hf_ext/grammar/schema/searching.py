"""The strings that contain a match of a pattern, as an expression without anchors or look-around.

llguidance has neither, but it can intersect and negate, and a look-ahead is an intersection with all that follows it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from hf_ext.grammar import tree
from hf_ext.grammar.ranges import invert, without
from hf_ext.grammar.regexes.characters import LAST_LINE_END, TEXT_END, TEXT_START
from hf_ext.grammar.schema.patterns import Pattern
from hf_ext.grammar.tree import ANY, ANY_TEXT, EMPTY, NOTHING, Both, Chars, Choice, Concat, Look, Node, Not, Repeat

_MAX_STEPS = 100_000
_MAX_DEPTH = 1000  # llguidance recurses through an expression
_MAX_KINDS = 4
_MAX_UNROLLED = 8
_SOME_TEXT, _NOT_EMPTY = tree.repeat(ANY, 1), Not(EMPTY)

# What the rest of a string must be: if nothing came before it, and then for each kind of character that may have.
_Rest = tuple[Node, ...]


class Unsupported(Exception):
    """The message says why no grammar enforces the pattern."""


@functools.lru_cache(maxsize=256)
def containing(pattern: Pattern) -> Node:
    if pattern.unenforceable:
        raise Unsupported(pattern.unenforceable)
    return _Search(pattern.expression).strings()


def containing_none(patterns: list[Pattern]) -> Node:
    """One negation costs the engine far less than an intersection of several."""
    anywhere = [pattern.expression for pattern in patterns if not _has_look(pattern.expression)]
    options = [containing(pattern) for pattern in patterns if _has_look(pattern.expression)]
    return Not(tree.choice([*options, tree.concat([ANY_TEXT, tree.choice(anywhere), ANY_TEXT])]))


def _has_look(expression: Node) -> bool:
    return any(isinstance(node, Look) for node in tree.walk(expression))


class _Search:
    """Works through a pattern from right to left. `_kinds` sorts characters by what its look-behinds say of them."""

    def __init__(self, expression: Node) -> None:
        self._expression, self._steps = expression, 0
        self._made: dict[tuple[object, ...], Node] = {}
        self._with_look: set[Node] = set()
        kinds = [ANY.ranges]
        for node in tree.walk(expression):
            if isinstance(node, Look) or not self._with_look.isdisjoint(tree.children(node)):
                self._with_look.add(node)
            if isinstance(node, Look) and node.behind and isinstance(node.body, Chars):
                cuts = (invert(node.body.ranges), node.body.ranges)
                kinds = [half for kind in kinds for cut in cuts if (half := without(kind, cut))]
            if len(kinds) > _MAX_KINDS:
                raise Unsupported("it has too many different lookbehinds")
        self._kinds = [Chars(kind) for kind in kinds]
        self._anything: _Rest = (ANY_TEXT,) * (1 + len(kinds))

    def strings(self) -> Node:
        first, *later = rest = self._before(self._expression, self._anything)
        if set(rest) == {first}:
            found = self._then(ANY_TEXT, first)
        elif len(set(later)) == 1:
            found = self._either(first, self._then(_SOME_TEXT, later[0]))
        else:
            found = self._either(first, *(self._then(ending, after) for ending, after in self._by_last_character(rest)))
        if tree.depth(found) > _MAX_DEPTH:
            raise Unsupported("it has too many anchors or lookarounds")
        return found

    def _make(self, kind: Callable[[tuple[Node, ...]], Node], parts: tuple[Node, ...]) -> Node:
        """The same parts give the same node, so that equal rests are seen to be equal."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise Unsupported("it has too many anchors or lookarounds")
        if (kind, parts) not in self._made:
            self._made[kind, parts] = kind(parts)
        return self._made[kind, parts]

    def _then(self, *parts: Node) -> Node:
        return self._make(tree.concat, parts)

    def _either(self, *parts: Node) -> Node:
        return self._make(tree.choice, parts)

    def _both(self, first: Node, second: Node) -> Node:
        return NOTHING if NOTHING in (first, second) else self._make(Both, (first, second))

    def _unless(self, first: Node, second: Node) -> Node:
        return self._both(first, self._make(_negated, (second,)))

    def _by_last_character(self, rest: _Rest) -> Iterator[tuple[Node, Node]]:
        return ((self._then(ANY_TEXT, kind), after) for kind, after in zip(self._kinds, rest[1:], strict=True))

    def _plain_before(self, plain: Node, rest: _Rest) -> _Rest:
        first, *later = rest
        if plain is EMPTY:
            return rest
        skipped = self._both(plain, EMPTY)
        if len(set(later)) > 1:
            ways = [self._then(self._both(plain, ending), after) for ending, after in self._by_last_character(rest)]
            return tuple(self._either(self._then(skipped, after), *ways) for after in rest)
        at_start = consumed = self._then(plain, later[0])
        if first is not later[0]:
            at_start = self._either(self._then(skipped, first), self._then(self._both(plain, _NOT_EMPTY), later[0]))
        return at_start, *[consumed] * len(later)

    def _sequence(self, parts: Sequence[Node], rest: _Rest) -> _Rest:
        end = len(parts)
        for index in reversed(range(end)):
            if parts[index] in self._with_look:
                rest = self._before(parts[index], self._plain_before(self._then(*parts[index + 1 : end]), rest))
                end = index
        return self._plain_before(self._then(*parts[:end]), rest)

    def _any_of(self, options: Sequence[Sequence[Node]], rest: _Rest) -> _Rest:
        return tuple(
            self._either(*ways) for ways in zip(*(self._sequence(each, rest) for each in options), strict=True)
        )

    def _before(self, node: Node, rest: _Rest) -> _Rest:
        """`node` and then `rest`."""
        if node not in self._with_look:
            return self._plain_before(node, rest)
        if node is TEXT_END:
            return tuple(EMPTY if side in (ANY_TEXT, EMPTY) else self._both(side, EMPTY) for side in rest)
        match node:
            case Concat(parts):
                return self._sequence(parts, rest)
            case Choice(parts):
                return self._any_of([[part] for part in parts], rest)
            case Look(body, behind=False, negated=negated):
                return tuple(map(self._unless if negated else self._both, rest, self._before(body, self._anything)))
            case Look(Chars(ranges), negated=negated):
                inside = [False, *(not without(kind.ranges, ranges) for kind in self._kinds)]
                return tuple(side if fits != negated else NOTHING for side, fits in zip(rest, inside, strict=True))
            case Repeat(Concat((Look(banned, False, True), Chars() as char)), least, most) if (
                clean := self._never_containing(banned, tree.repeat(char, least, most), rest)
            ):
                return (clean,) * len(rest)
            case Repeat(body, least, most) if most is not None and most <= _MAX_UNROLLED:
                return self._any_of([[body] * count for count in range(least, most + 1)], rest)
            case Repeat(body, 0 | 1 as least, None) if not _has_look(middle := tree.rebuild(body, _without_anchor)):
                # Only the first pass can use ^, and only the last can use $.
                passes = [[], [body], [body, tree.repeat(middle), body]]
                return self._any_of(passes[least:], rest)
        raise Unsupported("it has a lookbehind of more than one character, or a repeated lookaround")

    def _never_containing(self, banned: Node, run: Node, rest: _Rest) -> Node | None:
        """The idiom `((?!word).)*$`, or None if this is not quite it."""
        ahead, *others = set(self._before(banned, self._anything))
        clean = self._unless(run, self._then(ANY_TEXT, self._both(ahead, _NOT_EMPTY)))
        if not others and set(rest) == {EMPTY}:
            return clean
        if not others and LAST_LINE_END in self._with_look and rest == self._before(LAST_LINE_END, self._anything):
            before_break = self._then(ANY_TEXT, self._both(ahead, tree.repeat(ANY, 2)))
            return self._either(clean, self._unless(self._then(run, tree.chars([(10, 10)])), before_break))
        return None


def _negated(parts: tuple[Node, ...]) -> Node:
    return Not(parts[0])


def _without_anchor(node: Node) -> Node:
    return NOTHING if node is TEXT_START or node is TEXT_END else node
